"""The quickstart by PPO and by GRPO for three seeds, and whether the result needs its images and its instruction.

python -m benchmarks.quickstart [FOLDER]
"""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.common import (
    TRAIN_VLA,
    Measurement,
    Results,
    folder_argument,
    print_header,
    print_row,
    read_success_rates,
    run_command,
)
from vla_rl import load_policy
from vla_rl.config.recipes import load_config
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.policies.agent import Agent
from vla_rl.rollout.collector import Collector
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import EvalProtocol, Suite
from vla_rl.sim.registry import find_suite, select_tasks

ALGORITHMS = ("ppo", "grpo")
SEEDS = (0, 1, 2)


def rotate_instructions(suite: Any, tasks: list[int]) -> Suite:
    """Return a copy of the suite in which each of these tasks has the instruction of the one before it."""
    new_tasks = list(suite.tasks)
    for task, previous in zip(tasks, np.roll(tasks, 1), strict=True):
        new_tasks[task] = replace(suite.tasks[task], instruction=suite.tasks[previous].instruction)
    return replace(suite, tasks=tuple(new_tasks))


def ablated_success_rate(model: Path, blank_images: bool = False, wrong_instruction: bool = False) -> float:
    """Evaluate on the quickstart's evaluation episodes, with something taken away from the policy."""
    config = load_config("quickstart")
    policy = load_policy(model)
    suite = find_suite(config.env.suite)
    tasks = select_tasks(suite, config.env.tasks)
    view = policy.view
    if blank_images:
        view = replace(view, transform=np.zeros_like)
    if wrong_instruction:
        suite = rotate_instructions(suite, tasks)

    instructions = [suite.tasks[task].instruction for task in tasks]
    episodes = evaluation_episodes(config.eval, suite, tasks, EvalProtocol("standard"), config.env.max_steps)
    with WorkerPool(suite, view, PoolSettings.from_config(config)) as pool:
        collector = Collector(pool, Agent(policy), instructions, config.rollout.batch_size)
        trajectories = collector.collect(episodes, temperature=0.0)
    return fmean(trajectory.success for trajectory in trajectories)


def measure(run: Path, algorithm: str, seed: int) -> Measurement:
    shutil.rmtree(run, ignore_errors=True)  # a resumed run would not show its whole time
    usage = run_command([TRAIN_VLA, "quickstart", f"algo.name={algorithm}", f"run.seed={seed}", f"run.dir={run}"])
    model = run / "latest/merged"
    return {
        **read_success_rates(run),
        "blank": ablated_success_rate(model, blank_images=True),
        "swapped": ablated_success_rate(model, wrong_instruction=True),
        "seconds": usage["seconds"],
    }


def main(folder: Path) -> None:
    results = Results(folder)
    print_header("Algorithm", "Seed", "Before", "After", "Gain", "Images blanked", "Another instruction", "Time")
    for algorithm in ALGORITHMS:
        for seed in SEEDS:
            name = f"{algorithm}-{seed}"
            row = results.get(name, partial(measure, folder / name, algorithm, seed))
            gain_points = 100 * (row["after"] - row["before"])
            print_row(
                algorithm.upper(),
                seed,
                f"{row['before']:.1%}",
                f"{row['after']:.1%}",
                f"{gain_points:.1f}",
                f"{row['blank']:.1%}",
                f"{row['swapped']:.1%}",
                f"{row['seconds']:.0f} s",
            )


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-quickstart"))
