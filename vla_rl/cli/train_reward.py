"""Train a reward model on the network at policy.path, from episodes labelled as successes and failures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, split_settings, use_threads


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "rollouts", metavar="ROLLOUTS", type=Path, help="a dataset, as `vla-rl collect demos.keep=all` writes one"
    )
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    config = load_config(*split_settings(arguments.settings))

    from vla_rl.cluster.launch import fit_to_machine, ranks_only
    from vla_rl.display import Terminal
    from vla_rl.train_reward import train_reward

    use_threads(config := fit_to_machine(config))
    with ranks_only(config, arguments.out) as cluster:
        train_reward(config, arguments.rollouts, arguments.out, Terminal(), cluster.run)
