"""Copying a run to `run.remote` beside training.

One upload runs at a time and one waits. A newer save takes the place of the one that waits, so slow storage skips
saves, and holds back neither the ranks nor the pruning of more than one save.
"""

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.snapshot import RunSnapshot


class Uploader:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._remote: Remote | None = None

        self._lock = threading.RLock()  # of all below. It is never held while the storage is used.
        self._thread: threading.Thread | None = None
        self._waiting: RunSnapshot | None = None
        self._running: RunSnapshot | None = None
        self._in_use: Path | None = None
        self._error: Exception | None = None  # one that trying again cannot mend, such as a lost lease

    @contextmanager
    def paused(self) -> Iterator[Path | None]:
        """Yield the folder that is being read, if any. No other is begun during the block, which can prune them."""
        with self._lock:
            yield self._in_use

    def submit(self, snapshot: RunSnapshot) -> None:
        """Have the run copied, and return at once."""
        with self._lock:
            self._raise_error()
            self._waiting = snapshot
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="uploader", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Return when all that was submitted has been copied, or has failed with a warning."""
        thread = self._thread
        if thread:
            thread.join()
        self._raise_error()

    def cancel(self) -> None:
        """Stop without waiting. The remote copy stays as the last finished upload left it."""
        with self._lock:
            self._waiting = None
            self._running = None
            remote = self._remote
        if remote:
            remote.storage.abandon_calls()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _work(self) -> None:
        while snapshot := self._take_next():
            try:
                self._upload(snapshot)
            except Exception as error:
                self._error = error

    def _take_next(self) -> RunSnapshot | None:
        with self._lock:
            snapshot = self._waiting
            self._waiting = None
            self._running = snapshot
            self._in_use = snapshot.newest_save if snapshot else None
            if snapshot is None:
                self._thread = None
            return snapshot

    def _upload(self, snapshot: RunSnapshot) -> None:
        try:
            self._remote = self._remote or Remote(self._url, self._timeout_s)
            self._require_running(snapshot)
            self._remote.upload(snapshot, partial(self._claim, snapshot))
        except CancelledError:
            return
        except OSError as error:
            self._remote = None  # its connection may be broken
            if self._running is snapshot:
                warnings.warn(f"{error}\nThe save is on the local disk. Trying again at the next.", stacklevel=1)

    def _claim(self, snapshot: RunSnapshot, folder: Path) -> bool:
        """Keep a folder from being pruned, in place of the one before it. Return False if it is too late for that."""
        with self._lock:
            self._require_running(snapshot)
            self._in_use = folder
            newest = self._waiting or snapshot
            is_kept = str(folder.relative_to(snapshot.run)) in newest.folders
            return is_kept or folder == snapshot.newest_save

    def _require_running(self, snapshot: RunSnapshot) -> None:
        if self._running is not snapshot:
            raise CancelledError
