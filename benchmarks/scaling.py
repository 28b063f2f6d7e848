"""The quickstart on one rank, asynchronously and on two Ray nodes; and memory and time as a run grows.

python -m benchmarks.scaling [FOLDER]
"""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks.common import TRAIN_VLA, Results, imitation_start, timed
from tests.support.cluster import loopback_cluster
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.files import read_json


def learn(run: Path, settings: list[str]) -> dict[str, float]:
    shutil.rmtree(run, ignore_errors=True)
    seconds = timed([TRAIN_VLA, *settings, f"run.dir={run}", "eval.videos=0"])["seconds"]
    rates = {name: read_json(run / "eval" / name / "results.json")["success_rate"] for name in ("before", "after")}
    return rates | {"seconds": seconds, "staleness": fmean(line["staleness"] for line in read_metrics(run))}


def learn_on_two_nodes(run: Path, settings: list[str]) -> dict[str, float]:
    with loopback_cluster({"num_cpus": 2}, {"num_cpus": 2}) as nodes:  # each has room for one rank
        return learn(run, [*settings, f"cluster.address={nodes.address}", "learner.ranks=2", "env.workers=1"])


def watch(run: Path, settings: list[str]) -> dict[str, object]:
    """The proportional set size of the run and its workers, in MiB, at its highest within each iteration."""
    shutil.rmtree(run, ignore_errors=True)
    command = [TRAIN_VLA, *settings, f"run.dir={run}", "eval.videos=0", "eval.episodes=1"]
    peaks: dict[int, float] = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
                size = sum(one.memory_full_info().pss for one in family) / 2**20
                done = (run / "metrics.jsonl").read_text().count("\n")
                peaks[done] = max(size, peaks.get(done, 0))
            time.sleep(0.5)
    lines = read_metrics(run)
    seconds = median(line["collect_seconds"] + line["update_seconds"] for line in lines[1:])
    return {"mib": [[done, size] for done, size in peaks.items() if 0 < done < len(lines)], "seconds": seconds}


def main(folder: Path) -> None:
    results, start = Results(folder), [f"policy.path={imitation_start(folder)}"]
    asynchronous = ["rollout.actors=1", "rollout.staleness=1", "run.threads=1"]
    print("| Run | Before | After | Mean staleness |\n|---|---|---|---|")
    for name, how, settings in [
        ("one rank", learn, []),
        ("asynchronous", learn, asynchronous),
        ("two nodes, 20 iterations", learn_on_two_nodes, ["run.threads=1", "run.iterations=20"]),
    ]:
        row = results.get(name, partial(how, folder / name, start + settings))
        print(f"| {name} | {row['before']:.1%} | {row['after']:.1%} | {row['staleness']:.2f} |", flush=True)

    start += ["run.threads=1", "algo.critic_warmup=0", "learner.lr=1e-5"]  # so that episodes keep their length
    small = ["run.iterations=700", "rollout.episodes=4", "learner.epochs=1", "learner.minibatches=1"]
    long = results.get("long", partial(watch, folder / "long", start + small))["mib"]
    for first in (35, 315, 630):
        print(f"Iterations {first} to {first + 70}: {max(s for done, s in long if first <= done < first + 70):.0f} MiB")
    few, many = (
        results.get(name, partial(watch, folder / name, [*start, "run.iterations=2", f"rollout.episodes={name}"]))
        for name in ("192", "1920")
    )
    sizes = [max(size for _, size in one["mib"]) for one in (few, many)]
    print(f"10x the episodes: {many['seconds'] / few['seconds']:.1f}x the time; {sizes[0]:.0f} to {sizes[1]:.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-scaling"))
