"""Recording a dataset, from the scripted expert or from a policy."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.config.schema import Config
from vla_rl.demos.hdf5 import write_task
from vla_rl.demos.lerobot_writer import LeRobotWriter
from vla_rl.demos.performing import TRIES, demonstrate, drawn_episode, replay
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import new_folder, require_new, safe_name
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.ranks import choose_device
from vla_rl.rollout.collector import Collector
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import Ending, Episode, Suite, View
from vla_rl.sim.suites import configured_suite, select_tasks


def collect(config: Config, out: Path, display: Display) -> None:
    """Write `demos.episodes` episodes of each task."""
    suite = configured_suite(config.env)
    tasks, wanted, successes = select_tasks(suite, config.env.tasks), config.demos.episodes, 0
    require_new(out)
    jobs: dict[int, list[Any]]
    if config.demos.source == "expert":
        suite.expert()  # raises now if there is none
        jobs = {task: [(task, config.run.seed, index) for index in range(wanted)] for task in tasks}
        size, perform = config.compact.image_size, partial(demonstrate, suite, config)
    else:
        (jobs, size), perform = _run_policy(config, suite, tasks, display), partial(replay, suite, config)
    view = View(config.compact.cameras, config.demos.image_size or size)
    with new_folder(out) as folder, WorkerPool(suite, view, config.env.workers, faults=config.faults) as pool:
        writer = LeRobotWriter(folder) if config.demos.format == "lerobot" else None
        for position, task in enumerate(tasks):
            recorded = []
            for demonstration in pool.map(perform, jobs[task]):
                recorded.append(demonstration)
                display.progress("Recording", position * wanted + len(recorded), len(tasks) * wanted)
            successes += sum(one.success for one in recorded)
            if writer:
                writer.add(recorded)
            else:
                write_task(folder / f"{task:02d}_{safe_name(suite.tasks[task].name)}_demo.hdf5", recorded)
        if writer:
            writer.finish()
    display.say(f"Collected {len(tasks) * wanted} episodes, {successes} of them successes, in {out}")


def _run_policy(
    config: Config, suite: Suite, tasks: list[int], display: Display
) -> tuple[dict[int, list[tuple[Episode, np.ndarray]]], int]:
    """Each task's episodes with their actions, and the size that the policy has its images rendered at."""
    if config.policy.path is None:
        raise UserError("demos.source=policy needs a checkpoint. Set policy.path.")
    policy = Checkpoint.find(config.policy.path).load(config.policy, suite.name, choose_device(config.run.device))
    policy.check_fits(suite.name, suite.action_size, suite.state_size)
    policy.truncate(config.rollout.top_k, config.rollout.top_p)
    wanted, rng, env = config.demos.episodes, np.random.default_rng([config.run.seed, 6]), config.env
    kept: dict[int, list[tuple[Episode, np.ndarray]]] = {task: [] for task in tasks}
    with WorkerPool(suite, policy.view, env.workers, env.episodes_per_worker, config.faults) as pool:
        collector = Collector(pool, Agent(policy), tasks, config.rollout.batch_size)
        for _ in range(TRIES):
            short = [task for task in tasks if len(kept[task]) < wanted]
            episodes = [drawn_episode(suite, config, task, rng) for task in short for _ in range(wanted)]
            for one in collector.collect(
                episodes, config.rollout.temperature, progress=partial(display.progress, "Acting")
            ):
                if one.success or (config.demos.keep == "all" and one.ending is not Ending.FAULT):
                    kept[one.episode.task].append((one.episode, one.actions))
    for task, found in kept.items():
        if len(found) < wanted:
            raise UserError(
                f"The policy solved '{suite.tasks[task].name}' {len(found)} times in {TRIES * wanted}. "
                "Leave the task out of env.tasks, or set demos.keep=all."
            )
    return {task: found[:wanted] for task, found in kept.items()}, policy.view.size
