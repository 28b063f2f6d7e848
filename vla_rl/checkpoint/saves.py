"""A run's saves. Each is a complete folder `saves/<iteration>`, and `latest` is a link that moves to it atomically."""

import shutil
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.files import atomic_write, check_format, flush, partial_path, read_json

FORMAT = 2


def read_save_info(save: Path) -> dict[str, Any]:
    """Read a save's `state.json`: its format, its run's identity, its iteration, its base and its score."""
    info = read_json(save / "state.json")
    check_format(info.get("format"), FORMAT, save / "state.json")
    return info


def latest_save(run: Path) -> Path | None:
    """Return the save to resume from, or None if there is none.

    Some ways of copying a folder lose the link `latest`. The newest save then stands in for it.
    """
    link = run / "latest"
    if link.is_dir():
        return link
    saves = _finished_saves(run)
    return saves[-1] if saves else None


def saved_iteration(run: Path) -> int:
    """Return the iteration of the latest save, or 0 if nothing has been saved."""
    return int(_read_latest_info(run).get("iteration", 0))


def kept_saves(run: Path) -> list[Path]:
    """Return the saves up to the one that `latest` points at, oldest first."""
    latest_iteration = saved_iteration(run)
    return [save for save in _finished_saves(run) if int(save.name) <= latest_iteration]


def run_identity(run: Path) -> str | None:
    """Return the random ID that a run keeps from its first save on, wherever it is copied."""
    return _read_latest_info(run).get("run")


def check_base(run: Path, fingerprint: str) -> None:
    """Refuse base weights other than those that the run's saves were trained from."""
    recorded = _read_latest_info(run).get("base", fingerprint)
    if recorded != fingerprint:
        raise UserError(f"{run} began from other base weights. Restore policy.path, or use a new run.dir.")


def point_latest(run: Path, save: Path) -> None:
    _set_link(run, "latest", save)


def point_best(run: Path) -> Path | None:
    """Point the link `best` at the save with the highest score, and return that. In a tie, the newer save wins."""
    scores = {}
    for save in kept_saves(run):
        score = read_save_info(save).get("score")
        if score is not None:
            scores[save] = score
    if not scores:
        return None
    best = max(scores, key=lambda save: (scores[save], save))
    _set_link(run, "best", best)
    return best


def restore_link(run: Path) -> None:
    """Make the link `latest` again if it was lost."""
    latest = latest_save(run)
    if latest is not None and latest.name != "latest":
        point_latest(run, latest)


def prune(run: Path, keep: int, keep_best: bool) -> None:
    """Remove all saves but the newest `keep` and the best, and all merged models but the newest."""
    saves = _finished_saves(run)
    best = point_best(run) if keep_best else None
    if best is None and (run / "best").is_symlink():
        (run / "best").unlink()
    for save in saves[:-keep]:
        if save != best:
            _remove_save(save)
    for save in saves[:-1]:
        shutil.rmtree(save / "merged", ignore_errors=True)


def clear_unfinished(run: Path) -> None:
    """Remove what a crash left: half-written saves, and complete ones that `latest` never came to point at."""
    half_written = list((run / "saves").glob(".*.partial"))
    kept = kept_saves(run)
    after_latest = [save for save in _finished_saves(run) if save not in kept]
    for folder in half_written + after_latest:
        _remove_save(folder)


def _finished_saves(run: Path) -> list[Path]:
    """Return every save that was written completely, oldest first."""
    return sorted(path for path in (run / "saves").glob("*") if path.name.isdecimal())


def _read_latest_info(run: Path) -> dict[str, Any]:
    latest = latest_save(run)
    return {} if latest is None else read_save_info(latest)


def _set_link(run: Path, name: str, save: Path) -> None:
    link = run / name
    with atomic_write(link) as new_link:
        new_link.unlink(missing_ok=True)
        new_link.symlink_to(save.relative_to(run))

        # A tool that follows links has copied the run, and made a folder of this link. Move it back among the saves.
        if link.is_dir() and not link.is_symlink():
            iteration = read_save_info(link)["iteration"]
            original = run / "saves" / f"{iteration:06d}"
            shutil.rmtree(original, ignore_errors=True)
            link.rename(original)
    flush(run)


def _remove_save(folder: Path) -> None:
    """Rename a save and then delete it, so that an interruption leaves nothing that looks like a save."""
    hidden = folder.rename(partial_path(folder))
    shutil.rmtree(hidden, ignore_errors=True)
