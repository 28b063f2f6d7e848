"""Simulator workers as Ray actors, on other nodes than their pool. They import this module, so it imports no torch."""

import os
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import ray

from vla_rl.sim.mujoco_suite import without_opengl_environment
from vla_rl.sim.pool.links import ONE_THREAD
from vla_rl.sim.pool.worker import Message, SharedObservations, SimulatorHost, WorkerSetup, report

_PRIVATE_MEMORY = -1  # in place of a descriptor: an actor cannot map the pool's observations
_RELAY_EXIT_WAIT_S = 5


class _Reply(NamedTuple):
    """A worker's answer, with the observations that a local worker would have left in shared memory."""

    answer: Any
    slots: list[int]
    observations: list[np.ndarray]  # those slots' rows of each of `SharedObservations.arrays`


class _Simulator:
    """The Ray actor. It opens its simulator on the first message, so that a failure reaches the pool as an answer."""

    def __init__(self, setup: WorkerSetup) -> None:
        os.environ.update(ONE_THREAD | without_opengl_environment(setup.suite))
        self._setup = setup
        self._host: SimulatorHost | None = None

    def answer(self, message: Message) -> _Reply:
        try:
            if self._host is None:
                self._host = SimulatorHost(self._setup, _PRIVATE_MEMORY)
            answer = self._host.answer(message)
        except Exception as error:
            return _Reply(report(error), slots=[], observations=[])
        slots = [slot for slot, _ in message] if isinstance(message, list) else []
        observations = [array[slots] for array in self._host.observations.arrays]
        return _Reply(answer, slots, observations)


class RemoteWorker:
    """A pool's `Link` to a simulator actor.

    A thread stands in for the child process that the pool expects: it relays messages, and writes the observations.
    """

    def __init__(self, options: list[dict[str, Any]], index: int, setup: WorkerSetup, memory: int) -> None:
        """`options` has Ray's options for each of the pool's workers. The other arguments are `StartWorker`'s."""
        self._actor: Any = ray.remote(_Simulator).options(**options[index]).remote(setup)
        self._failure = ""
        self.connection, worker_end = Pipe()
        observations = SharedObservations(memory, setup)
        self._relay_thread = threading.Thread(target=self._relay, args=(worker_end, observations), daemon=True)
        self._relay_thread.start()

    def _relay(self, connection: Connection, observations: SharedObservations) -> None:
        with connection, suppress(EOFError, OSError):
            connection.recv()  # the setup, which the actor already has
            try:
                while True:
                    message = connection.recv()
                    connection.send(self._forward(message, observations))
            except ray.exceptions.RayError as error:
                self._failure = str(error)

    def _forward(self, message: Message, observations: SharedObservations) -> Any:
        """Return the actor's answer to a message, after copying its observations into the pool's memory."""
        reply: _Reply = ray.get(self._actor.answer.remote(message))  # no timeout: the pool keeps the deadline
        if reply.slots:
            for array, rows in zip(observations.arrays, reply.observations, strict=True):
                array[reply.slots] = rows
        return reply.answer

    def memory_bytes(self) -> int:
        return 0  # it uses none of this machine's

    def stop(self) -> None:
        ray.kill(self._actor)

    def failure_report(self) -> str:
        failure = self._failure  # read first, since killing a frozen actor makes the relay record that instead
        self.stop()
        self._relay_thread.join(_RELAY_EXIT_WAIT_S)
        return failure
