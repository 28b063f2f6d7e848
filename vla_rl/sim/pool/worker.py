"""A simulator worker, and the messages and memory that it shares with its pool."""

import faulthandler
import math
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from vla_rl.errors import UserError, WorkerError
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import Command
from vla_rl.sim.protocol import Ending, Episode, Simulator, Suite, View


class SlotStatus(NamedTuple):
    """A slot has done its command, and its observation is in shared memory."""

    slot: int
    steps: int  # since the episode began
    ending: Ending | None


class WorkerSetup(NamedTuple):
    suite: Suite
    view: View
    slots: int  # of the whole pool


class Call(NamedTuple):
    function: Callable[[Simulator, Any], Any]
    argument: Any


class Replay(NamedTuple):
    """Bring a slot to where a lost worker had it. Nothing is rendered, and the answer is no outcome."""

    slot: int
    commands: list[Command]


Message = list[tuple[int, Command]] | Call | Replay


class SharedObservations:
    """Each slot's latest observation, in memory that the pool and its workers all map. -1 is private memory."""

    def __init__(self, descriptor: int, setup: WorkerSetup) -> None:
        memory = mmap.mmap(descriptor, self.size(setup))
        self.states = np.ndarray((setup.slots, setup.suite.robot.state_size), np.float64, memory)
        # What it cost: the seconds of simulating and of rendering.
        self.seconds = np.ndarray((setup.slots, 2), np.float64, memory, self.states.nbytes)
        self.images = np.ndarray(
            (setup.slots, *setup.view.shape()), np.uint8, memory, self.states.nbytes + self.seconds.nbytes
        )
        self.arrays = self.states, self.seconds, self.images

    @staticmethod
    def size(setup: WorkerSetup) -> int:
        return setup.slots * ((setup.suite.robot.state_size + 2) * 8 + math.prod(setup.view.shape()))


class SimulatorHost:
    """One simulator and the episodes in it."""

    def __init__(self, setup: WorkerSetup, memory: int) -> None:
        self.observations, self._view = SharedObservations(memory, setup), setup.view
        self._robot = setup.suite.robot
        self._simulator = setup.suite.open(setup.view.cameras, setup.view.size)
        self._running: dict[int, EpisodeRunner] = {}

    def answer(self, message: Message) -> Any:
        if isinstance(message, Call):
            return message.function(self._simulator, message.argument)
        if isinstance(message, Replay):
            for command in message.commands:
                self._advance(message.slot, command)
            return []
        return [self._carry_out(slot, command) for slot, command in message]

    def _advance(self, slot: int, command: Command) -> EpisodeRunner:
        if isinstance(command, Episode):
            self._running[slot] = EpisodeRunner(self._simulator, command, self._robot)
            return self._running[slot]
        play = self._running[slot]
        for action in command:
            play.step(action)
            if play.ending:
                return self._running.pop(slot)
        return play

    def _carry_out(self, slot: int, command: Command) -> SlotStatus:
        started = time.perf_counter()
        play = self._advance(slot, command)
        self.observations.states[slot], simulated = play.world.state(), time.perf_counter()
        for index, camera in enumerate(self._view.cameras):
            self.observations.images[slot, index] = self._view.apply(play.world.image(camera))
        self.observations.seconds[slot] = simulated - started, time.perf_counter() - simulated
        return SlotStatus(slot, play.steps, play.ending)

    def close(self) -> None:
        self._simulator.close()


def report(error: Exception) -> Exception:
    """What the pool should raise for the exception that is being handled."""
    return (
        error if isinstance(error, UserError) else WorkerError(f"A simulator worker failed.\n{traceback.format_exc()}")
    )


def _follow_parent() -> None:
    """A worker that is stuck in a step would never notice that its connection has closed."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    socket, memory, trace = map(int, sys.argv[1:])
    faulthandler.enable(trace, all_threads=False)
    faulthandler.register(signal.SIGUSR1, trace, all_threads=False)
    threading.Thread(target=_follow_parent, daemon=True).start()
    connection = Connection(socket)
    # The pool's end of the connection closes when the pool does, or when its process dies. Either ends this one.
    with suppress(EOFError, ConnectionError), ExitStack() as stack:
        setup, host = connection.recv(), None
        while True:
            message = connection.recv()
            try:
                host = host or stack.enter_context(closing(SimulatorHost(setup, memory)))
                answer = host.answer(message)
            except Exception as error:
                answer = report(error)
            connection.send(answer)
