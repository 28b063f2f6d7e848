"""Arguments that several commands share."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vla_rl.config.schema import Config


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
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], words[1:]
    return None, words


def use_threads(config: "Config") -> None:
    import torch

    from vla_rl.ranks import default_threads

    torch.set_num_threads(config.run.threads or default_threads(1))
