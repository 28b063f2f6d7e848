"""The collector on the quickstart's tasks, against the bare cost of the same physics, frames and inference.

python -m benchmarks.collector [FOLDER]
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import Measurement, Results, core_count, folder_argument, make_base_policy
from benchmarks.replay import Replay, replay_and_render
from vla_rl.config.recipes import load_config
from vla_rl.learner.memory_trace import act, example_inputs
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.run_spec import RunSpec, make_schedule
from vla_rl.runtime.devices import choose_device, torch_threads
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.pool.base import EnvPool
from vla_rl.sim.protocol import Ending
from vla_rl.sim.registry import configured_suite
from vla_rl.sim.task_selection import select_tasks

ROUNDS = 9
PROMPT_TOKENS = 5  # as in "pick up the red block"


def inference_seconds(agent: Agent, trajectories: list[Trajectory], batch_size: int) -> float:
    """Return one thread's CPU time for as many rows of inference as the episodes took, in full batches."""
    rows = sum(len(trajectory.chunks) for trajectory in trajectories)
    # An episode that is cut off takes one more, for the value of its last observation.
    rows += sum(1 for trajectory in trajectories if trajectory.ending is Ending.TIME_LIMIT)
    inputs = example_inputs(agent, batch_size, PROMPT_TOKENS)

    started = time.thread_time()
    with torch_threads(1):
        for _ in range(round(rows / batch_size)):
            _, choice = act(agent, inputs.to(agent.policy.device))
            choice.cpu()  # waits for a GPU
    return time.thread_time() - started


def ideal_seconds(pool: EnvPool, workers: int, agent: Agent, trajectories: list[Trajectory], batch_size: int) -> float:
    """Replay the episodes while inference runs beside them, and return their CPU time divided by the cores."""
    replays = [Replay(trajectory.episode, trajectory.chunks) for trajectory in trajectories]
    shards = [replays[worker::workers] for worker in range(workers)]
    shard_seconds = pool.map(partial(replay_and_render, pool.suite), shards)  # runs once it is iterated
    with ThreadPoolExecutor(1) as background:
        simulation = background.submit(lambda: sum(shard_seconds))
        inference = inference_seconds(agent, trajectories, batch_size)

    seconds_per_core = (simulation.result() + inference) / workers
    if agent.policy.device.type == "cpu":
        return seconds_per_core
    return max(seconds_per_core, inference)  # the cores cannot share a GPU's work


def measure(folder: Path) -> Measurement:
    """Return, for each round, the seconds that the collector took and the limit that it could reach."""
    workers = core_count()
    batch_size = 16 * workers
    settings = {"env.workers": workers, "rollout.episodes": 96 * workers, "rollout.batch_size": batch_size}
    config = load_config("quickstart", settings)
    suite = configured_suite(config.env)
    tasks = select_tasks(suite, config.env.tasks)
    spec = RunSpec(config, Checkpoint.find(make_base_policy(folder)), suite, tasks)
    schedule = make_schedule(config, suite, tasks)

    agent = spec.build_agent()
    agent.read_weights(choose_device("auto"))
    max_chunks = math.ceil(schedule.longest_episode / agent.policy.chunk)

    collector_seconds = []
    limit_seconds = []
    collector, pool = spec.rollout_spec().open_collector(agent, Ranks())
    with pool:
        collector.collect(schedule.episodes(ROUNDS + 1), temperature=1.0)  # warms up
        for iteration in range(1, ROUNDS + 1):
            episodes = schedule.episodes(iteration)
            started = time.perf_counter()
            storage = RolloutStorage(len(episodes), max_chunks, memory_bytes=math.inf, spill_dir=folder)
            storage.add_episodes(list(range(len(episodes))))
            trajectories = collector.collect(episodes, temperature=1.0, storage=storage)
            collector_seconds.append(time.perf_counter() - started)
            limit_seconds.append(ideal_seconds(pool, workers, agent, trajectories, batch_size))
    return {"collector": collector_seconds, "limit": limit_seconds}


def main(folder: Path) -> None:
    seconds = Results(folder).get("tabletop", partial(measure, folder))
    shares = [limit / taken for taken, limit in zip(seconds["collector"], seconds["limit"], strict=True)]
    print(f"The collector reaches {median(shares):.0%} of the limit ({min(shares):.0%} to {max(shares):.0%}).")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-collector"))
