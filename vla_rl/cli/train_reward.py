"""Train a reward model on the network at policy.path, from episodes labelled as successes and failures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "rollouts", metavar="ROLLOUTS", type=Path, help="a dataset, as `vla-rl collect demos.keep=all` writes one"
    )
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    recipe, overrides = split_settings(arguments.settings)
    api.train_reward(arguments.rollouts, arguments.out, overrides, recipe=recipe)
