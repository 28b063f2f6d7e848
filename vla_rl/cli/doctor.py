"""Try a recipe for a minute or two, and estimate its memory, disk space and time."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE, add_settings, split_settings, use_threads
from vla_rl.errors import UserError


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_run

    config, folder = load_run(*split_settings(arguments.settings))

    from vla_rl.display import Terminal
    from vla_rl.doctor.checks import run_checks

    use_threads(config)
    if failed := run_checks(config, folder, display := Terminal()):
        raise UserError(f"These checks failed: {', '.join(failed)}. Their lines name the fixes.")
    display.say("Ready to train.")
