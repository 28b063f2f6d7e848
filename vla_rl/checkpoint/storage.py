"""Files in any storage that fsspec reaches, with one kind of error and a timeout."""

import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from vla_rl.errors import UserError
from vla_rl.files import partial_path

T = TypeVar("T")
_MISTYPED_URL = re.compile(r"(?!file:|local:)\w+(:/(?!/)|:\\)")


class Storage:
    """The folder at `run.remote`. Names are relative to it. Use the other methods only through `call`."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self._timeout_s = timeout_s
        self.call(self._connect)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function in a thread, and turn a failure or a timeout into an `OSError`.

        fsspec's backends have no common timeout, nor common exceptions. The thread is a daemon, so that a call that
        hangs cannot keep the process from exiting.
        """
        future: Future[T] = Future()

        def call() -> None:
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        try:
            return future.result(self._timeout_s)
        except UserError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}" if future.done() else f"not done in {self._timeout_s:g} s"
            raise OSError(f"Cannot use run.remote, {self.url}: {cause}") from None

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
        scratch = self._path(partial_path(Path(name), attempt))
        self._filesystem.makedirs(self._root, exist_ok=True)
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

    def _connect(self) -> None:
        # A backend passes the options that it does not know to its client, so none is given but fsspec's own.
        try:
            self._filesystem, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise UserError(f"run.remote is {self.url}, which cannot be opened: {error}") from None
        if isinstance(self._filesystem, LocalFileSystem) and _MISTYPED_URL.match(self.url):
            raise UserError(f"run.remote is {self.url}, which would be a local folder. A URL starts as in s3://.")
        self._root: str = root.rstrip("/")

    def _path(self, name: str | PurePosixPath | Path) -> str:
        return f"{self._root}/{name}"
