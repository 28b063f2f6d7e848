"""The model card `vla_rl.json`, which records how a checkpoint or adapter was made, beside its family's own files."""

import os
from pathlib import Path
from typing import Any

from vla_rl.config.parsing import Section, validate
from vla_rl.files import check_format, read_json, write_json

FILE = "vla_rl.json"
FORMAT = 1


class BaseReference(Section):
    """The checkpoint that an adapter belongs to."""

    path: str  # absolute, or a hub name
    relative: str | None = None  # from the adapter's folder, so that a run can be moved as a whole
    fingerprint: str

    @classmethod
    def at(cls, name: str, adapter: Path, fingerprint: str) -> "BaseReference":
        """Refer to the base checkpoint `name` from the folder `adapter`."""
        is_local = Path(name).is_absolute()
        relative = os.path.relpath(name, adapter.resolve()) if is_local else None
        return cls(path=name, relative=relative, fingerprint=fingerprint)

    def locate(self, adapter: Path) -> str:
        """Return where the base is: at its relative path from the folder `adapter` if that exists, else at `path`."""
        if self.relative:
            folder = adapter.resolve() / self.relative
            if folder.is_dir():
                return os.path.normpath(folder)
        return self.path


class ModelCard(Section):
    format: int = FORMAT
    policy: dict[str, Any] = {}  # noqa: RUF012  (the `policy.*` keys that it was trained with)
    suite: str | None = None
    tasks: tuple[str, ...] | None = None
    base: BaseReference | None = None  # adapters only
    merged: tuple[str, ...] = ()  # fingerprints of the adapters that are already in these weights


def read_card(folder: Path) -> ModelCard:
    """Read a folder's card. A checkpoint that has none gets an empty one."""
    path = folder / FILE
    if not path.exists():
        return ModelCard()
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    return validate(ModelCard, content, str(path))


def write_card(folder: Path, card: ModelCard) -> None:
    write_json(folder / FILE, card.model_dump(mode="json"))
