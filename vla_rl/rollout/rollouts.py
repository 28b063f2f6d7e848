"""Where a rank's training episodes come from: its own simulators here, or the actors of `cluster.rollouts`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import Steps
from vla_rl.rollout.collector import Collector, Trajectory, Usage
from vla_rl.rollout.schedule import step_limit, training_episodes
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import Episode, Suite

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Plan:
    """What is trained, and on what."""

    config: Config
    base: Checkpoint
    suite: Suite
    tasks: list[int]

    @property
    def max_steps(self) -> int:
        return step_limit(self.config, self.suite, self.tasks)

    @property
    def instructions(self) -> list[str]:
        return [self.suite.tasks[task].instruction for task in self.tasks]

    def episodes(self, iteration: int, refill: int = 0, groups: int | None = None) -> list[Episode]:
        return training_episodes(self.config, self.suite, self.tasks, iteration, refill, groups)

    def policy(self) -> Policy:
        """With its weights still unread."""
        return self.base.outline(self.config.policy, self.suite.name)

    def critic(self) -> Policy | None:
        """A separate critic's network. It is given the policy's inputs, so it has to read them the same way."""
        if not self.config.critic.separate:
            return None
        if self.config.critic.path is None:
            return self.policy()
        critic = Checkpoint.trainable(self.config.critic.path).outline(self.config.policy, self.suite.name)
        policy = self.policy()
        if (critic.view, critic.state_size) != (policy.view, policy.state_size) or any(
            critic.tokenize(text) != policy.tokenize(text) for text in self.instructions
        ):
            raise UserError(f"critic.path, {self.config.critic.path}, takes other images or tokens than the policy.")
        return critic

    def pool(self, policy: Policy, ranks: Ranks) -> WorkerPool:
        env = self.config.env
        return WorkerPool(
            self.suite, policy.view, env.workers, env.episodes_per_worker, self.config.faults, ranks.start_worker
        )


class Rollouts(Protocol):
    """Every rank makes the same calls, with all ranks' episodes."""

    def publish(self, version: int) -> None:
        """The learner's weights are now this version: the number of iterations done."""

    def expect(self, episodes: list[Episode]) -> None:
        """These will be asked for, and may be run from now on."""

    def collect(self, episodes: list[Episode], steps: Steps, progress: Progress) -> list[Trajectory]:
        """This rank's share of them."""

    def rest(self) -> Usage:
        """The iteration has all its episodes, so the learner may have its memory back. Returns what they cost."""

    def close(self) -> None: ...


class OwnRollouts:
    """`actor` has the learner's weights inside `acting`, which lasts from `publish` to `rest`."""

    def __init__(
        self, plan: Plan, actor: Agent, acting: Callable[[], AbstractContextManager[None]], ranks: Ranks
    ) -> None:
        self._acting, self._ranks, self._settings, self._version = acting, ranks, plan.config.rollout, 0
        self._pool, self._awake = plan.pool(actor.policy, ranks), ExitStack()
        self._collector = Collector(self._pool, actor, plan.tasks, self._settings.batch_size)

    def publish(self, version: int) -> None:
        self._version = version
        self._awake.enter_context(self._acting())

    def expect(self, episodes: list[Episode]) -> None:
        pass

    def collect(self, episodes: list[Episode], steps: Steps, progress: Progress) -> list[Trajectory]:
        mine, temperature = self._ranks.share(episodes), self._settings.temperature
        return self._collector.collect(mine, temperature, steps, progress, refresh=lambda: self._version)

    def rest(self) -> Usage:
        self._awake.close()
        return self._collector.usage()

    def close(self) -> None:
        self._pool.close()
