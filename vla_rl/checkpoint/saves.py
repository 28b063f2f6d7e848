"""A run's saves. Each is a complete folder `saves/<iteration>`, and `latest` is a link that moves to it atomically."""

import re
import shutil
import warnings
from pathlib import Path

from vla_rl.checkpoint.checksums import MERGED_PREFIX, find_damage, without_merged
from vla_rl.config.recipes import is_run
from vla_rl.errors import NewerFormat, UserError
from vla_rl.files import atomic_write, flush, partial_path
from vla_rl.folders import has_content, remove_files, set_aside
from vla_rl.model_files import save_info
from vla_rl.model_files.checksums import find_mismatches
from vla_rl.model_files.save_info import SaveInfo, best_save, read_save_info, write_save_info

_SAVE_NAME = re.compile(r"[0-9]{6,}")
# What a save consists of, where it does not list its files: it is from before format 3, or its `state.json` is damaged.
_PART_NAME = re.compile(
    r"adapter|merged|state|critic|prime|alpha|state\.json|state\.safetensors|buffer-[0-9]+\.safetensors"
)


def save_path(run: Path, iteration: int) -> Path:
    return run / "saves" / f"{iteration:06d}"


def run_of(save: Path, named: Path) -> Path | None:
    """Return the run that a resolved save lies in, unless it was copied out of that.

    `named` is the path that the user gave for it. Only that leads to the run if `saves` is a link to another disk.
    """
    named = named.absolute()
    linking = [folder.resolve() for folder in (named, *named.parents) if (folder / "saves").resolve() == save.parent]
    return next(filter(is_run, [*save.parents[:2], *linking]), None)


def latest_save(run: Path) -> Path | None:
    """Return the save to resume from, or None if there is none.

    Some ways of copying a folder lose the link `latest`, or make a folder of it. The save is found all the same.
    """
    link = run / "latest"
    if link.is_symlink() and _SAVE_NAME.fullmatch(link.readlink().name):
        target = run / "saves" / link.readlink().name
        if _is_save(target):
            if link.resolve() != target.resolve():  # it may lead to the place that the run was copied from
                _require_same_run([target, link])
            return target
    copied = _readable_info(link)
    if copied:
        original = save_path(run, copied.iteration)
        return original if _is_save(original) else link
    saves = _finished_saves(run)
    return saves[-1] if saves else None


def saved_iteration(run: Path) -> int:
    """Return the iteration of the latest save, or 0 if nothing has been saved."""
    latest = latest_save(run)
    return _iteration(latest) if latest else 0


def kept_saves(run: Path) -> list[Path]:
    """Return the saves up to the one that `latest` points at, oldest first."""
    latest_iteration = saved_iteration(run)
    return [save for save in _finished_saves(run) if int(save.name) <= latest_iteration]


def has_later_saves(run: Path) -> bool:
    """Whether `latest` has been pointed back at an earlier save."""
    return len(_finished_saves(run)) > len(kept_saves(run))


def warn_if_latest_is_gone(run: Path) -> bool:
    """Say so if the link `latest` names a later save than any that is there, and return whether it does."""
    link = run / "latest"
    named = link.readlink().name if link.is_symlink() else ""
    iteration = saved_iteration(run)
    is_gone = _SAVE_NAME.fullmatch(named) is not None and int(named) > iteration
    if is_gone:
        warnings.warn(f"{link} names saves/{named}, which is gone. Going back to iteration {iteration}.", stacklevel=1)
    return is_gone


def require_one_run(run: Path) -> None:
    _require_same_run(kept_saves(run))


def run_identity(run: Path) -> str | None:
    """Return the random ID that a run keeps from its first save on, wherever it is copied."""
    info = _newest_readable_info(run)
    return info.run if info else None


def check_base(run: Path, fingerprint: str) -> None:
    """Refuse base weights other than those that the run's saves were trained from."""
    info = _newest_readable_info(run)
    if info and info.base != fingerprint:
        raise UserError(f"{run} began from other base weights. Restore policy.path, or use a new run.dir.")


def find_damaged_saves(run: Path, has_remote_copy: bool = False) -> dict[Path, str]:
    """Say what is wrong with each save that is newer than the newest whole one. Refuse a run that has no whole one."""
    damaged: dict[Path, str] = {}
    for save in reversed(kept_saves(run)):
        damage = find_damage(save)
        if damage is None:
            return damaged
        damaged[save] = damage
    if damaged and not has_remote_copy:
        causes = "\n".join(damaged.values())
        raise UserError(f"{causes}\n{run} has no whole save. Restore one from a backup, or start a new run.")
    return damaged


def set_aside_damaged(run: Path, has_remote_copy: bool = False) -> None:
    """Make the newest whole save the latest. The damaged ones after it stay on the disk, under other names."""
    damaged = find_damaged_saves(run, has_remote_copy)
    if not damaged:
        return
    whole = [save for save in kept_saves(run) if save not in damaged]
    if whole:
        point_latest(run, whole[-1])
    for save, damage in damaged.items():
        kept = set_aside(save, "damaged")
        fallback = f"the save of iteration {_iteration(whole[-1])}" if whole else "the remote copy"
        warnings.warn(f"{damage} It is now {kept}. Going back to {fallback}.", stacklevel=1)


def point_latest(run: Path, save: Path) -> None:
    _set_link(run, "latest", save)


def point_best(run: Path) -> Path | None:
    """Point the link `best` at the save with the highest score, and return that."""
    best = best_save(kept_saves(run))
    if best:
        _set_link(run, "best", best)
    return best


