"""The output folder of `sft`. While a job is unfinished, a marker there lists the files of its `start/`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vla_rl.checkpoint.job import SFT_JOB_FILE
from vla_rl.checkpoint.metrics_file import METRICS_FILE
from vla_rl.files import read_json, write_json
from vla_rl.folders import HeldFolder, has_content, remove_files
from vla_rl.model_files import card

CHECKPOINTS = "checkpoints"
DATASET_SUMMARY = ("preview.png", "dataset.json")
LOG_FILES = (SFT_JOB_FILE, METRICS_FILE, "report.html", "wandb_id.txt")
TENSORBOARD = "tensorboard"
_MARKER = ".unfinished"


@contextmanager
def marked_unfinished(out: Path) -> Iterator[None]:
    """Clean up `out` if the block fails before it has logged anything. Else the next attempt resumes or cleans up."""
    marker = out / _MARKER
    marker.touch()
    held_folder = HeldFolder(out)
    try:
        yield
    except BaseException:
        held_folder.check()  # what is now at this path may be another command's
        if not _has_logged(out):
            remove_unfinished(out)
        raise
    shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
    marker.unlink()


def record_start(out: Path) -> None:
    """Record that what `out/start` now holds is this attempt's."""
    write_json(out / _MARKER, {"start": _files_in(out / "start")})


def is_trained(out: Path) -> bool:
    """Whether the folder holds a whole new policy or a whole adapter. Each has its card written last."""
    return (out / card.FILE).exists() or (out / "adapter" / card.FILE).exists()


def remove_unfinished(out: Path) -> None:
    """Remove what a failed attempt wrote, unless there is something to go on from. That may be hours of work."""
    marker = out / _MARKER
    if not marker.exists() or is_trained(out) or has_content(out / CHECKPOINTS):
        return
    if marker.stat().st_size:
        listed = read_json(marker).get("start", [])
        remove_files(out / "start", [name for name in _files_in(out / "start") if name in listed])
    shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
    remove_files(out / TENSORBOARD, [path.name for path in (out / TENSORBOARD).glob("events.out.tfevents.*")])
    for name in (*DATASET_SUMMARY, *LOG_FILES, _MARKER):
        (out / name).unlink(missing_ok=True)


def _has_logged(out: Path) -> bool:
    path = out / METRICS_FILE
    return path.exists() and path.stat().st_size > 0


def _files_in(folder: Path) -> list[str]:
    """A link to a folder counts as a file, and is not followed."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return [str(path.relative_to(folder)) for path in paths]
