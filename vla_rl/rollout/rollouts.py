"""Where a rank's training episodes come from: its own pool, here, or the actors of `cluster.rollouts`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from vla_rl.config import schema
from vla_rl.policies.agent import Agent
from vla_rl.policies.task_statistics import TaskStatistics
from vla_rl.rollout.collector import Collector, Progress
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.pool.base import EnvPool, PoolSettings, Usage
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Episode, Suite


@dataclass(frozen=True)
class RolloutSpec:
    """What a process needs, besides an agent, to collect training episodes."""

    suite: Suite
    instructions: list[str]
    pool: PoolSettings
    settings: schema.Rollout
    prefix_bytes: float  # of the frozen prefix's output that each episode may store
    statistics: TaskStatistics

    def open_collector(self, agent: Agent, ranks: Ranks) -> tuple[Collector, EnvPool]:
        """Return a collector, and its pool for the caller to close."""
        pool = open_pool(self.suite, agent.policy.view, replace(self.pool, start_worker=ranks.start_worker))
        batch_size = self.settings.batch_size
        return Collector(pool, agent, self.instructions, batch_size, self.prefix_bytes, self.statistics), pool


class Rollouts(Protocol):
    """Every rank makes the same calls, with all ranks' episodes."""

    def sync_weights(self, version: int) -> None:
        """Give the learner's weights to whoever acts. Their version is the number of iterations done."""

    def prefetch(self, episodes: list[Episode]) -> None:
        """Announce episodes that will be collected. They may be run from now on."""

    def collect(self, episodes: list[Episode], storage: RolloutStorage, progress: Progress) -> list[Trajectory]:
        """Return this rank's shard of the episodes, and write their rows to `storage`."""

    def finish_iteration(self) -> Usage:
        """Give the learner its memory back, and return what the iteration's episodes cost."""

    def evaluate(
        self, episodes: list[Episode], temperature: float, version: int, progress: Progress
    ) -> list[Trajectory]:
        """Between iterations, play this rank's shard with the learner's weights. Nothing is stored for training."""

    def close(self) -> None: ...


class LocalRollouts:
    """Collects in the learner's own process. `actor` has the learner's weights only inside `gather_weights()`."""

    def __init__(
        self, spec: RolloutSpec, actor: Agent, gather_weights: Callable[[], AbstractContextManager[None]], ranks: Ranks
    ) -> None:
        self._temperature = spec.settings.temperature
        self._gather_weights = gather_weights
        self._ranks = ranks
        self._version = 0
        self._gathered = ExitStack()
        self._collector, self._pool = spec.open_collector(actor, ranks)

    def sync_weights(self, version: int) -> None:
        self._version = version
        torch.cuda.empty_cache()  # the update's spare blocks are room that the simulators need for new scenes
        self._gathered.enter_context(self._gather_weights())

    def prefetch(self, episodes: list[Episode]) -> None:
        """Do nothing: this process cannot collect while it updates."""

    def collect(self, episodes: list[Episode], storage: RolloutStorage, progress: Progress) -> list[Trajectory]:
        shard = self._ranks.shard(episodes)
        return self._collector.collect(
            shard, self._temperature, storage, progress, refresh_weights=lambda: self._version
        )

    def finish_iteration(self) -> Usage:
        self._gathered.close()
        return self._collector.pop_usage()

    def evaluate(
        self, episodes: list[Episode], temperature: float, version: int, progress: Progress
    ) -> list[Trajectory]:
        self.sync_weights(version)
        trajectories = self._collector.collect(self._ranks.shard(episodes), temperature, progress=progress)
        self.finish_iteration()  # so that its cost is not counted as the next iteration's
        return trajectories

    def close(self) -> None:
        self._pool.close()
