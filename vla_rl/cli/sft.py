"""Imitate demonstrations: a new compact policy, or adapters on policy.path. Run again, it continues."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, split_datasets, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "demos", metavar="DEMOS", type=Path, help="LIBERO's HDF5 files or a LeRobot dataset: a path or a hub name"
    )
    add_settings(parser, "more datasets, and then a shipped recipe's name or a YAML file")
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    more_datasets, words = split_datasets(arguments.settings)
    recipe, overrides = split_settings(words)
    api.sft([arguments.demos, *more_datasets], arguments.out, overrides, recipe=recipe)
