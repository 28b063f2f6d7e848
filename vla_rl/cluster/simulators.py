"""Simulator workers as Ray actors, for other nodes than their pool's. They import this module, and never torch."""

import os
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import ray

from vla_rl.sim.pool.links import ONE_THREAD
from vla_rl.sim.pool.worker import Message, SharedObservations, SimulatorHost, WorkerSetup, report


class _Simulator:
    def __init__(self, setup: WorkerSetup) -> None:
        os.environ.update(ONE_THREAD)
        self._setup = setup
        self._host: SimulatorHost | None = None

    def answer(self, message: Message) -> tuple[Any, Any]:
        """The answer, and the observations that go with it."""
        try:
            host = self._host = self._host or SimulatorHost(self._setup, -1)
            answer = host.answer(message)
        except Exception as error:
            return report(error), None
        slots = [slot for slot, _ in message] if isinstance(message, list) else []
        return answer, (slots, [array[slots] for array in host.observations.arrays])


class RemoteWorker:
    """A `sim.links.Link`. A thread plays the child process: it relays messages, and writes the observations."""

    def __init__(self, places: list[dict[str, Any]], number: int, setup: WorkerSetup, memory: int) -> None:
        self._actor: Any = ray.remote(_Simulator).options(**places[number]).remote(setup)
        self._cause = ""
        self.connection, theirs = Pipe()
        self._relay = threading.Thread(
            target=self._serve, args=(theirs, SharedObservations(memory, setup)), daemon=True
        )
        self._relay.start()

    def _serve(self, connection: Connection, observations: SharedObservations) -> None:
        with connection, suppress(EOFError, OSError):
            connection.recv()  # the setup, which the actor already has
            try:
                while True:
                    answer, seen = ray.get(self._actor.answer.remote(connection.recv()))  # the pool keeps the deadline
                    if seen:
                        slots, rows = seen
                        for array, values in zip(observations.arrays, rows, strict=True):
                            array[slots] = values
                    connection.send(answer)
            except ray.exceptions.RayError as error:
                self._cause = str(error)

    def memory_bytes(self) -> int:
        return 0  # none of this machine's

    def stop(self) -> None:
        ray.kill(self._actor)

    def failure_report(self) -> str:
        cause = self._cause
        self.stop()
        self._relay.join(5)
        return cause
