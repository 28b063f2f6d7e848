"""Measure a checkpoint's success rate, and film some episodes."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out, add_settings, split_settings, use_threads


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a model or an adapter: a folder or a hub name")
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config
    from vla_rl.files import require_new

    config = load_config(*split_settings(arguments.settings))
    require_new(arguments.out)

    from vla_rl.display import Terminal
    from vla_rl.evaluation.evaluate import Evaluation
    from vla_rl.evaluation.statistics import describe
    from vla_rl.policies.loading import Checkpoint

    use_threads(config)
    checkpoint, display = Checkpoint.find(arguments.checkpoint), Terminal()
    card, given = checkpoint.card, config.env.model_fields_set
    if card.suite and "suite" not in given:  # by default, a checkpoint is evaluated on what it was trained on
        trained_on = {"suite": card.suite} | ({} if "tasks" in given else {"tasks": card.tasks})
        config = config.model_copy(update={"env": config.env.model_copy(update=trained_on)})
    results = Evaluation(config).run(checkpoint, arguments.out, display)
    for task in results["tasks"]:
        display.say(f"{task['successes']:>4} of {task['episodes']}  {task['instruction']}")
    display.say(f"Success on {results['suite']}: {describe(results)}")
    display.say(f"Videos: {arguments.out / 'videos'}\nReport: {arguments.out / 'report.html'}")
