"""Watching over one simulator worker, and replacing it when it dies or freezes."""

import os
import socket
import struct
import time
import warnings
from collections import deque
from typing import Any

from vla_rl.config.schema import Faults
from vla_rl.errors import WorkerError
from vla_rl.sim.pool.base import Command
from vla_rl.sim.pool.links import StartWorker
from vla_rl.sim.pool.worker import Call, Message, Replay, WorkerSetup
from vla_rl.sim.protocol import Episode


class SupervisedWorker:
    """Remembers enough to rebuild the worker: an episode follows from its commands, so replaying them restores it."""

    def __init__(self, number: int, setup: WorkerSetup, memory: int, start: StartWorker, faults: Faults) -> None:
        self._number, self._setup, self._memory, self._start, self._faults = number, setup, memory, start, faults
        self.unanswered: deque[Message] = deque()
        self._history: dict[int, list[Command]] = {}  # what each running episode has done
        self._failures = 0  # in a row
        self._connect()

    def _connect(self) -> None:
        self.link = self._start(self._number, self._setup, self._memory)
        self._broken = False
        # A worker can also freeze half way through a message, in either direction.
        seconds, fraction = divmod(self._faults.simulator_timeout_s, 1)
        with socket.socket(fileno=os.dup(self.fileno())) as end:
            end.setblocking(True)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        self._write(self._setup)
        self._wind_clock()

    def fileno(self) -> int:
        return self.link.connection.fileno()

    def _wind_clock(self) -> None:
        self.deadline = time.monotonic() + self._faults.simulator_timeout_s

    def _write(self, message: WorkerSetup | Message) -> None:
        if not self._broken:
            try:
                self.link.connection.send(message)
            except OSError:  # waiting for the answer finds out why
                self._broken = True

    def send(self, message: Message) -> None:
        if not self.unanswered:
            self._wind_clock()
        self.unanswered.append(message)
        self._write(message)

    def receive(self) -> list[Any]:
        """The next answer, or nothing if the worker has had to be replaced."""
        try:
            answer = self.link.connection.recv()
        except (EOFError, OSError):
            self.replace("A simulator worker was lost.")
            return []
        if isinstance(answer, Exception):
            raise answer
        self._wind_clock()
        message = self.unanswered.popleft()
        if isinstance(message, Replay):
            return []
        self._failures = 0
        if not isinstance(message, Call):
            for (slot, command), outcome in zip(message, answer, strict=True):
                if isinstance(command, Episode):
                    self._history[slot] = []
                self._history[slot].append(command)
                if outcome.ending:
                    del self._history[slot]
        return [answer]

    def replace(self, what: str) -> None:
        what = f"{what} {self.link.failure_report()}".replace(" \n", "\n").strip()
        self.link.connection.close()
        if not self._setup.suite.capabilities.replay:
            raise WorkerError(f"{what}\nIts episodes cannot be replayed, so it is not restarted.")
        if self._failures == self._faults.simulator_restarts:
            raise WorkerError(f"{what}\nRestarting it {self._failures} times did not help.")
        warnings.warn(f"{what}\nRestarting it, and replaying {len(self._history)} episodes.", stacklevel=1)
        self._failures += 1
        again = [message for message in self.unanswered if not isinstance(message, Replay)]
        self.unanswered.clear()
        self._connect()
        for message in [*(Replay(slot, commands) for slot, commands in self._history.items()), *again]:
            self.send(message)
