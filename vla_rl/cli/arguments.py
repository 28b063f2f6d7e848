"""Arguments that several commands share."""

import os
from argparse import ArgumentParser
from pathlib import Path

_RECIPE_HELP = "a shipped recipe's name or a YAML file"
DEFAULT_RECIPE_HELP = "a shipped recipe's name (default: quickstart) or a YAML file"


def add_settings(parser: ArgumentParser, recipe_help: str = _RECIPE_HELP) -> None:
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="[RECIPE] key=value", help=f"{recipe_help}, then overrides"
    )


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, metavar="DIR", type=lambda text: Path(text).expanduser(), help="a new folder"
    )


def split_settings(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the recipe, if the first word is one, and the overrides."""
    if words and _is_recipe(words[0]):
        return words[0], words[1:]
    return None, words


def _is_recipe(word: str) -> bool:
    """A word with `=` is an override, unless a file has that name."""
    # Unlike pathlib's, these functions never raise, whatever the word is.
    return "=" not in word or os.path.isfile(os.path.expanduser(word))  # noqa: PTH111, PTH113


def set_torch_threads(threads: int | None) -> None:
    """Apply `run.threads` for the rest of this process."""
    import torch

    from vla_rl.runtime.devices import default_threads

    torch.set_num_threads(threads or default_threads(1))
