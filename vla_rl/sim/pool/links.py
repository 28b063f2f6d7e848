"""How a pool reaches a worker. This one is a child process; `cluster.simulators` has one on another machine."""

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

from vla_rl.sim.pool.worker import WorkerSetup
from vla_rl.sim.rendering.opengl import worker_environment

# Workers already fill the cores, so threads inside one only get in each other's way.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}
_EXIT_WAIT_S = 2


class Link(Protocol):
    connection: Connection  # takes a `WorkerSetup`, then gives one answer to each message

    def memory_bytes(self) -> int: ...

    def stop(self) -> None:
        """End the worker, whose connection has been closed."""

    def failure_report(self) -> str:
        """End a worker that is dead or frozen, and say what is known of why."""


# From the worker's number, its setup and the descriptor of the pool's observations.
StartWorker = Callable[[int, WorkerSetup, int], Link]


class ChildProcess:
    def __init__(self, number: int, setup: WorkerSetup, memory: int) -> None:
        environment = os.environ | ONE_THREAD | (worker_environment() if setup.view.cameras else {})
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        self._trace = tempfile.TemporaryFile()  # noqa: SIM115  (for the stack of a crash or a hang; `stop` closes it)
        self.connection, theirs = Pipe()
        descriptors = (theirs.fileno(), memory, self._trace.fileno())
        with theirs:
            # multiprocessing would fork torch's threads, or import the user's main module, and torch with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from vla_rl.sim.pool.worker import main; main()", *map(str, descriptors)],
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
        self._trace.close()

    def failure_report(self) -> str:
        try:
            status = self._process.wait(0.2)
            cause = f"It died with status {status}."
            cause += " It may have run out of memory: lower env.workers." if status == -signal.SIGKILL else ""
        except subprocess.TimeoutExpired:
            self._process.send_signal(signal.SIGUSR1)  # it writes its stack
            time.sleep(0.2)
            self._process.kill()
            cause = ""
        self._trace.seek(0)
        stack = self._trace.read().decode(errors="replace")
        self.stop()
        return f"{cause}\n{stack}".rstrip()
