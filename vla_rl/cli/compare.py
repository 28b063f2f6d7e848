"""Compare two evaluations on the episodes that both ran."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.cli.arguments import add_out, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", type=Path, help="a folder that `vla-rl eval` wrote")
    parser.add_argument("second", metavar="B", type=Path, help="another; gains are this one's")
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api
    from vla_rl.display import Terminal
    from vla_rl.evaluation.statistics import describe_change

    recipe, overrides = split_settings(arguments.settings)
    display = Terminal()
    comparison = api.compare(
        arguments.first, arguments.second, arguments.out, overrides, recipe=recipe, display=display
    )

    benchmarks = {kind["suite"] for kind in comparison["kinds"]}
    for task in comparison["tasks"]:
        if task["suite"] not in benchmarks:
            display.say(f"{task['gained']:>4} gained {task['lost']:>4} lost  {task['instruction']}")
    for kind in comparison["kinds"]:
        display.say(f"{kind['gained']:>4} gained {kind['lost']:>4} lost  {kind['suite']}, {kind['kind']}")
    display.say(f"B against A, on {comparison['episodes']} paired episodes: {describe_change(comparison)}")
    display.say(f"Report: {arguments.out / 'report.html'}")
