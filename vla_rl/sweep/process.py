"""A run in a process of its own, so that no crash of one run ends the sweep."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from vla_rl.checkpoint.metrics_file import METRICS_FILE
from vla_rl.sweep.plan import PlannedRun

_STOP_TIMEOUT_S = 60
_LOG_TAIL_BYTES = 4000


class RunProcess:
    def __init__(self, run: PlannedRun, log: Path, gpus: list[str]) -> None:
        """The run's folder must hold its `config.yaml`. Without `gpus`, it sees those that the sweep sees."""
        self.run = run
        self.log = log
        environment = dict(os.environ, PYTHONUNBUFFERED="1")
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        config_file = (run.folder / "config.yaml").absolute()
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vla_rl.cli.sweep_run", str(config_file)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,  # or Ctrl-C would reach it twice, the second time while it cleans up
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def iterations_done(self) -> int:
        path = self.run.folder / METRICS_FILE
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def describe_failure(self) -> str | None:
        """Say why a run that has ended failed, or return None if it finished."""
        status = self._process.returncode
        if status == 0:
            return None
        if status < 0:
            return f"Its process was ended by a signal ({signal.strsignal(-status)})."
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - _LOG_TAIL_BYTES))
            tail = "\n" + file.read().decode(errors="replace").strip()
        _, marker, message = tail.rpartition("\nerror: ")
        lines = (message if marker else tail).strip().splitlines() or [f"It exited with status {status}."]
        is_traceback = not marker or "Traceback (most recent call last)" in message
        return lines[-1] if is_traceback else " ".join(lines)
