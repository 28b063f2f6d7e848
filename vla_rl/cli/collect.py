"""Record episodes from the scripted expert or from a policy, as LIBERO HDF5 or as a LeRobot dataset."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    recipe, overrides = split_settings(arguments.settings)
    config = load_config(recipe, overrides, command="collect")

    from vla_rl.data.collect import CollectSettings, collect
    from vla_rl.display import Terminal

    collect(CollectSettings.from_config(config), arguments.out, Terminal())
