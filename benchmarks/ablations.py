"""Evaluating a policy with something taken away, to show that it needs it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from vla_rl import load_policy
from vla_rl.config.schema import Config
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.policies.agent import Agent
from vla_rl.rollout.collector import Collector
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Suite
from vla_rl.sim.registry import configured_suite
from vla_rl.sim.task_selection import select_tasks


def rotate_instructions(suite: Any, tasks: list[int]) -> Suite:
    """Return a copy of the suite in which each of these tasks has the instruction of the one before it."""
    new_tasks = list(suite.tasks)
    for task, previous in zip(tasks, np.roll(tasks, 1), strict=True):
        new_tasks[task] = replace(suite.tasks[task], instruction=suite.tasks[previous].instruction)
    return replace(suite, tasks=tuple(new_tasks))


def reword_instructions(suite: Any, reword: Callable[[str], str]) -> Suite:
    return replace(suite, tasks=tuple(replace(task, instruction=reword(task.instruction)) for task in suite.tasks))


def ablated_success_rate(
    config: Config,
    model: Path,
    blank_images: bool = False,
    wrong_instruction: bool = False,
    reword: Callable[[str], str] | None = None,
) -> float:
    """Evaluate on the recipe's evaluation episodes, greedily, with the renderer that it trains with."""
    policy = load_policy(model)
    suite = configured_suite(config.env)
    tasks = select_tasks(suite, config.env.tasks)
    view = policy.view
    if blank_images:
        view = replace(view, transform=np.zeros_like)
    if wrong_instruction:
        suite = rotate_instructions(suite, tasks)
    if reword:
        suite = reword_instructions(suite, reword)

    instructions = [suite.tasks[task].instruction for task in tasks]
    episodes = evaluation_episodes(config.eval, suite, tasks, suite.protocols[0], config.env.max_steps)
    with WorkerPool(suite, view, PoolSettings.from_config(config)) as pool:
        collector = Collector(pool, Agent(policy), instructions, config.rollout.batch_size)
        trajectories = collector.collect(episodes, temperature=0.0)
    return fmean(trajectory.success for trajectory in trajectories)
