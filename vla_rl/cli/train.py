"""Train a policy by RL. Run again, it resumes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_settings, split_settings, use_threads


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, "a shipped recipe's name (default: quickstart) or a YAML file")


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    recipe, overrides = split_settings(arguments.settings)
    recipe = recipe or "quickstart"
    config = load_config(recipe, overrides)
    folder = config.run.dir or str(Path("checkpoints", Path(recipe).stem))
    config = config.changed("run", dir=folder)

    from vla_rl.display import Terminal
    from vla_rl.train import train

    use_threads(config)
    train(config, Path(folder), Terminal())
