"""Which episodes an iteration trains on. They follow from the seed and the iteration, so resuming needs no more."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vla_rl.runtime.random_streams import Stream
from vla_rl.sim.mixture import members_of
from vla_rl.sim.protocol import Episode, Suite


@dataclass(frozen=True)
class EpisodeSchedule:
    suite: Suite
    tasks: list[int]
    seed: int
    episodes_per_iteration: int
    group_size: int = 1  # episodes that share a start
    max_steps: int | None = None  # replaces each task's own limit
    init_states: int | None = None  # train on evaluation states: this many, where a suite has no end to them
    weights: tuple[float, ...] | None = None  # of the suites of a mixture. None: their numbers of tasks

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
        tasks = self._tasks_of_turns(first_turn, first_turn + groups)
        tasks.sort()  # so that a worker has few scenes open at once
        return [
            self._episode(task, seed, sample)
            for task, seed in zip(tasks, seeds, strict=True)
            for sample in range(self.group_size)
        ]

    def _tasks_of_turns(self, start: int, stop: int) -> list[int]:
        """The suites share the turns by their weights, and within each suite the tasks take turns."""
        weights = np.array(self.weights or [len(tasks) for tasks in self._tasks_by_suite], float)
        spans = zip(self._tasks_by_suite, _apportion(start, weights), _apportion(stop, weights), strict=True)
        return [tasks[turn % len(tasks)] for tasks, first, last in spans for turn in range(first, last)]

    @cached_property
    def _tasks_by_suite(self) -> list[list[int]]:
        """A benchmark lists thousands of variants by kind, so they are shuffled."""
        rng = np.random.default_rng([self.seed, Stream.VARIANT_ORDER])
        tasks_by_suite = []
        for member in members_of(self.suite):
            tasks = [task for task in self.tasks if self.suite.locate(task)[0] is member]
            tasks_by_suite.append(rng.permutation(tasks).tolist() if member.benchmark else tasks)
        return tasks_by_suite

    def _episode(self, task: int, seed: int, sample: int) -> Episode:
        suite, _ = self.suite.locate(task)
        init_state = seed % (suite.init_states or self.init_states) if self.init_states else None
        return Episode(task, seed, self._step_limit(task), init_state, sample=sample, settle_steps=suite.settle_steps)

    def _step_limit(self, task: int) -> int:
        return self.max_steps or self.suite.tasks[task].max_steps


def _apportion(turns: int, weights: np.ndarray) -> list[int]:
    """Divide the first so many turns by the Sainte-Laguë method, under which a further turn takes none away."""
    shares = weights / weights.sum()
    counts = np.floor(max(0, turns - len(shares)) * shares + 0.5).astype(int)
    while counts.sum() < turns:
        counts[np.argmin((counts + 0.5) / shares)] += 1
    return counts.tolist()
