"""Doing harm to a run of `train-vla` from outside. It signals only processes that descend from that run."""

import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

TRAIN_VLA = Path(sys.executable).with_name("train-vla")
_MARK = "VLA_RL_TEST_RUN"


def shared_memory():
    return set(os.listdir("/dev/shm"))  # noqa: PTH208


class Victim:
    def __init__(self, run, settings):
        self.run, self._command = run, [TRAIN_VLA, *settings, f"run.dir={run}"]
        self._mark, self._seen, self._memory = secrets.token_hex(8), set(), shared_memory()
        self.log = run.with_name(f"{run.name}.log")
        self.log.write_text("")
        self.start()

    def start(self):
        with self.log.open("a") as log:
            environment = os.environ | {_MARK: self._mark}
            self.driver = subprocess.Popen(self._command, stdout=log, stderr=log, env=environment)

    def family(self):
        with suppress(psutil.Error):
            found = psutil.Process(self.driver.pid).children(recursive=True)
            self._seen |= set(found)
            return found
        return []

    def named(self, text):
        found = []
        for process in self.family():
            with suppress(psutil.Error):
                found += [process] * (text in " ".join(process.cmdline()))
        return found

    def until(self, condition, pause=0.02, timeout=600):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert self.driver.poll() is None, f"The run ended early.\n{self.log.read_text()}"
            assert time.monotonic() < deadline, f"The run is stuck.\n{self.log.read_text()}"
            time.sleep(pause)
        return result

    def advance(self, iterations):
        """Wait until it has done so many more."""
        goal = self.log.read_text().count("Iteration ") + iterations
        self.until(lambda: self.log.read_text().count("Iteration ") >= goal)

    def strike(self, kind, rng):
        """`driver`, `rank`, `simulator`, `save` (whoever is writing one), `frozen simulator` or `frozen rank`."""
        ranks = self.named("ray::_Rank")
        how = signal.SIGSTOP if kind.startswith("frozen") else signal.SIGKILL
        if kind == "save":
            before = set(self.run.glob("saves/.*.partial"))
            self.until(lambda: set(self.run.glob("saves/.*.*.partial")) - before, pause=0.001)
            time.sleep(rng.uniform(0, 0.05))
        if kind == "driver" or (kind == "save" and not ranks):
            self.driver.kill()
            self.driver.wait()
            self.start()
        else:
            rng.choice(self.named("sim.pool.worker") if "simulator" in kind else ranks).send_signal(how)

    def finish(self):
        """The merged weights."""
        while self.driver.poll() is None:
            self.family()
            time.sleep(0.5)
        assert self.driver.returncode == 0, self.log.read_text()
        return (self.run / "latest/merged/model.safetensors").read_bytes()

    def leftovers(self):
        """Processes and shared memory, after five seconds at most. Ray's workers overwrite their environment, so the
        mark alone would miss them."""

        def alive():
            marked = {p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(_MARK) == self._mark}
            found = []
            for process in marked | self._seen:
                with suppress(psutil.Error):
                    found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
            return found

        psutil.wait_procs(alive(), timeout=5)
        return [*alive(), *(shared_memory() - self._memory)]

    def close(self):
        for process in [*self.family(), *self._seen]:
            with suppress(psutil.Error):
                process.kill()
        self.driver.kill()
        self.driver.wait()
