"""Train a policy by RL. Run again, it resumes."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE_HELP, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE_HELP)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    recipe, overrides = split_settings(arguments.settings)
    api.train(recipe, overrides)
