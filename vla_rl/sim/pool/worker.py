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
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from vla_rl.errors import UserError, WorkerError
from vla_rl.sim.checks import EnvWarning, naming_env, observe_frame, read_numbers
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import Command
from vla_rl.sim.progress import EpisodeProgress
from vla_rl.sim.protocol import Ending, Episode, Simulator, Suite, View


class SlotStatus(NamedTuple):
    """A slot has done its command, and its observation is in shared memory."""

    slot: int
    steps: int  # since the episode began
    ending: Ending | None
    instruction: str
    reward: float
    info: dict[str, Any]
    checksum: int  # of the moment, by which a replay is checked
    progress: EpisodeProgress = EpisodeProgress()


class WorkerSetup(NamedTuple):
    """The first thing that a worker is sent."""

    suite: Suite
    view: View
    slots: int  # of the whole pool
    tracks_progress: bool = False


class Call(NamedTuple):
    """Run `function(simulator, argument)`, and answer with its result."""

    function: Callable[[Simulator, Any], Any]
    argument: Any


class Replay(NamedTuple):
    """Bring a slot to where a lost worker had it. Nothing is rendered, and the answer is empty."""

    slot: int
    commands: list[Command]
    checksum: int  # from the last of their answers


# A list of (slot, command) pairs is answered by a `SlotStatus` for each.
Message = list[tuple[int, Command]] | Call | Replay


class SharedObservations:
    """Each slot's latest observation, in memory that the pool and its workers all map.

    With a file descriptor of -1, the memory is private to this process.
    """

    def __init__(self, memory_fd: int, setup: WorkerSetup) -> None:
        memory = mmap.mmap(memory_fd, self.size(setup))
        self.states = np.ndarray((setup.slots, setup.suite.robot.state_size), np.float64, memory)
        # What each observation cost: the seconds of simulating, and those of rendering.
        self.seconds = np.ndarray((setup.slots, 2), np.float64, memory, offset=self.states.nbytes)
        images_offset = self.states.nbytes + self.seconds.nbytes
        images_shape = (setup.slots, *setup.view.shape(setup.suite.robot))
        self.images = np.ndarray(images_shape, np.uint8, memory, offset=images_offset)
        self.arrays = (self.states, self.seconds, self.images)

    @staticmethod
    def size(setup: WorkerSetup) -> int:
        """Return the number of bytes that the arrays take together."""
        float_bytes = np.dtype(np.float64).itemsize
        state_bytes = setup.suite.robot.state_size * float_bytes
        seconds_bytes = 2 * float_bytes
        image_bytes = math.prod(setup.view.shape(setup.suite.robot))
        return setup.slots * (state_bytes + seconds_bytes + image_bytes)


class SimulatorHost:
    """Holds one simulator and the episodes in it, and answers the pool's messages."""

    def __init__(self, setup: WorkerSetup, memory_fd: int) -> None:
        self.observations = SharedObservations(memory_fd, setup)
        self._view = setup.view
        self._suite = setup.suite
        self._tracks_progress = setup.tracks_progress
        with naming_env(setup.suite.name):
            self._simulator = setup.suite.open(setup.view.cameras, setup.view.size)
        self._runners: dict[int, EpisodeRunner] = {}  # by slot

    def answer(self, message: Message) -> Any:
        if isinstance(message, Call):
            return message.function(self._simulator, message.argument)
        with naming_env(self._suite.name):
            if isinstance(message, Replay):
                self._replay(message)
                return []
            return [self._simulate_and_observe(slot, command) for slot, command in message]

    def _replay(self, replay: Replay) -> None:
        """An episode that goes another way this time is no longer the one that the policy saw."""
        for command in replay.commands:
            runner = self._simulate(replay.slot, command)
            if runner.ending:
                break
        if runner.ending or _checksum(runner, runner.world.state()) != replay.checksum:
            runner.abandon()
            self._runners[replay.slot] = runner
            warnings.warn(
                f"{self._suite.name} did not repeat an episode from its seed, so that episode ends in a fault. "
                "All of its randomness should come from the seed given to reset.",
                EnvWarning,
                stacklevel=1,
            )

    def _simulate(self, slot: int, command: Command) -> EpisodeRunner:
        """Start an episode or run a chunk, and return the episode. One that has ended leaves its slot."""
        if isinstance(command, Episode):
            self._runners[slot] = EpisodeRunner(self._simulator, command, self._suite, self._tracks_progress)
            return self._runners[slot]

        runner = self._runners[slot]
        runner.run_chunk(command)
        if runner.ending:
            del self._runners[slot]
        return runner

    def _simulate_and_observe(self, slot: int, command: Command) -> SlotStatus:
        start_time = time.perf_counter()
        runner = self._simulate(slot, command)
        state = runner.world.state()
        if runner.ending is not Ending.FAULT:
            state = read_numbers(state, "state")
        self.observations.states[slot] = state
        simulated_time = time.perf_counter()

        images = self.observations.images[slot]
        for index, camera in enumerate(self._view.cameras):
            images[index] = observe_frame(self._view, runner.world.image(camera), camera, images.shape[1:])
        rendered_time = time.perf_counter()

        self.observations.seconds[slot] = (simulated_time - start_time, rendered_time - simulated_time)
        checksum = _checksum(runner, state)
        return SlotStatus(
            slot, runner.steps, runner.ending, runner.instruction, runner.reward, runner.info, checksum, runner.progress
        )

    def close(self) -> None:
        self._simulator.close()


def _checksum(runner: EpisodeRunner, state: np.ndarray) -> int:
    numbers = np.append(state, runner.reward).astype(np.float64)
    return zlib.crc32(numbers.tobytes() + runner.instruction.encode(errors="replace"))


def report(error: Exception) -> Exception:
    """Return what the pool should raise for the exception that is being handled."""
    if isinstance(error, UserError):
        return error
    return WorkerError(f"A simulator worker failed.\n{traceback.format_exc()}")


def _pass_on_warnings(connection: Connection) -> None:
    """Send warnings about the environment to the pool, which shows each once however many workers there are."""
    show_here = warnings.showwarning

    def show(message: Warning | str, *details: Any) -> None:
        if isinstance(message, EnvWarning):
            connection.send(message)
        else:
            show_here(message, *details)

    warnings.showwarning = show  # type: ignore[assignment]


def _exit_with_parent() -> None:
    """End this process when its parent ends. A worker that is stuck in a step would not see its connection close."""
    parent_pid = os.getppid()
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    """Run a worker process. Its arguments are the file descriptors that `links.ChildProcess` passes."""
    connection_fd, memory_fd, stack_fd = map(int, sys.argv[1:])
    faulthandler.enable(stack_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_fd, all_threads=False)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(connection_fd)
    _pass_on_warnings(connection)

    # The pool's end of the connection closes when the pool does, or when its process dies. Either ends this one.
    with suppress(EOFError, ConnectionError), ExitStack() as cleanup:
        setup = connection.recv()
        host = None
        while True:
            message = connection.recv()
            try:
                if host is None:  # opened here, so that a failure to open becomes the answer to the first message
                    host = SimulatorHost(setup, memory_fd)
                    cleanup.callback(host.close)
                answer = host.answer(message)
            except Exception as error:
                answer = report(error)
            connection.send(answer)
