"""Print a recipe with its overrides and every default, as a file that `train` accepts."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE_HELP, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE_HELP)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import DEFAULT, as_yaml, load_config
    from vla_rl.display import Terminal

    recipe, overrides = split_settings(arguments.settings)
    config = load_config(recipe or DEFAULT, overrides)
    Terminal().say(as_yaml(config).removesuffix("\n"))
