"""A run that needs no checkpoint, simulator or assets: published networks with random weights, on random frames."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from benchmarks.networks import RandomNetworks, stand_in_tokenize
from vla_rl.config.schema import Config
from vla_rl.policies.base import Policy
from vla_rl.run_spec import RunSpec
from vla_rl.runtime.devices import choose_device
from vla_rl.sim.pool.base import Command, EnvPool, PooledSuite, PoolSettings, StepResult
from vla_rl.sim.protocol import Ending, Episode, Task, View
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot

_INSTRUCTIONS = (
    "put the white mug on the plate and put the chocolate pudding to the right of the plate",
    "turn on the stove and put the moka pot on it",
)
PROMPT_TOKENS = max(len(stand_in_tokenize(instruction)) for instruction in _INSTRUCTIONS)
_FRAMES = 37  # that a pool draws once and shows in turn


@dataclass
class _Slot:
    episode: Episode
    succeeds: bool
    steps: int = 0


class SyntheticPool(EnvPool):
    """Answers at once, in this process. Every episode lasts to its step limit, and every second one succeeds there.

    So each group has mixed outcomes. The others are lost and not cut off, since the inference that values a last
    observation would weigh far more in a short episode than in a real one.
    """

    def __init__(self, suite: PooledSuite, view: View, capacity: int) -> None:
        super().__init__(suite, view, capacity)
        self._rng = np.random.default_rng(0)
        self._frames = self._rng.integers(256, size=(_FRAMES, *view.shape(suite.robot)), dtype=np.uint8)
        self._slots: dict[int, _Slot] = {}
        self._results: list[StepResult] = []
        self._episodes_started = 0

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        for slot, command in commands:
            if isinstance(command, Episode):
                self._slots[slot] = _Slot(command, succeeds=self._episodes_started % 2 == 0)
                self._episodes_started += 1
            else:
                self._slots[slot].steps += len(command)
            self._results.append(self._observe(slot))

    def ready(self, block: bool = True) -> list[StepResult]:
        results = self._results
        self._results = []
        return results

    def close(self) -> None:
        pass

    def _observe(self, slot: int) -> StepResult:
        running = self._slots[slot]
        ending = None
        if running.steps >= running.episode.max_steps:
            ending = Ending.SUCCESS if running.succeeds else Ending.LOST
        return StepResult(
            slot=slot,
            steps=min(running.steps, running.episode.max_steps),
            ending=ending,
            images=self._frames[self._rng.integers(_FRAMES)],
            state=self._rng.uniform(-1, 1, self.suite.robot.state_size),
            # Real batches hold padded prompts, and the mask for those decides which attention kernel runs.
            instruction=_INSTRUCTIONS[slot % len(_INSTRUCTIONS)],
            reward=float(ending is Ending.SUCCESS),
            info={},
        )


class SyntheticSuite(PooledSuite):
    name = "synthetic"
    uses_opengl = False

    def __init__(self, robot: RobotSpec, max_steps: int) -> None:
        self.robot = robot
        self.tasks = tuple(Task(f"task {number}", text, max_steps) for number, text in enumerate(_INSTRUCTIONS))

    def open_pool(self, view: View, settings: PoolSettings) -> EnvPool:
        return SyntheticPool(self, view, settings.workers * settings.episodes_per_worker)


@dataclass(frozen=True)
class SyntheticRunSpec(RunSpec):
    """A `Trainer` takes it like any other. It has no base checkpoint, so nothing can be exported."""

    depth: int | None = None  # of each part of a network; None is the published one

    @classmethod
    def of(cls, config: Config, chunks: int, depth: int | None = None) -> Self:
        """Make the run of a recipe, with episodes of so many chunks and a robot that fits its policy."""
        policy = shallow_policy(config)
        robot = assumed_robot(policy.action_size, policy.state_size or LIBERO_ROBOT.state_size)
        max_steps = chunks * policy.chunk
        suite = SyntheticSuite(replace(robot, cameras=policy.view.cameras), max_steps)
        tasks = list(range(len(suite.tasks)))
        no_base: Any = None
        return cls(config.changed("rollout", max_steps=max_steps), no_base, suite, tasks, depth=depth)

    def load_policy(self) -> Policy:
        device = choose_device(self.config.run.device)
        return RandomNetworks(self.config.policy, device, self.depth, shared=False).load_policy()

    def load_network(self, path: str, key: str) -> Policy:
        return self.load_policy()


def shallow_policy(config: Config) -> Policy:
    """Return a recipe's policy on the meta device, one layer deep, for reading its cameras and sizes."""
    return RandomNetworks(config.policy, choose_device("cpu"), depth=1).load_policy()
