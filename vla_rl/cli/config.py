"""Print a recipe with its overrides and every default, as a file that `train` accepts."""

import sys
from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import DEFAULT, as_yaml, load_config

    recipe, overrides = split_settings(arguments.settings)
    sys.stdout.write(as_yaml(load_config(recipe or DEFAULT, overrides)))
