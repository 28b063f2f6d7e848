"""Do time and memory grow faster than the job? Each job runs at a usual size, and at ten times that.

python -m benchmarks.growth [FOLDER]

The simulator and the policy are as cheap as can be, so that the cost is mostly vla-rl's own bookkeeping. Each job runs
in a fork of a process that has its libraries loaded. A ratio up to 10 is linear growth.
"""

import asyncio
import resource
import shutil
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from websockets.asyncio.client import connect

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row
from tests.support.serving import serving
from vla_rl import api
from vla_rl.config import schema
from vla_rl.display import Silent
from vla_rl.network.messages import pack, unpack
from vla_rl.reporting.html import write_run_report
from vla_rl.serving.model import ServedPolicy

ENV_FILE = Path(__file__).with_name("cheap_env.py")
SETTINGS = {
    "env.suite": f"gym:{ENV_FILE}:Push",
    "env.tasks": "all",
    "env.workers": 1,
    "env.episodes_per_worker": 64,
    "compact.cameras": "scene",
    "compact.image_size": 16,
    "rollout.batch_size": 64,
    "run.device": "cpu",
    "run.threads": 1,
    "run.patience": None,
    "eval.episodes": 1,
    "eval.videos": 0,
    "eval.temperature": 1,
}
REQUESTS_PER_CLIENT = 20


def train(folder: Path, name: str, settings: dict[str, object]) -> None:
    run = folder / name
    shutil.rmtree(run, ignore_errors=True)
    api.train("quickstart", SETTINGS | settings | {"run.dir": run}, display=Silent())


def make_policies(folder: Path) -> None:
    """Imitate a little and train a little, so that there are two policies that succeed in different episodes."""
    settings = {"sft.steps": 10, "run.iterations": 1, "algo.critic_warmup": 0, "learner.lr": 0.02}
    train(folder, "start", settings)


def train_on_episodes(folder: Path, episodes: int) -> None:
    settings = {"policy.path": folder / "start/base", "run.iterations": 2, "rollout.episodes": episodes}
    train(folder, f"episodes_{episodes}", settings)


def train_for_iterations(folder: Path, iterations: int) -> None:
    short = {"rollout.episodes": 2, "rollout.batch_size": 2, "env.max_steps": 4}
    one_step = {"learner.epochs": 1, "learner.minibatches": 1}
    settings = {"policy.path": folder / "start/base", "run.iterations": iterations} | short | one_step
    train(folder, f"iterations_{iterations}", settings)


def report(folder: Path, iterations: int) -> None:
    write_run_report(folder / f"iterations_{iterations}", "before", "after")


def evaluate(folder: Path, episodes: int) -> None:
    for name, checkpoint in (("before", "start/base"), ("after", "start/latest/merged")):
        out = folder / f"{name}_{episodes}"
        shutil.rmtree(out, ignore_errors=True)
        api.evaluate(folder / checkpoint, out, SETTINGS | {"eval.episodes": episodes}, display=Silent())


def compare(folder: Path, episodes: int) -> None:
    out = folder / f"comparison_{episodes}"
    shutil.rmtree(out, ignore_errors=True)
    comparison = api.compare(
        folder / f"before_{episodes}", folder / f"after_{episodes}", out, SETTINGS, display=Silent()
    )
    assert comparison["gained"] + comparison["lost"], "the test has nothing to count"


def serve(folder: Path, clients: int) -> None:
    """The clients are in the server's process, so their cost is counted too."""
    frame = np.zeros((16, 16, 3), np.uint8)
    request = pack({"observation/image": frame, "state": np.zeros(1), "prompt": "push outwards"})

    async def run_client(port: int) -> None:
        async with connect(f"ws://127.0.0.1:{port}", proxy=None) as connection:
            await connection.recv()
            for _ in range(REQUESTS_PER_CLIENT):
                await connection.send(request)
                assert "actions" in unpack(await connection.recv())

    async def run_clients(port: int) -> None:
        await asyncio.gather(*(run_client(port) for _ in range(clients)))

    with serving(ServedPolicy(str(folder / "start"), schema.Policy(), None, "cpu")) as port:
        asyncio.run(run_clients(port))


class Job(NamedTuple):
    title: str
    run: Callable[[Path, int], None]
    usual_size: int


# `report` and `compare` read what the job before them wrote.
JOBS = (
    Job("Training: episodes an iteration", train_on_episodes, 192),
    Job("Training: iterations", train_for_iterations, 70),
    Job("A run's report: iterations", report, 70),
    Job("Two evaluations: episodes of each", evaluate, 500),
    Job("Comparing: episodes", compare, 500),
    Job(f"Serving: clients of {REQUESTS_PER_CLIENT} requests", serve, 16),
)


def measure(run: Callable[[], None]) -> Measurement:
    """Return the processor time, the simulator's included, and the most memory that this process gained."""
    resident_bytes = psutil.Process().memory_info().rss
    started = time.monotonic()
    run()
    seconds = time.monotonic() - started
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": seconds,
        "cpu_seconds": own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime,
        "added_mib": (own.ru_maxrss * 2**10 - resident_bytes) / 2**20,
    }


def measure_in_fork(run: Callable[[], None]) -> Measurement:
    with ProcessPoolExecutor(1, get_context("fork")) as executor:
        return executor.submit(measure, run).result()


def describe_growth(usual: float, tenfold: float, unit: str) -> str:
    return f"{usual:.3g} to {tenfold:.3g} {unit} ({tenfold / usual:.1f}x)"


def main() -> None:
    folder = folder_argument("checkpoints/benchmark-growth").resolve()
    results = Results(folder)
    warnings.simplefilter("ignore")
    make_policies(folder)  # in this process, which thereby loads every library

    print_header("Job", "Size", "Time", "Processor time", "Added memory")
    for job in JOBS:
        sizes = (job.usual_size, 10 * job.usual_size)
        usual, tenfold = (
            results.get(f"{job.title}, {size}", partial(measure_in_fork, partial(job.run, folder, size)))
            for size in sizes
        )
        columns = (("seconds", "s"), ("cpu_seconds", "s"), ("added_mib", "MiB"))
        cells = [describe_growth(usual[key], tenfold[key], unit) for key, unit in columns]
        print_row(job.title, f"{sizes[0]:,} to {sizes[1]:,}", *cells)


if __name__ == "__main__":
    main()
