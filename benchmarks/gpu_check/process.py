"""Running a part of the check in a process of its own, under a deadline, and saying how it ended."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_GRACE_SECONDS = 2  # for a part to print its stack, and again for it to die
_OUTPUT_CHARACTERS = 4000
_OVERDRAFT = 1.4  # of an even share: most parts need less than theirs, so a slow one may borrow


class Budget:
    """Deals out the time that is left, so that the parts together never exceed the total."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def remaining(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def share(self, parts_left: int, reserved: float) -> float:
        """Return the seconds for the next of some parts, which must leave `reserved` for later."""
        available = max(0.0, self.remaining() - reserved)
        return min(available, _OVERDRAFT * available / parts_left)


def run_part(function: str, arguments: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Call `module:function(record, **arguments)`, and return what it recorded, however it ends.

    The result's `status` is `passed`, `skipped` or `failed`. The last two come with a `message`.
    """
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        record_file = Path(folder, "record.json")
        output_file = Path(folder, "output.txt")
        command = [sys.executable, "-m", "benchmarks.gpu_check.worker", function, json.dumps(arguments), record_file]
        exit_code = _run(command, output_file, seconds)
        result = json.loads(record_file.read_text()) if record_file.exists() else {}
        output = output_file.read_text(errors="replace")

    if "status" not in result:
        result["status"] = "failed"
        result["message"] = _describe_ending(exit_code, seconds, result.get("stage"))
        result["output"] = output[-_OUTPUT_CHARACTERS:]
    return result | {"wall_seconds": time.monotonic() - started}


def _run(command: list[Any], output_file: Path, seconds: float) -> int | None:
    """Return the exit code, or None if the deadline came first. Whatever the process started ends with it."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with output_file.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": search_path},
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in the GPU's driver may never die
                process.wait(_GRACE_SECONDS)


def _describe_ending(exit_code: int | None, seconds: float, stage: str | None) -> str:
    where = f" Its last stage: {stage}." if stage else ""
    if exit_code is None:
        return f"It was stopped at its deadline of {seconds:.0f} s. --seconds allows more time.{where}"
    if exit_code == -signal.SIGKILL:
        return f"It was killed, as happens when the host runs out of memory.{where}"
    if exit_code < 0:
        return f"It crashed: {signal.strsignal(-exit_code)}.{where}"
    return f"It exited with status {exit_code} before it was done.{where}"
