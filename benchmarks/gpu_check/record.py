"""How a part of the check hands back its results."""

from pathlib import Path
from typing import Any

from vla_rl.files import write_json


class Skipped(Exception):
    """The part cannot run on this machine, which is no failure."""


class Failed(Exception):
    """The part found something wrong. The message says it all, so no traceback is kept."""


class Record:
    """Is written to a file at each update, so that a part that crashes or hangs leaves what it had."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content: dict[str, Any] = {}

    @property
    def scratch_dir(self) -> Path:
        """A folder that is removed after the part, however that ends."""
        return self._path.parent

    def update(self, **entries: Any) -> None:
        self._content |= entries
        write_json(self._path, self._content)
