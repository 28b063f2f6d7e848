"""Arguments that several commands share."""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vla_rl.config.schema import Config

DEFAULT_RECIPE = "a shipped recipe's name (default: quickstart) or a YAML file"


def add_settings(parser: ArgumentParser, recipe: str = "a shipped recipe's name or a YAML file") -> None:
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="[RECIPE] key=value", help=f"{recipe}, then overrides"
    )


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, metavar="DIR", type=lambda text: Path(text).expanduser(), help="a new folder"
    )


def split_settings(words: list[str]) -> tuple[str | None, list[str]]:
    """The recipe, if the first word is one, and the overrides."""
    if words and ("=" not in words[0] or os.path.isfile(os.path.expanduser(words[0]))):  # noqa: PTH111, PTH113  (these never raise)
        return words[0], words[1:]
    return None, words


def use_threads(config: "Config") -> None:
    import torch

    from vla_rl.runtime.devices import default_threads

    torch.set_num_threads(config.run.threads or default_threads(1))
