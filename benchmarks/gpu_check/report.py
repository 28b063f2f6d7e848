"""The file that the check writes. Users send it to strangers, so it does not say who or where they are."""

import getpass
import math
import platform
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.process import ROOT
from vla_rl.files import write_json

FORMAT = 1
_VERBATIM_KEYS = ("status", "device", "gpu")  # they hold no private text, and a host may well be called `gpu`


class Report:
    """Is rewritten after each part. Its status stays `incomplete` until `finish`."""

    def __init__(self, path: Path, toy: bool) -> None:
        self._path = path
        self._started = time.monotonic()
        self.content: dict[str, Any] = {"format": FORMAT, "status": "incomplete", "toy": toy, "wall_seconds": 0}
        self.write()

    def add(self, name: str, result: dict[str, Any]) -> None:
        self.content[name] = result
        self._announce(name, result)

    def add_recipe(self, name: str, result: dict[str, Any]) -> None:
        self.content.setdefault("recipes", {})[name] = result
        self._announce(name, result)

    def finish(self) -> None:
        failed = any(result["status"] == "failed" for result in list_parts(self.content).values())
        self.content["status"] = "failed" if failed else "passed"
        self.write()

    def _announce(self, name: str, result: dict[str, Any]) -> None:
        self.write()
        print(f"{name}: {result['status']} after {result['wall_seconds']:.0f} s", file=sys.stderr, flush=True)

    def write(self) -> None:
        self.content["wall_seconds"] = time.monotonic() - self._started
        write_json(self._path, _publishable(self.content))


def list_parts(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the results of the parts that have run, by name."""
    parts = {name: content[name] for name in ("machine", "tests", "renderer") if name in content}
    return parts | content.get("recipes", {})


def anonymize(text: str) -> str:
    """Replace the user's folders, their name and the host's."""
    folders = {str(ROOT): "<repository>", sys.prefix: "<python>", str(Path.home()): "<home>"}
    for folder in sorted(folders, key=len, reverse=True):  # one may lie in another
        if folder != "/":
            text = re.sub(rf"{re.escape(folder)}(?!\w)", folders[folder], text)
    text = re.sub(r"/(home|Users)/[^/\s]+", "<home>", text)

    host = platform.node()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, placeholder in names.items():
        if name:
            text = re.sub(rf"(?<![\w<]){re.escape(name)}(?!\w)", placeholder, text)
    return text


def _publishable(value: Any) -> Any:
    """Anonymize texts and round numbers. JSON has no NaN, so that becomes a text."""
    if isinstance(value, dict):
        return {key: item if key in _VERBATIM_KEYS else _publishable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_publishable(item) for item in value]
    if isinstance(value, str):
        return anonymize(value)
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else str(value)
    return value
