"""Files in any storage that fsspec reaches, with one kind of error and a timeout."""

import math
import re
import secrets
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from vla_rl.errors import UserError
from vla_rl.files import partial_path

T = TypeVar("T")
_MISTYPED_URL = re.compile(r"(?!file:|local:)\w+(:/(?!/)|:\\)")
_MAX_STUCK_CALLS = 2  # of one function. One that hangs for ever does not prevent a retry, and threads cannot pile up.


class StorageError(OSError):
    """The remote storage failed, or did not answer in time."""


class _Call(threading.Thread):
    """A function that uses the storage. It is a daemon, so that one that hangs cannot keep the process from exiting."""

    def __init__(self, storage: "Storage", function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__(name=f"{function.__name__} {storage.url}", daemon=True)
        self.storage = storage
        self.abandoned = False
        self.finished = threading.Event()  # or abandoned
        self.outcome: Future[Any] = Future()
        self._function = partial(function, *args)

    def run(self) -> None:
        try:
            self.outcome.set_result(self._function())
        except Exception as error:
            self.outcome.set_exception(error)
        self.finished.set()

    def abandon(self) -> None:
        """A thread cannot be killed. This one fails as soon as it next turns to the storage."""
        self.abandoned = True
        self.finished.set()


def _running_calls() -> list[_Call]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _Call) and not thread.outcome.done()]


class Storage:
    """The folder at `run.remote`. Names are relative to it. Use the other methods only through `call`."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self._timeout_s = timeout_s
        self.call(self._connect)

    def call(self, function: Callable[..., T], *args: Any, within_s: float = math.inf) -> T:
        """Call a function in a thread, and turn a failure or a timeout into a `StorageError`.

        fsspec's backends have no common timeout, nor common exceptions. `within_s` shortens the timeout.
        """
        call = _Call(self, function, args)
        stuck = [other for other in _running_calls() if other.abandoned and other.name == call.name]
        if len(stuck) >= _MAX_STUCK_CALLS:
            raise self._failure(f"{len(stuck)} earlier attempts still hang")

        timeout_s = min(self._timeout_s, within_s)
        try:
            call.start()
            call.finished.wait(timeout_s)
        finally:
            call.abandon()  # also after Ctrl-C
        if not call.outcome.done():
            raise self._failure(f"not done in {timeout_s:g} s")
        try:
            result: T = call.outcome.result()
        except UserError:
            raise
        except Exception as error:
            raise self._failure(f"{type(error).__name__}: {error}") from None
        return result

    def abandon_calls(self) -> None:
        """Make the calls that other threads are waiting for fail now."""
        for call in _running_calls():
            if call.storage is self:
                call.abandon()

    def is_folder(self, folder: Path) -> bool:
        """Return whether this storage is that very folder on the local disk."""
        return isinstance(self._filesystem, LocalFileSystem) and Path(self._root).resolve() == folder.resolve()

    def names(self) -> list[str]:
        """Return the names of the files and folders at the top."""
        self._filesystem.invalidate_cache()
        try:
            paths = self._filesystem.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        if self._filesystem.isfile(self._root) and self._filesystem.size(self._root):
            raise UserError(f"run.remote, {self.url}, is a file. Name a new folder.")
        # An object store may list the empty marker of the folder itself.
        return [PurePosixPath(path).name for path in paths if path.strip("/") != self._root.strip("/")]

    def files(self, folder: str) -> set[str]:
        """Return the names of all the files below a folder, relative to it."""
        self._filesystem.invalidate_cache()
        paths = self._filesystem.find(self._path(folder))
        return {path.partition(f"{self._path(folder).lstrip('/')}/")[2] for path in paths}

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        self._filesystem.invalidate_cache()
        try:
            return bytes(self._filesystem.cat_file(self._path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes, attempt: str | None = None) -> None:
        """Write under a scratch name and then rename, as `atomic_write` does on a local disk."""
        attempt = attempt or secrets.token_hex(4)  # an abandoned call may still be writing its own
        scratch = self._path(partial_path(Path(name), attempt))
        self._filesystem.makedirs(scratch.rpartition("/")[0], exist_ok=True)
        self._filesystem.pipe_file(scratch, content)
        self._filesystem.mv(scratch, self._path(name))

    def put(self, source: Path, name: str) -> None:
        self._filesystem.makedirs(self._path(PurePosixPath(name).parent), exist_ok=True)
        self._filesystem.put_file(str(source), self._path(name))

    def get(self, name: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._filesystem.get_file(self._path(name), str(destination))

    def remove(self, names: Iterable[str]) -> None:
        """Delete these files, and the folders that this empties."""
        parents: set[PurePosixPath] = set()
        for name in names:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._path(name))
            parents.update(PurePosixPath(name).parents[:-1])
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # it is not empty, or the storage has no folders
                self._filesystem.rmdir(self._path(parent))

    @property
    def _filesystem(self) -> fsspec.AbstractFileSystem:
        """Every operation passes here, so this is where an abandoned call stops."""
        thread = threading.current_thread()
        if isinstance(thread, _Call) and thread.abandoned:
            raise CancelledError
        return self._backend

    def _failure(self, cause: str) -> StorageError:
        return StorageError(f"Cannot use run.remote, {self.url}: {cause}")

    def _connect(self) -> None:
        # A backend passes the options that it does not know to its client, so none is given but fsspec's own.
        try:
            self._backend, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise UserError(f"run.remote is {self.url}, which cannot be opened: {error}") from None
        if isinstance(self._backend, LocalFileSystem) and _MISTYPED_URL.match(self.url):
            raise UserError(f"run.remote is {self.url}, which would be a local folder. A URL starts as in s3://.")
        self._root: str = root.rstrip("/")

    def _path(self, name: str | PurePosixPath | Path) -> str:
        return f"{self._root}/{name}"
