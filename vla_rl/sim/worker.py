"""A simulator worker process, and the messages and memory that it shares with its pool."""

import math
import mmap
import sys
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from vla_rl.errors import UserError, WorkerError
from vla_rl.sim.protocol import Ending, Episode, Playthrough, Simulator, Suite, View

Command = Episode | np.ndarray  # start an episode in a slot, or run a chunk of actions [n, 7] in it


class Outcome(NamedTuple):
    """A slot has done its command, and its observation is in shared memory."""

    slot: int
    steps: int  # since the episode began
    ending: Ending | None


class Setup(NamedTuple):
    suite: Suite
    view: View
    slots: int  # of the whole pool


class Call(NamedTuple):
    function: Callable[[Simulator, Any], Any]
    argument: Any


class Observations:
    """Each slot's latest observation, in memory that the pool and its workers all map."""

    def __init__(self, descriptor: int, setup: Setup) -> None:
        memory = mmap.mmap(descriptor, self.size(setup))
        self.states = np.ndarray((setup.slots, setup.suite.state_size), np.float64, memory)
        self.images = np.ndarray((setup.slots, *setup.view.shape()), np.uint8, memory, offset=self.states.nbytes)

    @staticmethod
    def size(setup: Setup) -> int:
        return max(1, setup.slots * (setup.suite.state_size * 8 + math.prod(setup.view.shape())))


class _Host:
    def __init__(self, simulator: Simulator, view: View, observations: Observations) -> None:
        self._simulator, self._view, self._observations = simulator, view, observations
        self._running: dict[int, Playthrough] = {}

    def run(self, slot: int, command: Command) -> Outcome:
        if isinstance(command, Episode):
            play = self._running[slot] = Playthrough(self._simulator, command)
        else:
            play = self._running[slot]
            for action in command:
                play.step(action)
                if play.ending:
                    del self._running[slot]
                    break
        self._observations.states[slot] = play.world.state()
        for index, camera in enumerate(self._view.cameras):
            self._observations.images[slot, index] = self._view.apply(play.world.image(camera))
        return Outcome(slot, play.steps, play.ending)


def _serve(connection: Connection, memory: int) -> None:
    setup = connection.recv()
    with closing(setup.suite.open(setup.view.cameras, setup.view.size)) as simulator:
        host = _Host(simulator, setup.view, Observations(memory, setup))
        while True:
            message = connection.recv()
            if isinstance(message, Call):
                connection.send(message.function(simulator, message.argument))
            else:
                connection.send([host.run(slot, command) for slot, command in message])


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    # The pool's end of the connection closes when the pool does, or when its process dies. Either ends this one.
    with suppress(EOFError, ConnectionError):
        try:
            _serve(connection, int(sys.argv[2]))
        except UserError as error:
            connection.send(error)
        except (EOFError, ConnectionError):
            raise
        except Exception:
            connection.send(WorkerError(f"A simulator worker failed.\n{traceback.format_exc()}"))
