"""Train every combination of some settings and seeds, and report on them. Run again, it resumes."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import DEFAULT_RECIPE_HELP, add_out, add_settings, split_settings
from vla_rl.errors import UserError


def configure(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RECIPE_HELP)
    parser.add_argument(
        "--over", action="append", required=True, metavar="KEY=A,B", help="a key and its values; may be repeated"
    )
    parser.add_argument(
        "--parallel", type=int, metavar="N", help="runs at once (default: 1, or as many as fit on cluster.address)"
    )
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    recipe, overrides = split_settings(arguments.settings)
    over = {}
    for word in arguments.over:
        key, equals, values = word.partition("=")
        if not equals:
            raise UserError(f"--over {word} should look like --over run.seed=0,1,2.")
        if key.strip() in over:
            raise UserError(f"--over names {key} twice. Give all its values at once, as in {key}=A,B.")
        over[key.strip()] = _split_values(values)
    api.sweep(recipe, over, arguments.out, overrides, parallel=arguments.parallel)


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets, so that `[0,1],[2]` is two lists."""
    values = [""]
    depth = 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]
