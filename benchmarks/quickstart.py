"""The quickstart by PPO and by GRPO for three seeds, and whether the result needs its images and its instruction.

python -m benchmarks.quickstart [FOLDER]
"""

import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.common import TRAIN_VLA, Results, timed
from vla_rl import load_policy
from vla_rl.config.recipes import load_config
from vla_rl.evaluation.protocols import Protocol, evaluation_episodes
from vla_rl.files import read_json
from vla_rl.policies.agent import Agent
from vla_rl.rollout.collector import Collector
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.registry import find_suite, select_tasks


def ablated(model: Path, blank_images: bool, other_instruction: bool) -> float:
    """Success on the quickstart's evaluation episodes, with something taken away from the policy."""
    config, policy = load_config("quickstart"), load_policy(model)
    suite = find_suite(config.env.suite)
    tasks = select_tasks(suite, config.env.tasks)
    if other_instruction:
        told = list(suite.tasks)
        for task, other in zip(tasks, np.roll(tasks, 1), strict=True):
            told[task] = replace(told[task], instruction=suite.tasks[other].instruction)
        suite = replace(suite, tasks=tuple(told))
    view = replace(policy.view, transform=np.zeros_like) if blank_images else policy.view
    with WorkerPool(suite, view, config.env.workers, config.env.episodes_per_worker) as pool:
        collector = Collector(pool, Agent(policy), tasks, config.rollout.batch_size)
        return fmean(
            one.success
            for one in collector.collect(evaluation_episodes(config, suite, tasks, Protocol("standard")), 0.0)
        )


def measure(run: Path, algo: str, seed: int) -> dict[str, float]:
    shutil.rmtree(run, ignore_errors=True)  # a resumed run would not show its whole time
    seconds = timed([TRAIN_VLA, "quickstart", f"algo.name={algo}", f"run.seed={seed}", f"run.dir={run}"])["seconds"]
    rates = {name: read_json(run / "eval" / name / "results.json")["success_rate"] for name in ("before", "after")}
    model = run / "latest" / "merged"
    return rates | {"blank": ablated(model, True, False), "swapped": ablated(model, False, True), "seconds": seconds}


def main(folder: Path) -> None:
    results = Results(folder)
    print("| Algorithm | Seed | Before | After | Gain | Images blanked | Another instruction | Time |")
    print("|---|---|---|---|---|---|---|---|")
    for algo in ("ppo", "grpo"):
        for seed in range(3):
            row = results.get(f"{algo}-{seed}", partial(measure, folder / f"{algo}-{seed}", algo, seed))
            cells = [f"{row[key]:.1%}" for key in ("before", "after", "blank", "swapped")]
            cells.insert(2, f"{100 * (row['after'] - row['before']):.1f}")
            print(f"| {algo.upper()} | {seed} | {' | '.join(cells)} | {row['seconds']:.0f} s |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-quickstart"))
