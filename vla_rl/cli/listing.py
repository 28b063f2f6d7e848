"""List the shipped recipes and suites, or one suite's tasks."""

import textwrap
from argparse import ArgumentParser, Namespace
from itertools import takewhile
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", nargs="?", help="a built-in suite, or your own files")
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help="its env.* keys")


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config, shipped_recipes
    from vla_rl.display import Terminal
    from vla_rl.sim.registry import find_suite, is_real_robot, suite_names

    display = Terminal()
    if arguments.suite and is_real_robot(arguments.suite):
        display.say("Its tasks are those of the robot that connects. `vla-rl doctor` waits for one, and checks them.")
        return
    if arguments.suite:
        suite = find_suite(arguments.suite, load_config(None, arguments.settings).env)
        for index, task in enumerate(suite.tasks):
            display.say(f"{index:>3}  {task.name}: {task.instruction} ({task.max_steps} steps)")
        return

    display.say("Recipes (`vla-rl config NAME` prints one):")
    for name, path in shipped_recipes().items():
        summary = _recipe_summary(path)
        display.say(textwrap.fill(summary, width=100, initial_indent=f"  {name:<23} ", subsequent_indent=" " * 26))
    display.say(f"\nSuites (`vla-rl list NAME` lists its tasks):\n  {', '.join(suite_names())}")


def _recipe_summary(path: Path) -> str:
    """Return the first sentence of the comment at the top of a recipe."""
    comment_lines = takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
    comment = " ".join(line[len("# ") :] for line in comment_lines)
    first_sentence, _, _ = comment.partition(". ")
    return first_sentence.removesuffix(".")
