"""Imitate demonstrations: a new compact policy, or adapters on the checkpoint at policy.path."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, set_torch_threads, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "demos", metavar="DEMOS", type=Path, help="LIBERO's HDF5 files or a LeRobot dataset: a path or a hub name"
    )
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    recipe, overrides = split_settings(arguments.settings)
    config = load_config(recipe, overrides, command="sft")

    from vla_rl.cluster.launch import Cluster
    from vla_rl.cluster.resources import fit_ranks_to_machine
    from vla_rl.display import Terminal
    from vla_rl.reporting.hardware import reporting_launch
    from vla_rl.sft import fine_tune

    config = fit_ranks_to_machine(config)
    set_torch_threads(config.run.threads)
    with Cluster.without_actors(config, arguments.out) as cluster:
        launch = reporting_launch(cluster, suites=[], model=config.policy.path)
        fine_tune(config, arguments.demos, arguments.out, Terminal(), launch)
