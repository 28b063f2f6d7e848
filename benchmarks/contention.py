"""An iteration of the demo beside one busy process for each core, against one alone. Run it on an idle machine.

python -m benchmarks.contention [FOLDER]
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import (
    TRAIN_VLA,
    Measurement,
    Results,
    core_count,
    folder_argument,
    make_base_policy,
    print_header,
    print_row,
    yes_or_no,
)
from vla_rl import api

TARGET = 2.5  # an even share of the cores would give 2
WARMUP_ITERATIONS = 1
TIMED_ITERATIONS = 4
# The variables for each row. 300,000 is libgomp's own count when no wait policy is set, and it overrides any policy.
WAITING = {"sleep (the default)": {}, "spin (OpenMP's default)": {"GOMP_SPINCOUNT": "300000"}}
# It ends by itself if the benchmark is killed.
BUSY_SCRIPT = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as cleanup:
        for _ in range(count):
            process = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_SCRIPT]))
            cleanup.callback(process.kill)
        yield


def measure(base: Path, run: Path, variables: dict[str, str], busy: int) -> Measurement:
    """Return the median seconds of an iteration. The command gets no wait policy from here, and so sets its own."""
    shutil.rmtree(run, ignore_errors=True)
    environment = os.environ.copy()
    environment.pop("OMP_WAIT_POLICY", None)
    environment.pop("GOMP_SPINCOUNT", None)
    settings = [
        f"policy.path={base}",
        f"run.dir={run}",
        f"run.iterations={WARMUP_ITERATIONS + TIMED_ITERATIONS}",
        "run.device=cpu",
        "eval.episodes=1",
        "eval.videos=0",
    ]
    with busy_processes(busy):
        command = [TRAIN_VLA, "quickstart", *settings]
        subprocess.run(command, env=environment | variables, stdout=subprocess.DEVNULL, check=True)
    timed = api.metrics(run)[WARMUP_ITERATIONS:]
    return {"seconds": median(metrics["collect_seconds"] + metrics["update_seconds"] for metrics in timed)}


def main(folder: Path) -> None:
    results = Results(folder)
    base = make_base_policy(folder)
    cores = core_count()
    print_header("Idle threads", "Alone", f"Beside {cores} busy processes", "Ratio", f"At most {TARGET}x")
    for name, variables in WAITING.items():
        measure_beside = partial(measure, base, folder / "run", variables)
        alone = results.get(f"{name}, alone", partial(measure_beside, busy=0))["seconds"]
        crowded = results.get(f"{name}, crowded", partial(measure_beside, busy=cores))["seconds"]
        ratio = crowded / alone
        print_row(name, f"{alone:.2f} s", f"{crowded:.2f} s", f"{ratio:.1f}x", yes_or_no(ratio <= TARGET))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-contention"))
