"""Train a reward model on the network at policy.path, from episodes labelled as successes and failures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, set_torch_threads, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "rollouts", metavar="ROLLOUTS", type=Path, help="a dataset, as `vla-rl collect demos.keep=all` writes one"
    )
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    recipe, overrides = split_settings(arguments.settings)
    config = load_config(recipe, overrides, command="train-reward")

    from vla_rl.cluster.launch import Cluster
    from vla_rl.cluster.resources import fit_ranks_to_machine
    from vla_rl.display import Terminal
    from vla_rl.reporting.hardware import reporting_launch
    from vla_rl.train_reward import train_reward

    config = fit_ranks_to_machine(config)
    set_torch_threads(config.run.threads)
    with Cluster.without_actors(config, arguments.out) as cluster:
        launch = reporting_launch(cluster, suites=[], model=config.policy.path)
        train_reward(config, arguments.rollouts, arguments.out, Terminal(), launch)
