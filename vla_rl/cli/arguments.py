"""Arguments that several commands share."""

import os
from argparse import Action, ArgumentParser, Namespace
from itertools import takewhile
from typing import Any

from vla_rl.files import expand_home

_RECIPE_SUFFIXES = (".yaml", ".yml", ".json")
_RECIPE_HELP = "a shipped recipe's name or a YAML file"
DEFAULT_RECIPE_HELP = "a shipped recipe's name (default: quickstart) or a YAML file"


def add_settings(parser: ArgumentParser, recipe_help: str = _RECIPE_HELP) -> None:
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="[RECIPE] key=value", help=f"{recipe_help}, then overrides"
    )


class _StorePath(Action):
    """Stores a path with `~` expanded. As a `type`, `expand_home` would have its message replaced by argparse's."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, path: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, expand_home(path))


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", action=_StorePath, help="a new folder")


def split_settings(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the recipe, if the first word is one, and the overrides."""
    if words and _is_recipe(words[0]):
        return words[0], words[1:]
    return None, words


def _is_recipe(word: str) -> bool:
    """A word with `=` is an override, unless a file or folder has that name."""
    # Unlike pathlib's, these functions never raise, whatever the word is.
    return "=" not in word or os.path.exists(os.path.expanduser(word))  # noqa: PTH110, PTH111


def split_datasets(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the datasets that the words begin with, and the rest."""
    datasets = list(takewhile(_is_dataset, words))
    return datasets, words[len(datasets) :]


def _is_dataset(word: str) -> bool:
    """A word that is neither a recipe nor an override is a dataset if it exists, or has a slash as hub names do."""
    from vla_rl.config.recipes import shipped_recipes

    if word in shipped_recipes() or word.lower().endswith(_RECIPE_SUFFIXES):
        return False
    path = os.path.expanduser(word)  # noqa: PTH111  (pathlib's functions may raise)
    if os.path.isfile(path):  # noqa: PTH113  (a recipe's file may have any name)
        import h5py

        return bool(h5py.is_hdf5(path))
    return os.path.isdir(path) or ("/" in word and "=" not in word)  # noqa: PTH112
