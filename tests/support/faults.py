"""Injecting faults into a run of `train-vla` from outside. Only the run's own processes are ever signalled."""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

TRAIN_VLA = Path(sys.executable).with_name("train-vla")
_RUN_ID_VARIABLE = "VLA_RL_TEST_RUN"
_SHARED_MEMORY = "/dev/shm/"
_SAMPLE_INTERVAL_S = 0.25
# What the command lines of ranks and of simulator workers contain.
_RANK_COMMAND = "ray::_Rank"
_SIMULATOR_COMMAND = "sim.pool.worker"


def _shared_memory_files():
    """Return the machine's shared memory files by inode."""
    with os.scandir(_SHARED_MEMORY) as entries:
        return {entry.inode(): entry.path for entry in entries}


def _shared_memory_inodes(pid):
    """Return the inodes of the shared memory files that a process has mapped or open.

    Their paths would not do, because a named semaphore is mapped under a temporary name.
    """
    inodes = set()
    with suppress(OSError):  # the process may end at any moment
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if f" {_SHARED_MEMORY}" in line:
                _addresses, _permissions, _offset, _device, inode, _path = line.split(maxsplit=5)
                inodes.add(int(inode))
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if str(descriptor.readlink()).startswith(_SHARED_MEMORY):
                    inodes.add(descriptor.stat().st_ino)
    return inodes


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class TrainingProcess:
    """A running `train-vla`, which is called the driver, and all that it starts.

    A thread samples which processes and shared memory belong to the run, so that other jobs on the machine are not
    taken for its leaks. A file that is held for less than the time between two samples can be missed.
    """

    def __init__(self, run, settings):
        self.run = run
        self.log = run.with_name(f"{run.name}.log")
        self._command = [TRAIN_VLA, *settings, f"run.dir={run}"]
        self._run_id = secrets.token_hex(8)
        self._earlier_inodes = set(_shared_memory_files())
        self._seen_inodes = set()
        self._seen_processes = set()
        self._lock = threading.Lock()  # guards the two sets that the sampler adds to
        self._closed = threading.Event()

        self.log.write_text("")
        self.start()
        self._sampler = threading.Thread(target=self._sample_until_closed, daemon=True)
        self._sampler.start()

    def start(self):
        """Start the driver. After an earlier one has ended, this resumes the run."""
        environment = os.environ | {_RUN_ID_VARIABLE: self._run_id}
        with self.log.open("a") as log:
            self.driver = subprocess.Popen(self._command, stdout=log, stderr=log, env=environment)
        self._driver_process = psutil.Process(self.driver.pid)  # psutil notices when the id goes to another process

    def descendants(self):
        try:
            return self._driver_process.children(recursive=True)
        except psutil.Error:
            return []

    def advance(self, iterations):
        """Wait until the run has done this many more iterations."""
        goal = self._iterations_logged() + iterations
        self._wait_until(lambda: self._iterations_logged() >= goal)

    def inject_fault(self, kind, rng):
        """Kill a `driver`, `rank` or `simulator`, or stop a `frozen rank` or `frozen simulator`.

        `save` kills a process while a save is being written. A driver that was killed is started again.
        """
        self.sample_resources()
        ranks = self._find_descendants(_RANK_COMMAND)
        if kind == "save":
            self._wait_for_partial_save()
            time.sleep(rng.uniform(0, 0.05))

        driver_is_saving = kind == "save" and not ranks  # a single rank runs in the driver
        if kind == "driver" or driver_is_saving:
            self.driver.kill()
            self.driver.wait()
            self.start()
            return

        candidates = self._find_descendants(_SIMULATOR_COMMAND) if "simulator" in kind else ranks
        signal_number = signal.SIGSTOP if kind.startswith("frozen") else signal.SIGKILL
        rng.choice(candidates).send_signal(signal_number)

    def finish(self):
        """Wait for the run to succeed, and return the bytes of its merged weights."""
        assert self.driver.wait() == 0, self.log.read_text()
        return (self.run / "latest/merged/model.safetensors").read_bytes()

    def sample_resources(self):
        """Note the processes that the run has at this moment, and their shared memory."""
        with self._lock:
            for process in [self._driver_process, *self.descendants()]:
                if _is_alive(process):
                    self._seen_processes.add(process)
                    self._seen_inodes |= _shared_memory_inodes(process.pid)

    def leftovers(self):
        """Return the run's processes and shared memory files that remain. The processes get five seconds to end."""
        psutil.wait_procs(self._live_processes(), timeout=5)
        with self._lock:
            own_inodes = self._seen_inodes - self._earlier_inodes
        files = [path for inode, path in _shared_memory_files().items() if inode in own_inodes]
        return [*self._live_processes(), *files]

    def close(self):
        self._closed.set()
        self._sampler.join()
        self.sample_resources()
        for process in self._seen_processes:
            with suppress(psutil.Error):
                process.kill()
        self.driver.wait()

    def _sample_until_closed(self):
        while not self._closed.wait(_SAMPLE_INTERVAL_S):
            self.sample_resources()

    def _live_processes(self):
        """Return the live processes that were sampled, or that have the run's id in their environment.

        Ray's workers overwrite their environment, so the id alone would miss them.
        """
        with self._lock:
            processes = set(self._seen_processes)
        for process in psutil.process_iter(["environ"]):
            environment = process.info["environ"] or {}
            if environment.get(_RUN_ID_VARIABLE) == self._run_id:
                processes.add(process)
        return [process for process in processes if _is_alive(process)]

    def _find_descendants(self, command_part):
        found = []
        for process in self.descendants():
            with suppress(psutil.Error):
                if command_part in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def _iterations_logged(self):
        return self.log.read_text().count("Iteration ")

    def _wait_for_partial_save(self):
        earlier = set(self.run.glob("saves/.*.partial"))
        self._wait_until(lambda: set(self.run.glob("saves/.*.*.partial")) - earlier, pause_s=0.001)

    def _wait_until(self, condition, pause_s=0.02, timeout_s=600):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert self.driver.poll() is None, f"The run ended early.\n{self.log.read_text()}"
            assert time.monotonic() < deadline, f"The run is stuck.\n{self.log.read_text()}"
            time.sleep(pause_s)
