"""List the shipped recipes and suites, or one suite's tasks."""

import textwrap
from argparse import ArgumentParser, Namespace
from itertools import takewhile


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", nargs="?", help="a built-in suite, or your own files")


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import shipped_recipes
    from vla_rl.display import Terminal
    from vla_rl.sim.registry import find_suite, suite_names

    say = Terminal().say
    if arguments.suite:
        for number, task in enumerate(find_suite(arguments.suite).tasks):
            say(f"{number:>3}  {task.name}: {task.instruction} ({task.max_steps} steps)")
        return
    say("Recipes (`vla-rl config NAME` prints one):")
    for name, path in shipped_recipes().items():
        header = takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
        purpose = " ".join(line[2:] for line in header).split(". ")[0].removesuffix(".")
        say(textwrap.fill(purpose, 100, initial_indent=f"  {name:<22}", subsequent_indent=" " * 24))
    say(f"\nSuites (`vla-rl list NAME` lists its tasks):\n  {', '.join(suite_names())}")
