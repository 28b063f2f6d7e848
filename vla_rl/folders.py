"""The rule for writing: a command's output folder, its lock, and what may be removed from it.

A command writes only into a folder that is empty or that it can show to be its own, holds that folder's lock, and
deletes only what it wrote. What is in its way, it refuses or sets aside.
"""

import glob
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from vla_rl.errors import UserError
from vla_rl.files import flush, partial_path

LOCK_FILE = ".lock"
# What a folder may hold and still count as empty: our lock and scratch names, and what file systems and desktops add.
_NOT_CONTENT = re.compile(r"\.lock|\..+\.partial|\.DS_Store|\.gitkeep|lost\+found")


def make_folder(folder: Path) -> None:
    """Create a folder and its parents if they are missing, and check that it is writable."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Name another folder.") from None
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}. Name another folder.")


def has_content(folder: Path) -> bool:
    """Return whether there is a file at this path, or a folder that is not empty."""
    if not folder.is_dir():
        return folder.exists()
    return any(is_content(path.name) for path in folder.iterdir())


def is_content(name: str) -> bool:
    """Return whether a folder that holds a file of this name is no longer empty."""
    return _NOT_CONTENT.fullmatch(name) is None


def require_new(folder: Path) -> None:
    """Refuse an output folder that already holds something or cannot be written. This creates its parent."""
    if has_content(folder):
        raise UserError(f"{folder} already exists and is not empty. Name a new folder, or remove it.")
    target = _follow_links(folder)
    make_folder(target if target.is_dir() else target.parent)


def set_aside(path: Path, label: str) -> Path:
    """Rename a file or folder that is in the way to the first free `NAME.label-N`, and return that path."""
    return path.rename(_free_path(path, label))


def set_aside_content(folder: Path, label: str, marker: str) -> Path:
    """Do as `set_aside` does, but leave the folder itself, and so its lock.

    The file `marker`, which shows whose the folder is, goes last, in case the process is killed on the way.
    """
    destination = _free_path(folder, label)
    destination.mkdir()
    _move_content(folder, destination, last=marker)
    return destination


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Delete the files of these relative names, and the folders that this empties. Anything else in `folder` stays.

    So does what lies behind a link to a folder, where the user has moved it to keep it.
    """
    parents: set[Path] = set()
    for name in names:
        if any((folder / parent).is_symlink() for parent in Path(name).parents[:-1]):
            continue
        (folder / name).unlink(missing_ok=True)
        parents.update(Path(name).parents)
    for parent in sorted(parents, reverse=True):  # a folder sorts before what is in it
        with suppress(OSError):
            (folder / parent).rmdir()


class HeldFolder:
    """Tells whether a locked folder is still at its path. Any process may ask, on any node that sees the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._lock_inode = _inode(self._folder / LOCK_FILE)
        self._host = socket.gethostname()

    def check(self) -> None:
        inode = _inode(self._folder / LOCK_FILE)
        if socket.gethostname() != self._host and inode is not None:  # a mounted bucket numbers files anew on each node
            return
        if inode != self._lock_inode:
            raise UserError(f"{self._folder} was moved or removed while this command was writing to it, so it stops.")


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Make a folder that is written in place, and keep other commands out. If it is new and stays empty, it goes."""
    if folder.is_symlink():
        folder = _follow_links(folder)
    is_new = not folder.exists()
    with ExitStack() as stack:
        if is_new:
            with _lock(folder):
                make_folder(folder)
            stack.callback(_remove_if_empty, folder)
        stack.enter_context(_lock(folder))
        yield


def require_unlocked(folder: Path) -> None:
    """Refuse a folder that another command is writing to."""
    if (folder / LOCK_FILE).exists():
        with _lock(folder):
            pass


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose content becomes that of `folder` only if the block succeeds.

    The scratch folder lies inside `folder` if that exists, since it may be a mount point, or in a read-only parent.
    """
    require_new(folder)
    folder = _follow_links(folder)
    with _lock(folder):
        require_new(folder)  # another command may have finished in between
        _remove_stale_scratch(folder)
        scratch = partial_path(folder, attempt=secrets.token_hex(4))
        if folder.is_dir():
            scratch = folder / scratch.name
        scratch.mkdir()
        try:
            yield scratch
            _flush_tree(scratch)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        _publish(scratch, folder)


def remove_abandoned_scratch(folder: Path) -> None:
    """Remove what a command that was killed in `new_folder` left behind. One that is still writing is left alone."""
    if _stale_scratch(folder):
        with suppress(UserError), _lock(folder):
            _remove_stale_scratch(folder)


def commit_folder(scratch: Path, folder: Path) -> None:
    """Force a finished scratch folder onto the disk, and rename it to `folder`."""
    _flush_tree(scratch)
    _publish(scratch, folder)


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Hold the lock of a folder. That of a folder that does not exist yet lies beside it."""
    path = folder / LOCK_FILE if folder.is_dir() else folder.with_name(f".{folder.name}{LOCK_FILE}")
    make_folder(path.parent)
    with suppress(FileNotFoundError):
        if path.stat().st_size:  # ours are empty, and locking would empty it
            raise UserError(f"{path} is not a lock of vla-rl's. Name another folder than {folder}.")
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait for it, or name another folder.") from None
    inode = _inode(path)
    try:
        yield
    finally:
        if _inode(path) == inode:  # else the folder was moved, and this is another command's lock
            path.unlink(missing_ok=True)  # filelock tries again if the file that it locked has been removed
        lock.release()


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def _follow_links(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if any(part.is_symlink() for part in (target, *target.parents)):
        raise UserError(f"{path} is a loop of symbolic links. Remove it, or name another folder.")
    return target


def _free_path(path: Path, label: str) -> Path:
    candidates = (path.with_name(f"{path.name}.{label}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _move_content(source: Path, destination: Path, last: str | None = None) -> None:
    for path in sorted(source.iterdir(), key=lambda path: path.name == last):
        if path.name != LOCK_FILE:
            path.rename(destination / path.name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _stale_scratch(folder: Path) -> list[Path]:
    pattern = partial_path(Path(glob.escape(folder.name)), attempt="[0-9a-f]" * 8).name
    return [*folder.glob(pattern), *folder.parent.glob(pattern)]


def _remove_stale_scratch(folder: Path) -> None:
    """Remove the scratch folders of commands that were killed while writing `folder`. The caller holds its lock."""
    for scratch in _stale_scratch(folder):
        shutil.rmtree(scratch, ignore_errors=True)


def _flush_tree(folder: Path) -> None:
    for path in folder.rglob("*"):
        flush(path)
    flush(folder)


def _publish(scratch: Path, folder: Path) -> None:
    if has_content(folder):
        kept = scratch.rename(_free_path(scratch.with_name(folder.name), "finished"))
        raise UserError(f"Something else was put in {folder} meanwhile, and stays. The result is whole, in {kept}.")
    if folder.is_dir():
        _move_content(scratch, folder)
        scratch.rmdir()
        flush(folder)
    else:
        scratch.rename(folder)
        flush(folder.parent)
