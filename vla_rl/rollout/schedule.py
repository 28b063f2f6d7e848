"""Which episodes an iteration trains on. They follow from the seed and the iteration, so resuming needs no more."""

import numpy as np

from vla_rl.config.schema import Config
from vla_rl.sim.protocol import Episode, Suite


def training_episodes(
    config: Config, suite: Suite, tasks: list[int], iteration: int, refill: int = 0, groups: int | None = None
) -> list[Episode]:
    """Tasks take turns, and a group's episodes are consecutive."""
    group_size = config.algo.group_size if config.algo.grouped else 1
    groups = groups or config.rollout.episodes // group_size
    seeds = np.random.default_rng([config.run.seed, iteration, 1, refill]).integers(2**32, size=groups).tolist()
    # Sorted by task, so that a worker has few scenes open at once.
    turns = sorted(tasks[((iteration - 1) * groups + refill + group) % len(tasks)] for group in range(groups))
    states = (suite.init_states or config.eval.episodes) if config.rollout.starts == "evaluation" else None
    return [
        Episode(
            task,
            seed,
            step_limit(config, suite, [task]),
            init_state=seed % states if states else None,
            sample=sample,
            settle_steps=suite.settle_steps,
        )
        for task, seed in zip(turns, seeds, strict=True)
        for sample in range(group_size)
    ]


def step_limit(config: Config, suite: Suite, tasks: list[int]) -> int:
    """Of any training episode of these tasks."""
    return config.rollout.max_steps or config.env.max_steps or max(suite.tasks[task].max_steps for task in tasks)
