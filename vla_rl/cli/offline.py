"""Improve the policy at policy.path from stored episodes, with no simulator. Run again, it continues."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out, add_settings, split_datasets, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="episodes with their outcomes: a path or a hub name")
    add_settings(parser, "more datasets, and then a shipped recipe's name or a YAML file")
    parser.add_argument(
        "--demos", action="append", default=[], metavar="DATASET", help="demonstrations to learn too; may be repeated"
    )
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    more_datasets, words = split_datasets(arguments.settings)
    recipe, overrides = split_settings(words)
    api.offline([arguments.dataset, *more_datasets], arguments.out, overrides, recipe=recipe, demos=arguments.demos)
