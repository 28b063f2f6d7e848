"""What the benchmarks share: a results file that lets them resume, and timing a command."""

import json
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from vla_rl.files import write_json

T = TypeVar("T")
TRAIN_VLA = Path(sys.executable).with_name("train-vla")


def cores() -> int:
    return len(os.sched_getaffinity(0))


class Results:
    """Each measurement is taken once and kept. Remove the folder to measure again."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._lock = folder / "results.json", threading.Lock()
        machine = {"cores": cores(), "platform": platform.platform(), "python": platform.python_version()}
        self._known = json.loads(self._path.read_text()) if self._path.exists() else {"machine": machine}

    def get(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if name not in self._known:
            measured = measure()
            with self._lock:
                self._known[name] = measured
                write_json(self._path, self._known)
        return self._known[name]


def timed(command: Sequence[object]) -> dict[str, float]:
    """Wall time and peak resident memory."""
    started = time.monotonic()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed with status {os.waitstatus_to_exitcode(status)}")
    return {"seconds": time.monotonic() - started, "peak_gib": usage.ru_maxrss / 2**20}


def in_a_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def imitation_start(folder: Path) -> Path:
    """The quickstart's starting policy, for seed 0."""
    command = TRAIN_VLA.with_name("vla-rl")
    if not (folder / "demos").exists():
        timed([command, "collect", "quickstart", "--out", folder / "demos"])
    if not (folder / "base").exists():
        timed([command, "sft", folder / "demos", "quickstart", "--out", folder / "base"])
    return folder / "base"
