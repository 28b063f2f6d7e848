"""Runs on the quickstart's tasks from a given start, one to a core, without the command's other stages."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.common import Results, cores
from vla_rl import load_policy
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config.recipes import load_config
from vla_rl.config.schema import Config
from vla_rl.display import Silent
from vla_rl.evaluation.protocols import Protocol, evaluation_episodes
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.rewards import success_reward
from vla_rl.rollout.collector import Collector
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.registry import find_suite, select_tasks
from vla_rl.train import reinforce

SUITE = find_suite("tabletop")
ONE_CORE = {"env.workers": 1, "env.episodes_per_worker": 64, "run.patience": None, "log.tensorboard": False}


def configure(recipe: str, settings: Mapping[str, object]) -> Config:
    torch.set_num_threads(1)
    return load_config(recipe, ONE_CORE | {"run.save_every": 1000} | settings)


def train_until(config: Config, run: Path, iteration: int) -> int:
    """Resumes. Returns the simulator steps so far."""
    run.mkdir(exist_ok=True)
    base, tasks = Checkpoint.find(config.policy.path), select_tasks(SUITE, config.env.tasks)
    reinforce(config.changed("run", iterations=iteration), run, base, SUITE, tasks, success_reward, Ranks(), Silent())
    return sum(line["env_steps"] for line in read_metrics(run))


def success(config: Config, model: Path, needed: float = 0.0) -> float:
    """Greedy, on the 300 held-out episodes. It gives up, returning NaN, once it is 10 points short of `needed`."""
    policy, tasks = load_policy(model, device=config.run.device), select_tasks(SUITE, config.env.tasks)
    episodes, won = evaluation_episodes(config, SUITE, tasks, Protocol("standard")), []
    with WorkerPool(SUITE, policy.view, 1, 60) as pool:
        collector = Collector(pool, Agent(policy), tasks, 30)
        for first in range(5):
            won += [one.success for one in collector.collect(episodes[first::5], 0.0)]
            if fmean(won) < needed - 0.1:
                return float("nan")
    return fmean(won)


def measure_all(results: Results, jobs: Mapping[str, Callable[[], dict]]) -> Iterator[dict]:
    """In order, as they finish."""
    with ProcessPoolExecutor(cores(), get_context("spawn")) as processes, ThreadPoolExecutor(cores()) as threads:

        def run(job: Callable[[], dict]) -> dict:
            return processes.submit(job).result()

        yield from threads.map(lambda name: results.get(name, partial(run, jobs[name])), jobs)
