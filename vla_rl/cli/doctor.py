"""Try a recipe for a minute or two, and estimate its memory, disk space and time."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE_HELP, add_settings, set_torch_threads, split_settings
from vla_rl.errors import UserError


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE_HELP)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_run

    recipe, overrides = split_settings(arguments.settings)
    config, folder = load_run(recipe, overrides)

    from vla_rl.display import Terminal
    from vla_rl.doctor.runner import run_checks

    set_torch_threads(config.run.threads)
    display = Terminal()
    failed = run_checks(config, folder, display)
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}. Their lines name the fixes.")
    if config.run.gpu_memory_gib:
        display.say("These are estimates. To try the recipe, run the doctor on that card without run.gpu_memory_gib.")
    else:
        display.say("Ready to train.")
