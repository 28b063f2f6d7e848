"""`state.json`, which says what a run's save is, and holds the checksums of its other files."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError, name_some
from vla_rl.files import check_format, read_json, write_json
from vla_rl.folders import has_content
from vla_rl.model_files.checksums import Checksums, RelativeChecksums, find_mismatches

FILE = "state.json"
# A save is written in the oldest of these formats that can hold it.
VALIDATED_FORMAT = 5  # it has a validation score
LEAN_STATE_FORMAT = 4  # `state/` leaves the fully trained weights to the adapter
WHOLE_STATE_FORMAT = 3
FORMAT = VALIDATED_FORMAT  # the newest


class SaveInfo(Section):
    format: int = WHOLE_STATE_FORMAT
    run: str | None = None  # the random ID that a run keeps from its first save on. Format 1 has none.
    iteration: int
    base: str  # its fingerprint
    score: float | None = None  # success in training, since the save before. Format 1 has none.
    validation: float | None = None  # success in its validation
    checksums: RelativeChecksums = {}  # noqa: RUF012  (formats 1 and 2 have none)

    @property
    def sort_key(self) -> tuple[bool, float]:
        """Order saves for `best`: by validation, and below all of those, by success in training."""
        if self.validation is not None:
            return True, self.validation
        return False, self.score or 0.0


def read_save_info(save: Path) -> SaveInfo:
    path = save / FILE
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    return validate(SaveInfo, content, str(path))


def write_save_info(save: Path, info: SaveInfo) -> None:
    absent = {"validation"} if info.validation is None else set()
    write_json(save / FILE, info.model_dump(mode="json", exclude=absent))


class Mismatches(NamedTuple):
    """The files of a save that are not as they were written."""

    damaged: list[str]  # or missing
    edited: list[str]  # notes, and files that still hold JSON, which people do change on purpose


def find_damaged_files(folder: Path) -> Mismatches:
    """Check a save's `adapter/` or `merged/` against the save's checksums. Any other folder has none."""
    save = folder.parent
    if folder.name not in ("adapter", "merged") or not (save / "state").is_dir() or not (save / FILE).is_file():
        return Mismatches([], [])
    checksums = read_save_info(save).checksums
    recorded = {name: checksum for name, checksum in checksums.items() if name.startswith(f"{folder.name}/")}
    return compare_with_checksums(save, recorded)


def compare_with_checksums(save: Path, recorded: Checksums) -> Mismatches:
    mismatches = find_mismatches(save, recorded)
    edited = [name for name in mismatches if _holds_json(save / name) or _is_note(save / name)]
    return Mismatches([name for name in mismatches if name not in edited], edited)


def check_saved_model(folder: Path) -> None:
    """Refuse a save's `adapter/` or `merged/` if it is damaged, and say so if it was edited."""
    mismatches = find_damaged_files(folder)
    if mismatches.damaged:
        names = name_some(mismatches.damaged)
        raise UserError(
            f"{folder.parent} is damaged: {names} is missing or does not match its checksum. "
            "Use an earlier save, or resume the run, which makes it again."
        )
    if mismatches.edited:
        warnings.warn(f"{name_some(mismatches.edited)} has been edited since {folder.parent} was saved.", stacklevel=1)


def warn_if_part_of_run(base: Path, dependant: str) -> None:
    """`dependant` names what is about to be trained on the checkpoint in the folder `base`."""
    if base.name == "merged" and (base.parent / FILE).exists():
        warnings.warn(
            f"{base} is part of another run, which removes it if it saves again. It is needed for as long as "
            f"{dependant} is used, so consider training from a copy.",
            stacklevel=1,
        )


def follow_lost_link(folder: Path) -> Path:
    """Return where `RUN/latest/NAME` or `RUN/best/NAME` is, if an archive has dropped that link. Other paths stay.

    A merged model that the save turns out not to have is refused.
    """
    found = _find_in_save(folder)
    is_unmerged = found.name == "merged" and not os.path.lexists(found)
    if is_unmerged and os.path.isfile(found.parent / FILE):  # noqa: PTH113  (pathlib's raises for a name too long)
        adapter = folder.with_name("adapter")
        raise UserError(
            f"There is no folder {folder}. Only a run's newest save has a merged model, and with run.merge=end only "
            f"once the run has finished. Use {adapter}, or merge it: vla-rl merge {adapter} --out DIR"
        )
    return found


def _find_in_save(folder: Path) -> Path:
    link = folder.parent
    if link.name not in ("latest", "best") or (link.is_dir() and has_content(link)):
        return folder
    if link.is_symlink():  # it may lead to where the run used to be, but it names its save
        named = link.parent / "saves" / link.readlink().name
        return named / folder.name if named.is_dir() else folder
    saves = [path.parent for path in link.parent.glob(f"saves/*/{FILE}") if path.parent.name.isdecimal()]
    if not saves:
        return folder
    newest_first = sorted(saves, key=lambda save: int(save.name), reverse=True)
    if link.name == "latest":
        return newest_first[0] / folder.name
    return (best_save(saves) or newest_first[0]) / folder.name


def best_save(saves: Iterable[Path]) -> Path | None:
    """Return the save with the highest score, and in a tie the newer one. Unreadable saves are passed over."""
    sort_keys = {}
    for save in saves:
        with suppress(UserError):
            info = read_save_info(save)
            if info.score is not None:
                sort_keys[save] = info.sort_key
    return max(sort_keys, key=lambda save: (sort_keys[save], save), default=None)


def _is_note(path: Path) -> bool:
    """No model is loaded from such a file. A merge inherits it from its base."""
    return path.suffix in (".md", ".yaml", ".yml") and path.is_file()


def _holds_json(path: Path) -> bool:
    with suppress(UserError):
        return path.suffix == ".json" and bool(read_json(path))
    return False
