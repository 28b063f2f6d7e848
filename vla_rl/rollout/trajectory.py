"""The record of one played episode."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from vla_rl.sim.progress import EpisodeProgress
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.units import ActionUnits, convert_actions


@dataclass
class Trajectory:
    """What happened in an episode. Its frames are in the `RolloutStorage`."""

    episode: Episode
    ending: Ending | None = None
    steps: int = 0
    chunks: list[np.ndarray] = field(default_factory=list)  # in `action_units`
    values: list[Any] = field(default_factory=list)  # before each chunk: a number, or a list with one for each action
    final_value: float = 0.0  # of the observation at which the step limit cut it off
    action_units: ActionUnits = "robot"  # the policy's
    env_rewards: list[float] = field(default_factory=list)  # the environment's own, for each chunk
    instructions: list[str] = field(default_factory=list)  # before each chunk, and at the end
    infos: list[dict[str, Any]] = field(default_factory=list)  # likewise, until the episode has been rewarded
    progress: EpisodeProgress = field(default_factory=EpisodeProgress)

    @property
    def success(self) -> bool:
        return self.ending is Ending.SUCCESS

    @property
    def actions(self) -> np.ndarray:
        """The actions that ran, as [steps, action size]."""
        return np.concatenate(self.chunks)[: self.steps]

    @property
    def values_by_step(self) -> dict[int, float]:
        """The critic's value at the start of each chunk, or of each action where it gives those."""
        values: dict[int, float] = {}
        first_step = 0
        for chunk, value in zip(self.chunks, self.values, strict=False):
            values |= dict(enumerate(value if isinstance(value, list) else [value], start=first_step))
            first_step += len(chunk)
        return {step: value for step, value in values.items() if step < self.steps}

    def in_units(self, units: ActionUnits, robot: RobotSpec) -> Self:
        """Return the same episode with its actions in other units."""
        chunks = [convert_actions(chunk, self.action_units, units, robot) for chunk in self.chunks]
        return replace(self, chunks=chunks, action_units=units)
