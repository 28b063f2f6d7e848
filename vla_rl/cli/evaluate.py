"""Measure a checkpoint's success rate, and film some episodes. Run again, it continues."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a model or an adapter: a folder or a hub name")
    add_settings(parser, "a shipped recipe's name, a YAML file, or an earlier results.json whose settings to take")
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api
    from vla_rl.display import Terminal
    from vla_rl.reporting.console import describe_evaluation

    recipe, overrides = split_settings(arguments.settings)
    display = Terminal()
    results = api.evaluate(arguments.checkpoint, arguments.out, overrides, recipe=recipe, display=display)
    display.say(describe_evaluation(results, arguments.out))
