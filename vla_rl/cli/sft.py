"""Imitate demonstrations: a new compact policy, or adapters on the checkpoint at policy.path."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, split_settings, use_threads


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "demos", metavar="DEMOS", type=Path, help="LIBERO's HDF5 files or a LeRobot dataset: a path or a hub name"
    )
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    config = load_config(*split_settings(arguments.settings))

    from vla_rl.cluster.launch import fit_to_machine, ranks_only
    from vla_rl.display import Terminal
    from vla_rl.sft import fine_tune

    use_threads(config := fit_to_machine(config))
    with ranks_only(config, arguments.out) as cluster:
        fine_tune(config, arguments.demos, arguments.out, Terminal(), cluster.run)
