"""The collector on the quickstart's tasks, against the bare cost of the same physics, frames and inference.

python -m benchmarks.collector [FOLDER]
"""

import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.bare import replay_and_render
from benchmarks.common import Results, cores, imitation_start
from vla_rl.config.recipes import load_config
from vla_rl.doctor.footprint import act, example_inputs
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.tuning import make_agent
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.rollouts import Plan
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.runtime.devices import choose_device, torch_threads
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.protocol import Ending
from vla_rl.sim.registry import configured_suite, select_tasks

ROUNDS = 9


def measure(folder: Path) -> dict[str, list[float]]:
    """The limit is CPU time over cores, for replaying the episodes beside as many rows of inference in full batches."""
    workers, device = cores(), choose_device("auto")
    settings = {"env.workers": workers, "rollout.episodes": 96 * workers, "rollout.batch_size": 16 * workers}
    suite = configured_suite((config := load_config("quickstart", settings)).env)
    plan = Plan(config, Checkpoint.find(imitation_start(folder)), suite, select_tasks(suite, config.env.tasks))
    (agent := make_agent(plan.policy(), config)).read_weights(device)
    size, chunk, found = config.rollout.batch_size, agent.policy.chunk, {"collector": [], "limit": []}
    with plan.pool(agent.policy, Ranks()) as pool:
        collector = Collector(pool, agent, plan.tasks, size)
        collector.collect(plan.episodes(0), 1.0)
        for number in range(1, 1 + ROUNDS):
            episodes, started = plan.episodes(number), time.perf_counter()
            steps = RolloutStorage(list(range(len(episodes))), plan.max_steps // chunk, math.inf, folder)
            played = collector.collect(episodes, 1.0, steps)
            found["collector"].append(time.perf_counter() - started)

            with ThreadPoolExecutor(1) as beside:
                shares = [[(one.episode, one.chunks) for one in played[first::workers]] for first in range(workers)]
                replays = beside.submit(sum, pool.map(replay_and_render, shares))
                rows = sum(len(one.chunks) + (one.ending is Ending.TIME_LIMIT) for one in played)
                inputs, started = example_inputs(agent, size, 5), time.thread_time()
                with torch_threads(1):
                    for _ in range(round(rows / size)):
                        act(agent, inputs.to(device))[1].cpu()
                inferring = time.thread_time() - started
            shared = (replays.result() + inferring) / workers
            found["limit"].append(shared if device.type == "cpu" else max(shared, inferring))
    return found


def main(folder: Path) -> None:
    found = Results(folder).get("tabletop", partial(measure, folder))
    shares = [limit / ours for ours, limit in zip(found["collector"], found["limit"], strict=True)]
    print(f"The collector reaches {median(shares):.0%} of the limit ({min(shares):.0%} to {max(shares):.0%}).")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-collector"))
