"""Which episodes an iteration trains on. They follow from the seed and the iteration, so resuming needs no more."""

from dataclasses import dataclass

import numpy as np

from vla_rl.runtime.random_streams import Stream
from vla_rl.sim.protocol import Episode, Suite


@dataclass(frozen=True)
class EpisodeSchedule:
    suite: Suite
    tasks: list[int]
    seed: int
    episodes_per_iteration: int
    group_size: int = 1  # episodes that share a start
    max_steps: int | None = None  # replaces each task's own limit
    init_states: int | None = None  # train on this many evaluation states, and not on drawn starts

    @property
    def longest_episode(self) -> int:
        return max(self._step_limit(task) for task in self.tasks)

    def episodes(self, iteration: int, refill: int = 0, groups: int | None = None) -> list[Episode]:
        """Return an iteration's episodes, or some `groups` for a refill. Tasks take turns, a group at a time."""
        if groups is None:
            groups = self.episodes_per_iteration // self.group_size
        rng = np.random.default_rng([self.seed, iteration, Stream.EPISODES, refill])
        seeds = rng.integers(2**32, size=groups).tolist()
        first_turn = (iteration - 1) * groups + refill
        tasks = [self.tasks[(first_turn + group) % len(self.tasks)] for group in range(groups)]
        tasks.sort()  # so that a worker has few scenes open at once
        return [
            Episode(
                task,
                seed,
                self._step_limit(task),
                init_state=seed % self.init_states if self.init_states else None,
                sample=sample,
                settle_steps=self.suite.settle_steps,
            )
            for task, seed in zip(tasks, seeds, strict=True)
            for sample in range(self.group_size)
        ]

    def _step_limit(self, task: int) -> int:
        return self.max_steps or self.suite.tasks[task].max_steps
