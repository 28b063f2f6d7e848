"""`vla_rl.json`: what a checkpoint or adapter that we wrote knows about itself, beyond its family's own files."""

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
        relative = os.path.relpath(name, adapter.resolve()) if Path(name).is_absolute() else None
        return cls(path=name, relative=relative, fingerprint=fingerprint)

    def locate(self, adapter: Path) -> str:
        nearby = adapter.resolve() / self.relative if self.relative else None
        return os.path.normpath(nearby) if nearby and nearby.is_dir() else self.path


class ModelCard(Section):
    format: int = FORMAT
    policy: dict[str, Any] = {}  # noqa: RUF012  (the `policy.*` keys that it was trained with)
    suite: str | None = None
    tasks: tuple[str, ...] | None = None
    base: BaseReference | None = None  # adapters only
    merged: tuple[str, ...] = ()  # fingerprints of the adapters that are already in these weights


def read_card(folder: Path) -> ModelCard:
    path = folder / FILE
    if not path.exists():
        return ModelCard()
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    return validate(ModelCard, content, str(path))


def write_card(folder: Path, card: ModelCard) -> None:
    write_json(folder / FILE, card.model_dump(mode="json"))
