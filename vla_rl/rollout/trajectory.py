"""The record of one played episode."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl.sim.protocol import Ending, Episode


@dataclass
class Trajectory:
    """What happened in an episode. Its frames are in the `RolloutStorage`."""

    episode: Episode
    ending: Ending | None = None
    steps: int = 0
    chunks: list[np.ndarray] = field(default_factory=list)  # as sent to the simulator
    values: list[Any] = field(default_factory=list)  # before each chunk: a number, or a list with one for each action
    final_value: float = 0.0  # of the observation at which the step limit cut it off

    @property
    def success(self) -> bool:
        return self.ending is Ending.SUCCESS

    @property
    def actions(self) -> np.ndarray:
        """The actions that ran, as [steps, action size]."""
        return np.concatenate(self.chunks)[: self.steps]
