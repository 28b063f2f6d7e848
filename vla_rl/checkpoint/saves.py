"""A run's saves. Each is a whole folder under `saves/`, and `latest` is a link that moves to it in one step."""

import shutil
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.files import check_format, flush, read_json

FORMAT = 2


def _finished(run: Path) -> list[Path]:
    return sorted(path for path in (run / "saves").glob("*") if path.name.isdecimal())


def latest_save(run: Path) -> Path | None:
    """The newest save stands in for a link that was lost, as some ways of copying a folder lose it."""
    link = run / "latest"
    return link if link.is_dir() else next(reversed(_finished(run)), None)


def saved_iteration(run: Path) -> int:
    """0 when nothing has been saved."""
    return int(_state(run).get("iteration", 0))


def kept_saves(run: Path) -> list[Path]:
    """Oldest first, up to the one that `latest` points at."""
    newest = saved_iteration(run)
    return [save for save in _finished(run) if int(save.name) <= newest]


def run_identity(run: Path) -> str | None:
    """A random name that a run keeps from its first save on, wherever it is copied."""
    return _state(run).get("run")


def _state(run: Path) -> dict[str, Any]:
    return {} if (latest := latest_save(run)) is None else read_save_info(latest)


def read_save_info(save: Path) -> dict[str, Any]:
    state = read_json(save / "state.json")
    check_format(state.get("format"), FORMAT, save / "state.json")
    return state


def _point(run: Path, name: str, save: Path) -> None:
    link = run / f".{name}.partial"
    link.unlink(missing_ok=True)
    link.symlink_to(save.relative_to(run))
    if (run / name).is_dir() and not (run / name).is_symlink():  # the run was copied by a tool that follows links
        former = run / "saves" / f"{read_save_info(run / name)['iteration']:06d}"
        shutil.rmtree(former, ignore_errors=True)
        (run / name).rename(former)
    link.replace(run / name)
    flush(run)


def point_latest(run: Path, save: Path) -> None:
    _point(run, "latest", save)


def point_best(run: Path) -> Path | None:
    scored = [(score, save) for save in kept_saves(run) if (score := read_save_info(save).get("score")) is not None]
    if not scored:
        return None
    _point(run, "best", max(scored)[1])
    return max(scored)[1]


def restore_link(run: Path) -> None:
    if (latest := latest_save(run)) and latest.name != "latest":
        point_latest(run, latest)


def check_base(run: Path, fingerprint: str) -> None:
    if _state(run).get("base", fingerprint) != fingerprint:
        raise UserError(f"{run} began from other base weights. Restore policy.path, or use a new run.dir.")


def prune(run: Path, keep: int, keep_best: bool) -> None:
    """Remove all saves but the newest `keep` and the best, and all merged models but the newest."""
    saves = _finished(run)
    best = point_best(run) if keep_best else None
    if not best and (run / "best").is_symlink():
        (run / "best").unlink()
    for save in saves[:-keep]:
        if save != best:
            _discard(save)
    for save in saves[:-1]:
        shutil.rmtree(save / "merged", ignore_errors=True)


def clear_unfinished(run: Path) -> None:
    """Remove what a crash left: half-written saves, and whole ones that `latest` never came to point at."""
    for path in [*(run / "saves").glob(".*.partial"), *_finished(run)[len(kept_saves(run)) :]]:
        _discard(path)


def _discard(folder: Path) -> None:
    """Renamed first, so that an interruption leaves nothing that looks like a save."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")), ignore_errors=True)
