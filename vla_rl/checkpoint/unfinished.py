"""Cleaning up after an `sft` that failed or was killed. A marker in its folder lists the files that it wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vla_rl.files import read_json, write_json
from vla_rl.folders import HeldFolder, remove_files
from vla_rl.model_files import card

_MARKER = ".unfinished"
DATASET_SUMMARY = ("preview.png", "dataset.json")


@contextmanager
def marked_unfinished(out: Path) -> Iterator[None]:
    """Clean up `out` if the block fails. If the process is killed, the marker tells the next attempt to do so."""
    marker = out / _MARKER
    marker.touch()
    held_folder = HeldFolder(out)
    try:
        yield
    except BaseException:
        held_folder.check()  # what is now at this path may be another command's
        remove_unfinished(out)
        raise
    marker.unlink()


def record_start(out: Path) -> None:
    """Record that what `out/start` now holds is this attempt's."""
    write_json(out / _MARKER, {"start": _files_in(out / "start")})


def remove_unfinished(out: Path) -> None:
    """Remove what a failed attempt wrote, unless its adapter is whole. That is hours of work, and can be merged."""
    marker = out / _MARKER
    if not marker.exists() or (out / "adapter" / card.FILE).exists():
        return
    if marker.stat().st_size:
        listed = read_json(marker).get("start", [])
        remove_files(out / "start", [name for name in _files_in(out / "start") if name in listed])
    for name in (*DATASET_SUMMARY, _MARKER):
        (out / name).unlink(missing_ok=True)


def _files_in(folder: Path) -> list[str]:
    """A link to a folder counts as a file, and is not followed."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return [str(path.relative_to(folder)) for path in paths]
