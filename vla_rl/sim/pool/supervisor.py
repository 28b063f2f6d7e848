"""Watching over one simulator worker, and replacing it when it dies or freezes."""

import os
import socket
import struct
import time
import warnings
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

from vla_rl.config.schema import Faults
from vla_rl.errors import WorkerError
from vla_rl.sim.checks import EnvWarning
from vla_rl.sim.pool.base import Command
from vla_rl.sim.pool.links import StartWorker
from vla_rl.sim.pool.worker import Call, Message, Replay, SlotStatus, WorkerSetup
from vla_rl.sim.protocol import Episode


class SupervisedWorker:
    """Remembers enough to rebuild the worker: an episode follows from its commands, so replaying them restores it."""

    def __init__(
        self, number: int, setup: WorkerSetup, memory_fd: int, start_worker: StartWorker, faults: Faults
    ) -> None:
        self._number = number
        self._setup = setup
        self._memory_fd = memory_fd
        self._start_worker = start_worker
        self._faults = faults
        self.pending: deque[Message] = deque()  # sent, and not yet answered
        self._history: dict[int, list[Command]] = {}  # by slot: the commands that its running episode has done
        self._checksums: dict[int, int] = {}  # by slot: of the latest answer
        self._consecutive_failures = 0
        self._start()

    def send(self, message: Message) -> None:
        if not self.pending:
            self._reset_deadline()
        self.pending.append(message)
        self._write(message)

    def receive(self) -> list[Any]:
        """Return the next answer in a list. It is empty if the worker was restarted, warned or finished a replay."""
        try:
            answer = self.link.connection.recv()
        except (EOFError, OSError):
            self.restart("A simulator worker was lost.")
            return []
        if isinstance(answer, EnvWarning):
            warnings.warn(answer, stacklevel=1)
            return []
        if isinstance(answer, Exception):
            raise answer

        self._reset_deadline()
        message = self.pending.popleft()
        if isinstance(message, Replay):
            return []
        self._consecutive_failures = 0
        if not isinstance(message, Call):
            self._record_history(message, answer)
        return [answer]

    def restart(self, reason: str) -> None:
        """Replace the worker, replay its episodes, and send again what it had not answered."""
        failure = f"{reason} {self.link.failure_report()}".replace(" \n", "\n").strip()
        self.link.connection.close()
        if not self._setup.suite.capabilities.replay:
            raise WorkerError(f"{failure}\nIts episodes cannot be replayed, so it is not restarted.")
        if self._consecutive_failures == self._faults.simulator_restarts:
            raise WorkerError(f"{failure}\nRestarting it {self._consecutive_failures} times did not help.")
        warnings.warn(f"{failure}\nRestarting it, and replaying {len(self._history)} episodes.", stacklevel=1)
        self._consecutive_failures += 1

        unanswered = [message for message in self.pending if not isinstance(message, Replay)]
        self.pending.clear()
        self._start()
        for slot, commands in self._history.items():
            self.send(Replay(slot, commands, self._checksums[slot]))
        for message in unanswered:
            self.send(message)

    def _start(self) -> None:
        self.link = self._start_worker(self._number, self._setup, self._memory_fd)
        self._connection_broken = False
        _set_socket_timeout(self.link.connection, self._faults.simulator_timeout_s)
        self._write(self._setup)
        self._reset_deadline()

    def _reset_deadline(self) -> None:
        self.deadline = time.monotonic() + self._faults.simulator_timeout_s

    def _write(self, message: WorkerSetup | Message) -> None:
        if self._connection_broken:
            return
        try:
            self.link.connection.send(message)
        except OSError:  # waiting for the answer finds out why
            self._connection_broken = True

    def _record_history(self, commands: list[tuple[int, Command]], statuses: list[SlotStatus]) -> None:
        for (slot, command), status in zip(commands, statuses, strict=True):
            if isinstance(command, Episode):
                self._history[slot] = []
            self._history[slot].append(command)
            self._checksums[slot] = status.checksum
            if status.ending:
                del self._history[slot]


def _set_socket_timeout(connection: Connection, timeout_s: float) -> None:
    """Make sending and receiving time out, because a worker can also freeze half way through a message."""
    seconds, fraction = divmod(timeout_s, 1)
    timeval = struct.pack("ll", int(seconds), int(fraction * 1e6))  # C's struct of seconds and microseconds
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.setblocking(True)
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