def restore_link(run: Path) -> None:
    """Make the link `latest` again if it was lost, or leads to the place that the run was copied from."""
    latest = latest_save(run)
    if latest is None:
        return
    link = run / "latest"
    save = save_path(run, _iteration(latest))
    if not link.is_symlink() or link.readlink() != save.relative_to(run):
        point_latest(run, save)


def prune(
    run: Path, keep: int, keep_best: bool, in_use: Path | None = None, keep_every: int | None = None
) -> list[Path]:
    """Remove all saves but the newest `keep`, the best and the multiples of `keep_every`.

    Only the newest keeps its merged model.
    Return the saves that are kept, oldest first. The one `in_use` stays too, but only until a later call.
    """
    saves = _finished_saves(run)
    best = point_best(run) if keep_best else None
    if best is None and (run / "best").is_symlink():
        (run / "best").unlink()
    for save in saves[:-1]:
        _remove_merged_model(save)
    milestones = [save for save in saves if keep_every and int(save.name) % keep_every == 0]
    kept = [save for save in saves if save in saves[-keep:] or save == best or save in milestones]
    for save in saves:
        if save not in kept and save != in_use:
            _remove_save(save)
    return kept


def clear_unfinished(run: Path) -> None:
    """Remove half-written saves. Set aside those after `latest`, whose numbers are needed again."""
    for scratch in (run / "saves").glob(".*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)
    latest_iteration = saved_iteration(run)
    for folder in _numbered_folders(run):
        if int(folder.name) > latest_iteration:
            set_aside(folder, "superseded")


def _numbered_folders(run: Path) -> list[Path]:
    folders = [path for path in (run / "saves").glob("*") if _SAVE_NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(folders, key=lambda folder: int(folder.name))


def _finished_saves(run: Path) -> list[Path]:
    """Return every save that was written completely, oldest first."""
    return [folder for folder in _numbered_folders(run) if _is_save(folder)]


def _is_save(folder: Path) -> bool:
    """A pruned save's folder stays if the user had put files in it."""
    return (folder / save_info.FILE).exists() or (folder / "state" / ".metadata").exists()


def _iteration(save: Path) -> int:
    return int(save.name) if _SAVE_NAME.fullmatch(save.name) else read_save_info(save).iteration


def _readable_info(save: Path) -> SaveInfo | None:
    try:
        return read_save_info(save)
    except NewerFormat:
        raise
    except UserError:
        return None


def _require_same_run(saves: list[Path]) -> None:
    saves_by_run = {}
    for save in saves:
        info = _readable_info(save)
        if info and info.run:
            saves_by_run[info.run] = save
    if len(saves_by_run) > 1:
        first, second, *_ = saves_by_run.values()
        raise UserError(
            f"{first} and {second} are saves of two different runs. Move one away. To start from another run's "
            "weights, give its merged model as policy.path."
        )


def _newest_readable_info(run: Path) -> SaveInfo | None:
    infos = map(_readable_info, [*reversed(kept_saves(run)), run / "latest"])
    return next(filter(None, infos), None)


def _own_files(save: Path) -> list[str]:
    """Return the relative names of the files that were saved here, as against those that the user added or edited."""
    info = _readable_info(save)
    if info and info.checksums:
        suspects = {name: checksum for name, checksum in info.checksums.items() if _may_be_edited(save, name)}
        edited = find_mismatches(save, suspects)
        return [name for name in (*info.checksums, save_info.FILE) if name not in edited]
    paths = [path.relative_to(save) for path in save.rglob("*") if path.is_file()]
    return [str(path) for path in paths if _PART_NAME.fullmatch(path.parts[0])]


def _may_be_edited(save: Path, name: str) -> bool:
    """Weights take long to read, so they count only if they were written after the save was finished."""
    path = save / name
    if not path.is_file():
        return False
    is_weights = path.suffix in (".safetensors", ".distcp", ".pt", ".bin")
    return not is_weights or path.stat().st_mtime_ns > (save / save_info.FILE).stat().st_mtime_ns


def _remove_merged_model(save: Path) -> None:
    """It leaves the save's list too, so that one that the user merges there later is the user's."""
    if save.is_symlink():  # the user has moved it to another disk
        return
    remove_files(save, [name for name in _own_files(save) if name.startswith(MERGED_PREFIX)])
    info = _readable_info(save)
    if info and info.checksums != without_merged(info.checksums):
        write_save_info(save, info.model_copy(update={"checksums": without_merged(info.checksums)}))


def _remove_save(save: Path) -> None:
    if save.is_symlink():  # the user has moved it to another disk
        save.unlink()
        return
    own_files = _own_files(save)
    all_files = {str(path.relative_to(save)) for path in save.rglob("*") if not path.is_dir()}
    if all_files <= set(own_files):
        hidden = save.rename(partial_path(save))  # so that an interruption leaves nothing that looks like a save
        shutil.rmtree(hidden, ignore_errors=True)
    else:
        remove_files(save, own_files)


def _set_link(run: Path, name: str, save: Path) -> None:
    link = run / name
    if link.is_dir() and not link.is_symlink():
        _dissolve_copied_link(run, link)
    with atomic_write(link) as new_link:
        new_link.unlink(missing_ok=True)
        new_link.symlink_to(save.relative_to(run))
    flush(run)


def _dissolve_copied_link(run: Path, folder: Path) -> None:
    """Remove the folder that a copy or an archive made of a link. It replaces its original if that is not whole."""
    info = _readable_info(folder)
    if info:
        original = save_path(run, info.iteration)
        if find_damage(original) is None:
            remove_files(folder, _own_files(folder))
        else:
            original.parent.mkdir(exist_ok=True)
            if original.exists():
                set_aside(original, "damaged")
            folder.rename(original)
    if has_content(folder):
        set_aside(folder, "kept")
    elif folder.exists():
        shutil.rmtree(folder)
