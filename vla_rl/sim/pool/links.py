"""How a pool reaches a worker: in a child process here, or on another machine with `cluster.simulators`."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Protocol

import psutil

from vla_rl.sim.mujoco_suite import without_opengl_environment
from vla_rl.sim.pool.worker import WorkerSetup
from vla_rl.sim.rendering.opengl import worker_environment

# Workers already fill the cores, so threads inside one only get in each other's way.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}
_EXIT_WAIT_S = 2
_WORKER_SCRIPT = "from vla_rl.sim.pool.worker import main; main()"


class Link(Protocol):
    """A pool's handle on one worker."""

    connection: Connection  # takes a `WorkerSetup`, then gives one answer to each message

    def memory_bytes(self) -> int:
        """Return how much of this machine's memory the worker uses."""

    def stop(self) -> None:
        """End the worker, whose connection has been closed."""

    def failure_report(self) -> str:
        """End a worker that is dead or frozen, and return what is known of the cause."""


# Starts a worker, given its number, its setup and the file descriptor of the pool's `SharedObservations`.
StartWorker = Callable[[int, WorkerSetup, int], Link]


class ChildProcess:
    """A `Link` to a worker on this machine."""

    def __init__(self, number: int, setup: WorkerSetup, memory_fd: int) -> None:
        environment = os.environ | ONE_THREAD
        if setup.view.cameras and setup.suite.uses_opengl:
            environment |= worker_environment()
        environment |= without_opengl_environment(setup.suite)
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)

        # The worker writes the stack of a crash or a hang into this file. `stop` closes it.
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, worker_connection = Pipe()
        descriptors = (worker_connection.fileno(), memory_fd, self._stack_file.fileno())
        with worker_connection:
            # multiprocessing would fork torch's threads, or import the user's main module, and torch with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT, *map(str, descriptors)],
                pass_fds=descriptors,
                env=environment,
                stdin=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C goes to the pool's process alone, which then closes the pool
            )

    def memory_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def stop(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        self._process.kill()
        self._process.wait()
        self._stack_file.close()

    def failure_report(self) -> str:
        try:
            status = self._process.wait(0.2)
            cause = f"It died with status {status}."
            if status == -signal.SIGKILL:
                cause += " It may have run out of memory: lower env.workers."
        except subprocess.TimeoutExpired:
            self._process.send_signal(signal.SIGUSR1)  # makes the frozen worker write its stack
            time.sleep(0.2)
            self._process.kill()
            cause = ""
        self._stack_file.seek(0)
        stack = self._stack_file.read().decode(errors="replace")
        self.stop()
        return f"{cause}\n{stack}".rstrip()
