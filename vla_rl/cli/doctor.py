"""Try a recipe for a minute or two, and estimate its memory, disk space and time."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE_HELP, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE_HELP)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    recipe, overrides = split_settings(arguments.settings)
    api.doctor(recipe, overrides)
