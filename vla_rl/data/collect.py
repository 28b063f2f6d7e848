"""Recording a dataset, from the scripted expert or from a policy."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from vla_rl.config import schema
from vla_rl.data.hdf5 import write_task
from vla_rl.data.lerobot_writer import LeRobotWriter
from vla_rl.data.recorder import TRIES, Recorder
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import new_folder, require_new, safe_name
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.rollout.collector import Collector
from vla_rl.runtime.devices import choose_device
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.registry import configured_suite, select_tasks


@dataclass(frozen=True)
class CollectSettings:
    demos: schema.Demos
    env: schema.Env
    compact: schema.Compact  # its cameras and its image size are those that are recorded
    policy: schema.Policy
    rollout: schema.Rollout  # how a policy samples
    pool: PoolSettings
    seed: int
    device: str

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(
            demos=config.demos,
            env=config.env,
            compact=config.compact,
            policy=config.policy,
            rollout=config.rollout,
            pool=PoolSettings.from_config(config),
            seed=config.run.seed,
            device=config.run.device,
        )


def collect(config: CollectSettings, out: Path, display: Display) -> None:
    """Write `demos.episodes` episodes of each task."""
    suite = configured_suite(config.env)
    tasks, wanted, successes = select_tasks(suite, config.env.tasks), config.demos.episodes, 0
    require_new(out)
    suite.robot.check_cameras(config.compact.cameras)
    recorder = Recorder(
        suite, config.compact.cameras, config.env.max_steps, config.demos.noise, config.demos.keep == "all"
    )
    jobs: dict[int, list[Any]]
    perform: Any
    if config.demos.source == "expert":
        suite.require_expert()
        jobs = {task: [(task, config.seed, index) for index in range(wanted)] for task in tasks}
        size, perform = config.compact.image_size, recorder.record_expert
    else:
        (jobs, size), perform = _run_policy(config, recorder, tasks, display), recorder.record_replay
    view = View(config.compact.cameras, config.demos.image_size or size)
    with new_folder(out) as folder, open_pool(suite, view, replace(config.pool, episodes_per_worker=1)) as pool:
        writer = LeRobotWriter(folder, suite.robot.control_hz) if config.demos.format == "lerobot" else None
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
    config: CollectSettings, recorder: Recorder, tasks: list[int], display: Display
) -> tuple[dict[int, list[tuple[Episode, np.ndarray]]], int]:
    """Each task's episodes with their actions, and the size that the policy has its images rendered at."""
    suite = recorder.suite
    if not suite.capabilities.replay:
        raise UserError(f"Recording a policy replays its episodes, which {suite.name} cannot do.")
    if config.policy.path is None:
        raise UserError("demos.source=policy needs a checkpoint. Set policy.path.")
    policy = Checkpoint.find(config.policy.path).load(config.policy, suite.name, choose_device(config.device))
    policy.check_robot(suite.name, suite.robot)
    policy.truncate(config.rollout.top_k, config.rollout.top_p)
    wanted, rng = config.demos.episodes, np.random.default_rng([config.seed, 6])
    kept: dict[int, list[tuple[Episode, np.ndarray]]] = {task: [] for task in tasks}
    with open_pool(suite, policy.view, config.pool) as pool:
        collector = Collector(
            pool, Agent(policy), [suite.tasks[task].instruction for task in tasks], config.rollout.batch_size
        )
        for _ in range(TRIES):
            short = [task for task in tasks if len(kept[task]) < wanted]
            episodes = [recorder.draw_episode(task, rng) for task in short for _ in range(wanted)]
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
