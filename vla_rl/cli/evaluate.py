"""Measure a checkpoint's success rate, and film some episodes. Run again, it continues."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, split_settings, use_threads


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a model or an adapter: a folder or a hub name")
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    config = load_config(*split_settings(arguments.settings))

    from vla_rl.cluster.launch import ranks_only
    from vla_rl.display import Terminal
    from vla_rl.errors import UserError
    from vla_rl.evaluation.evaluate import Evaluation
    from vla_rl.evaluation.several import run_all
    from vla_rl.evaluation.statistics import describe
    from vla_rl.policies.loading import Checkpoint
    from vla_rl.sim.imported import PREFIX
    from vla_rl.sim.suites import find_suite

    use_threads(config)
    checkpoint, display = Checkpoint.find(arguments.checkpoint), Terminal()
    card, given = checkpoint.card, config.env.model_fields_set
    if card.suite and "suite" not in given:  # by default, a checkpoint is evaluated on what it was trained on
        if PREFIX in card.suite:  # a checkpoint does not get to choose code to run
            raise UserError(
                f"This checkpoint was trained on an imported environment. To import it, add env.suite={card.suite}."
            )
        trained_on = {"suite": card.suite} | ({} if "tasks" in given else {"tasks": card.tasks})
        config = config.changed("env", **trained_on)
    env = config.env
    names = [env.suite] if Path(env.suite).exists() else [name.strip() for name in env.suite.split(",")]
    evaluations = [Evaluation(config, find_suite(name, env.assets, env.stepping), checkpoint) for name in names]
    with ranks_only(config, arguments.out) as cluster:
        results = run_all(evaluations, arguments.out, display, cluster.run)
    for suite in results["suites"]:
        for task in results["tasks"]:
            if task["suite"] == suite["suite"]:
                display.say(f"{task['successes']:>4} of {task['episodes']}  {task['instruction']}")
        display.say(f"Success on {suite['suite']}: {describe(suite)}")
        display.say(f"Videos: {arguments.out / suite['folder'] / 'videos'}")
    if len(names) > 1:
        display.say(f"Success on all: {describe(results)}")
    display.say(f"Report: {arguments.out / 'report.html'}")
