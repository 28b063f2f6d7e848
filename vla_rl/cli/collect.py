"""Record episodes from the scripted expert or from a policy, as LIBERO HDF5 or as a LeRobot dataset."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    recipe, overrides = split_settings(arguments.settings)
    api.collect(arguments.out, overrides, recipe=recipe)
