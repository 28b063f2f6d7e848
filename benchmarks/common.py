"""What the benchmarks share: a results file that lets them resume, running commands, and printing tables."""

import json
import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.evaluation.statistics import describe, describe_change
from vla_rl.files import read_json, write_json

T = TypeVar("T")
Measurement = dict[str, Any]  # as it is stored in results.json

TRAIN_VLA = Path(sys.executable).with_name("train-vla")
VLA_RL = Path(sys.executable).with_name("vla-rl")


def folder_argument(default: str) -> Path:
    """Return the folder that the command line names, or else the default."""
    return Path(sys.argv[1] if len(sys.argv) > 1 else default)


def core_count() -> int:
    return len(os.sched_getaffinity(0))


class Results:
    """Takes each measurement once, and keeps it in `results.json`. Remove the folder to measure again."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "results.json"
        self._lock = threading.Lock()
        self._measurements: dict[str, Measurement]
        if self._path.exists():
            self._measurements = json.loads(self._path.read_text())
        else:
            machine = {"cores": core_count(), "platform": platform.platform(), "python": platform.python_version()}
            self._measurements = {"machine": machine}

    def get(self, name: str, measure: Callable[[], Measurement]) -> Measurement:
        """Return the stored measurement of this name. If there is none, take it first."""
        if name not in self._measurements:
            measurement = measure()
            with self._lock:
                self._measurements[name] = measurement
                write_json(self._path, self._measurements)
        return self._measurements[name]


def run_command(command: Sequence[object]) -> Measurement:
    """Run a command without its output, and return its wall time and its peak resident memory."""
    started = time.monotonic()
    process = subprocess.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed with status {os.waitstatus_to_exitcode(status)}")
    return {"seconds": time.monotonic() - started, "peak_gib": usage.ru_maxrss / 2**20}


def run_vla_rl(*arguments: object) -> None:
    """Run the command with its progress on stderr, so that stdout holds only the table."""
    subprocess.run([VLA_RL, *map(str, arguments)], check=True, stdout=sys.stderr)


def run_in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def make_base_policy(folder: Path, seed: int = 0) -> Path:
    """Return the path of the quickstart's starting policy for a seed. Train it by imitation if it is not there yet."""
    demos = folder / "demos"
    base = folder / "base"
    if not demos.exists():
        run_command([VLA_RL, "collect", "quickstart", f"run.seed={seed}", "--out", demos])
    if not base.exists():
        run_command([VLA_RL, "sft", demos, "quickstart", f"run.seed={seed}", "--out", base])
    return base


def read_success_rates(run: Path) -> dict[str, float]:
    """Return a finished run's success rates `before` and `after` RL."""
    return {stage: read_json(run / "eval" / stage / "results.json")["success_rate"] for stage in ("before", "after")}


def mean_in_training(run: Path, key: str) -> float:
    """Return a metric's mean over a run's iterations."""
    return fmean(line[key] for line in read_metrics(run))


def compare_stages(evaluations: Path, out: Path) -> list[str]:
    """Return table cells for the evaluations `before` and `after` in a folder, and for their paired change."""
    before = evaluations / "before"
    after = evaluations / "after"
    shutil.rmtree(out, ignore_errors=True)
    run_vla_rl("compare", before, after, "eval.videos=0", "--out", out)
    return [
        describe(read_json(before / "results.json")),
        describe(read_json(after / "results.json")),
        describe_change(read_json(out / "comparison.json")),
    ]


def print_header(*titles: str) -> None:
    """Begin a Markdown table."""
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*cells: object) -> None:
    padded = [" " if cell == "" else f" {cell} " for cell in cells]
    print("|" + "|".join(padded) + "|", flush=True)


def yes_or_no(passed: bool) -> str:
    """Return a table cell in which a failure stands out."""
    return "yes" if passed else "NO"
