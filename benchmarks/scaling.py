"""The quickstart on one rank, asynchronously and on two Ray nodes; and memory and time as a run grows.

python -m benchmarks.scaling [FOLDER]
"""

import shutil
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import (
    TRAIN_VLA,
    Measurement,
    Results,
    folder_argument,
    make_base_policy,
    mean_in_training,
    print_header,
    print_row,
    read_success_rates,
    run_command,
)
from tests.support.cluster import loopback_cluster
from vla_rl.checkpoint.metrics_file import read_metrics

ASYNCHRONOUS = ["rollout.actors=1", "rollout.staleness=1", "run.threads=1"]
TWO_NODES = ["run.threads=1", "run.iterations=20"]
# The policy hardly learns, so that episodes keep their length.
STEADY = ["run.threads=1", "algo.critic_warmup=0", "learner.lr=1e-5"]
LONG_RUN = ["run.iterations=700", "rollout.episodes=4", "learner.epochs=1", "learner.minibatches=1"]
WINDOW_STARTS = (35, 315, 630)  # the iterations of the long run from which its memory is reported
WINDOW_LENGTH = 70
FEW_EPISODES = 192


def train(run: Path, settings: list[str]) -> Measurement:
    shutil.rmtree(run, ignore_errors=True)
    usage = run_command([TRAIN_VLA, *settings, f"run.dir={run}", "eval.videos=0"])
    staleness = mean_in_training(run, "staleness")
    return {**read_success_rates(run), "seconds": usage["seconds"], "staleness": staleness}


def train_on_two_nodes(run: Path, settings: list[str]) -> Measurement:
    with loopback_cluster({"num_cpus": 2}, {"num_cpus": 2}) as nodes:  # each has room for one rank
        return train(run, [*settings, f"cluster.address={nodes.address}", "learner.ranks=2", "env.workers=1"])


def process_tree_mib(pid: int) -> float:
    """Return the proportional set size of a process and its descendants."""
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def train_and_sample_memory(run: Path, settings: list[str]) -> Measurement:
    """Return the median `seconds` of an iteration, and `mib`: pairs of the iterations done and the peak memory then."""
    shutil.rmtree(run, ignore_errors=True)
    command = [str(TRAIN_VLA), *settings, f"run.dir={run}", "eval.videos=0", "eval.episodes=1"]
    peaks: dict[int, float] = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):  # a worker may have ended, or no iteration yet
                mib = process_tree_mib(process.pid)
                iterations_done = (run / "metrics.jsonl").read_text().count("\n")
                peaks[iterations_done] = max(mib, peaks.get(iterations_done, 0))
            time.sleep(0.5)

    # The first iteration warms up, and an evaluation follows the last.
    metrics = read_metrics(run)
    seconds = median(line["collect_seconds"] + line["update_seconds"] for line in metrics[1:])
    training_peaks = [[done, mib] for done, mib in peaks.items() if 0 < done < len(metrics)]
    return {"mib": training_peaks, "seconds": seconds}


def report_layouts(results: Results, folder: Path, base_settings: list[str]) -> None:
    layouts = {
        "one rank": partial(train, settings=base_settings),
        "asynchronous": partial(train, settings=base_settings + ASYNCHRONOUS),
        "two nodes, 20 iterations": partial(train_on_two_nodes, settings=base_settings + TWO_NODES),
    }
    print_header("Run", "Before", "After", "Mean staleness")
    for name, train_layout in layouts.items():
        row = results.get(name, partial(train_layout, folder / name))
        print_row(name, f"{row['before']:.1%}", f"{row['after']:.1%}", f"{row['staleness']:.2f}")


def report_long_run(results: Results, folder: Path, base_settings: list[str]) -> None:
    long_run = results.get("long", partial(train_and_sample_memory, folder / "long", base_settings + STEADY + LONG_RUN))
    for start in WINDOW_STARTS:
        end = start + WINDOW_LENGTH
        peak = max(mib for done, mib in long_run["mib"] if start <= done < end)
        print(f"Iterations {start} to {end}: {peak:.0f} MiB")


def report_more_episodes(results: Results, folder: Path, base_settings: list[str]) -> None:
    def measure(episodes: int) -> Measurement:
        name = str(episodes)
        settings = [*base_settings, *STEADY, "run.iterations=2", f"rollout.episodes={episodes}"]
        return results.get(name, partial(train_and_sample_memory, folder / name, settings))

    few = measure(FEW_EPISODES)
    many = measure(10 * FEW_EPISODES)
    time_ratio = many["seconds"] / few["seconds"]
    few_mib = max(mib for _, mib in few["mib"])
    many_mib = max(mib for _, mib in many["mib"])
    print(f"10x the episodes: {time_ratio:.1f}x the time; {few_mib:.0f} to {many_mib:.0f} MiB")


def main(folder: Path) -> None:
    results = Results(folder)
    base_settings = [f"policy.path={make_base_policy(folder)}"]
    report_layouts(results, folder, base_settings)
    report_long_run(results, folder, base_settings)
    report_more_episodes(results, folder, base_settings)


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-scaling"))
