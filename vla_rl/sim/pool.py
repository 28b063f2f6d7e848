"""Simulator worker processes. Each hosts several episodes, one to a slot; observations come through shared memory."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar, cast

from vla_rl.errors import WorkerError
from vla_rl.sim.protocol import Simulator, Suite, View
from vla_rl.sim.rendering import worker_environment
from vla_rl.sim.worker import Call, Command, Observations, Outcome, Setup

A = TypeVar("A")
R = TypeVar("R")

# Workers already fill the cores, so threads inside one only get in each other's way.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}
_EXIT_WAIT_S = 2


def _nameless_memory(size: int) -> int:
    """A descriptor of memory that has no name, so it cannot outlive the processes, however they end."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("vla-rl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def _stop(workers: dict[Connection, subprocess.Popen[bytes]]) -> None:
    for connection in workers:
        connection.close()
    for process in workers.values():
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_WAIT_S)
        process.kill()
        process.wait()


class WorkerPool:
    def __init__(self, suite: Suite, view: View, workers: int, episodes_per_worker: int = 1) -> None:
        view.check()
        self.suite, self.workers, self.slots = suite, workers, workers * episodes_per_worker
        self._workers: dict[Connection, subprocess.Popen[bytes]] = {}
        self._finalizer = weakref.finalize(self, _stop, self._workers)
        environment = os.environ | _ONE_THREAD | (worker_environment() if view.cameras else {})
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        setup = Setup(suite, view, self.slots)
        memory = _nameless_memory(Observations.size(setup))
        try:
            self.observations = Observations(memory, setup)
            for _ in range(workers):
                self._send(self._spawn(memory, environment), setup)
        finally:
            os.close(memory)

    def _spawn(self, memory: int, environment: dict[str, str]) -> Connection:
        # multiprocessing would fork torch's threads, or import the user's main module, and torch with it.
        ours, theirs = Pipe()
        start = "from vla_rl.sim.worker import main; main()"
        with theirs:
            self._workers[ours] = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), str(memory)],
                pass_fds=(theirs.fileno(), memory),
                env=environment,
                stdin=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C goes to the pool's process alone, which then closes the pool
            )
        return ours

    def worker_of(self, slot: int) -> int:
        return slot % self.workers

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        """Hand (slot, command) pairs to their workers, without waiting."""
        connections, messages = list(self._workers), defaultdict(list)
        for slot, command in commands:
            messages[connections[self.worker_of(slot)]].append((slot, command))
        for connection, message in messages.items():
            self._send(connection, message)

    def ready(self, block: bool = True) -> list[Outcome]:
        """The outcomes that have arrived. With `block`, at least one."""
        return [outcome for connection in self._answering(block) for outcome in self._receive(connection)]

    def map(self, function: Callable[[Simulator, A], R], arguments: Sequence[A]) -> Iterator[R]:
        """Run an importable `function(simulator, argument)` on an otherwise idle pool. Results come in order."""
        idle, sent = list(self._workers), 0
        busy: dict[Connection, int] = {}
        results: dict[int, R] = {}
        for index in range(len(arguments)):
            while index not in results:
                while idle and sent < len(arguments):
                    busy[idle[-1]] = sent
                    self._send(idle.pop(), Call(function, arguments[sent]))
                    sent += 1
                for connection in self._answering(block=True):
                    result = self._receive(connection)
                    results[busy.pop(connection)] = result
                    idle.append(connection)
            yield results.pop(index)

    def _answering(self, block: bool) -> list[Connection]:
        return cast(list[Connection], wait(list(self._workers), None if block else 0))

    def _send(self, connection: Connection, message: object) -> None:
        with suppress(ConnectionError):  # the next receive reports why the worker is gone
            connection.send(message)

    def _receive(self, connection: Connection) -> Any:
        try:
            reply = connection.recv()
        except (EOFError, ConnectionError):
            status = self._workers[connection].wait()
            hint = " It may have run out of memory: lower env.workers." if status == -9 else ""
            raise WorkerError(f"A simulator worker died with status {status}.{hint}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
