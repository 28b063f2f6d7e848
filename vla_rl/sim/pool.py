"""Simulator workers. Each hosts several episodes, one to a slot. One that dies or freezes is replaced unnoticed."""

import os
import socket
import struct
import tempfile
import time
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Self, TypeVar

from vla_rl.config.schema import Faults
from vla_rl.errors import WorkerError
from vla_rl.sim.links import ChildProcess, StartWorker
from vla_rl.sim.protocol import Episode, Simulator, Suite, View
from vla_rl.sim.worker import Call, Command, Message, Observations, Outcome, Replay, Setup

A = TypeVar("A")
R = TypeVar("R")


def _nameless_memory(size: int) -> int:
    """A descriptor of memory that has no name, so it cannot outlive the processes, however they end."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("vla-rl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class _Worker:
    """Remembers enough to rebuild the worker: an episode follows from its commands, so replaying them restores it."""

    def __init__(self, number: int, setup: Setup, memory: int, start: StartWorker, faults: Faults) -> None:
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

    def _write(self, message: Setup | Message) -> None:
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
        what = f"{what} {self.link.autopsy()}".replace(" \n", "\n").strip()
        self.link.connection.close()
        if self._failures == self._faults.simulator_restarts:
            raise WorkerError(f"{what}\nRestarting it {self._failures} times did not help.")
        warnings.warn(f"{what}\nRestarting it, and replaying {len(self._history)} episodes.", stacklevel=1)
        self._failures += 1
        again = [message for message in self.unanswered if not isinstance(message, Replay)]
        self.unanswered.clear()
        self._connect()
        for message in [*(Replay(slot, commands) for slot, commands in self._history.items()), *again]:
            self.send(message)


def _stop(workers: list[_Worker], memory: int) -> None:
    for worker in workers:
        worker.link.connection.close()
    for worker in workers:
        worker.link.stop()
    with suppress(OSError):
        os.close(memory)


class WorkerPool:
    def __init__(
        self,
        suite: Suite,
        view: View,
        workers: int,
        episodes_per_worker: int = 1,
        faults: Faults | None = None,
        start: StartWorker | None = None,
    ) -> None:
        view.check()
        self.suite, self.workers, self.slots = suite, workers, workers * episodes_per_worker
        self._faults, setup = faults or Faults(), Setup(suite, view, self.slots)
        memory = _nameless_memory(Observations.size(setup))
        self._workers: list[_Worker] = []
        self._finalizer = weakref.finalize(self, _stop, self._workers, memory)
        self.observations = Observations(memory, setup)
        for number in range(workers):
            self._workers.append(_Worker(number, setup, memory, start or ChildProcess, self._faults))

    def memory_bytes(self) -> int:
        return sum(worker.link.memory_bytes() for worker in self._workers)

    def worker_of(self, slot: int) -> int:
        return slot % self.workers

    def is_idle(self, worker: int) -> bool:
        return not self._workers[worker].unanswered

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        """Hand (slot, command) pairs to their workers, without waiting."""
        messages = defaultdict(list)
        for slot, command in commands:
            messages[self.worker_of(slot)].append((slot, command))
        for number, message in messages.items():
            self._workers[number].send(message)

    def ready(self, block: bool = True) -> list[Outcome]:
        """The outcomes that have arrived. With `block`, at least one."""
        return [outcome for _, answer in self._answers(block) for outcome in answer]

    def map(self, function: Callable[[Simulator, A], R], arguments: Sequence[A]) -> Iterator[R]:
        """Run an importable `function(simulator, argument)` on an otherwise idle pool. Results come in order."""
        idle, sent = list(self._workers), 0
        busy: dict[_Worker, int] = {}
        results: dict[int, R] = {}
        for index in range(len(arguments)):
            while index not in results:
                while idle and sent < len(arguments):
                    busy[idle[-1]] = sent
                    idle.pop().send(Call(function, arguments[sent]))
                    sent += 1
                for worker, result in self._answers(block=True):
                    results[busy.pop(worker)] = result
                    idle.append(worker)
            yield results.pop(index)

    def _answers(self, block: bool) -> list[tuple[_Worker, Any]]:
        answers: list[tuple[_Worker, Any]] = []
        while busy := [worker for worker in self._workers if worker.unanswered]:
            patience = max(0, min(worker.deadline for worker in busy) - time.monotonic()) if block else 0
            readable = wait([worker.link.connection for worker in busy], patience)
            now = time.monotonic()
            for worker in busy:
                if worker.link.connection in readable:
                    answers += [(worker, answer) for answer in worker.receive()]
                elif now >= worker.deadline:
                    limit = f"{self._faults.simulator_timeout_s:g} s (faults.simulator_timeout_s)"
                    worker.replace(f"A simulator worker gave no answer for {limit}.")
            if answers or not block:
                return answers
        if block:
            raise RuntimeError("Nothing was submitted, so nothing will be ready.")
        return answers

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
