"""The lock on a remote copy. Object stores have no locks, so its holder keeps rewriting a file.

A lease whose file stands still has lost its holder, and is taken over. No two machines' clocks are compared.
"""

import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from vla_rl.checkpoint.storage import Storage
from vla_rl.errors import UserError
from vla_rl.files import write_text

LEASE_FILE = ".lease"  # in the storage. The file of that name in the run's folder tells its ranks the token.
HEARTBEAT_S = 10.0
_MISSED_HEARTBEATS = 3
_POLLS_PER_HEARTBEAT = 5
_RELEASE_S = 5.0  # storage that hangs must not keep a command from stopping


class _Holder(BaseModel):
    token: str
    host: str
    pid: int
    started: float  # tells the process from a later one with its number
    heartbeats: int = 0

    @classmethod
    def this_process(cls) -> Self:
        process = psutil.Process()
        return cls(
            token=secrets.token_hex(8), host=socket.gethostname(), pid=process.pid, started=process.create_time()
        )

    def is_running_here(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            return process.create_time() == self.started and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


@contextmanager
def hold_lease(storage: Storage, run: Path) -> Iterator[None]:
    """Keep other processes from writing to the storage."""
    holder = _Holder.this_process()
    try:
        require_free(storage)
        storage.call(_write_holder, storage, holder)
        write_text(run / LEASE_FILE, holder.token)
        storage.call(require_held, storage, run)  # of two that start at once, the later writer goes on
    except OSError as error:
        raise UserError(str(error)) from None

    stopped = threading.Event()
    heartbeat = threading.Thread(target=_keep_alive, args=(storage, holder, stopped), daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        stopped.set()
        heartbeat.join(_RELEASE_S)
        storage.abandon_calls()
        (run / LEASE_FILE).unlink(missing_ok=True)
        with suppress(OSError):  # a lease that is left behind runs out
            storage.call(_release, storage, holder, within_s=_RELEASE_S)


def require_free(storage: Storage) -> None:
    """Refuse storage that another process holds. If that is on another machine, this waits for its next heartbeat."""
    holder = storage.call(_read_holder, storage)
    if holder is None:
        return
    if holder.host == socket.gethostname():
        if holder.is_running_here():
            raise _taken(storage, holder)
        return
    for _ in range(_MISSED_HEARTBEATS * _POLLS_PER_HEARTBEAT):
        time.sleep(HEARTBEAT_S / _POLLS_PER_HEARTBEAT)
        current = storage.call(_read_holder, storage)
        if current is None:
            return
        if current != holder:
            raise _taken(storage, current)


def require_held(storage: Storage, run: Path) -> None:
    """Refuse to write for a run whose lease another process has taken over."""
    holder = _read_holder(storage)
    token_file = run / LEASE_FILE
    own_token = token_file.read_text() if token_file.exists() else None
    if holder is not None and holder.token != own_token:
        raise _taken(storage, holder)


def _keep_alive(storage: Storage, holder: _Holder, stopped: threading.Event) -> None:
    while not stopped.wait(HEARTBEAT_S):
        holder.heartbeats += 1
        with suppress(OSError):  # the next upload reports storage that cannot be reached
            storage.call(_renew, storage, holder)


def _renew(storage: Storage, holder: _Holder) -> None:
    current = _read_holder(storage)
    if current is None or current.token == holder.token:
        _write_holder(storage, holder)


def _release(storage: Storage, holder: _Holder) -> None:
    current = _read_holder(storage)
    if current is not None and current.token == holder.token:
        storage.remove([LEASE_FILE])


def _read_holder(storage: Storage) -> _Holder | None:
    try:
        return _Holder.model_validate_json(storage.read(LEASE_FILE) or "")
    except ValidationError:
        return None


def _write_holder(storage: Storage, holder: _Holder) -> None:
    storage.write(LEASE_FILE, holder.model_dump_json().encode(), attempt=holder.token)


def _taken(storage: Storage, holder: _Holder) -> UserError:
    return UserError(
        f"Another process, {holder.pid} on {holder.host}, is copying its saves to {storage.url}. "
        "Stop it, or set another run.remote."
    )
