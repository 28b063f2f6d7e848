"""What lies between a robot's states and actions and those that a checkpoint's statistics describe."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.policies.openpi import aloha
from vla_rl.policies.openpi.presets import Pi0Settings
from vla_rl.sim.robot import LIBERO_ROBOT


@dataclass(frozen=True)
class Transforms:
    """ALOHA's conversion comes first, and then the deltas. Chunks are [B, horizon, size], and states [B, size]."""

    adapt_to_pi: bool = False
    delta_columns: tuple[int, ...] = ()  # measured from the same columns of the state at the chunk's start
    gripper: aloha.Gripper = aloha.OPENPI_GRIPPER

    @classmethod
    def of(cls, settings: Pi0Settings, action_size: int, state_size: int) -> Self:
        """Return the transforms that the settings ask for, and refuse those that do not fit the robot's sizes."""
        if settings.adapt_to_pi and not action_size == state_size == aloha.SIZE:
            raise UserError(
                f"policy.adapt_to_pi converts ALOHA's {aloha.SIZE} action and state values, but this robot has "
                f"{action_size} and {state_size}. Choose another policy.preset, or set policy.adapt_to_pi=false."
            )
        if not settings.delta_actions:
            return cls(settings.adapt_to_pi, gripper=settings.aloha_gripper)

        columns = settings.delta_columns
        if columns is None:
            columns = LIBERO_ROBOT.delta_columns[:action_size]
        if any(column >= min(action_size, state_size) for column in columns):
            raise UserError(
                f"policy.delta_actions adds the state to the action columns {list(columns)}, but this robot has "
                f"{action_size} action and {state_size} state values. "
                "Set policy.delta_columns, or policy.delta_actions=false."
            )
        return cls(settings.adapt_to_pi, tuple(sorted(set(columns))), settings.aloha_gripper)

    def state_to_model(self, state: Tensor) -> Tensor:
        return aloha.state_to_pi(state, self.gripper) if self.adapt_to_pi else state

    def actions_to_model(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Turn demonstrated chunks into training targets. `state` is the robot's."""
        if self.adapt_to_pi:
            chunks = aloha.actions_to_pi(chunks, self.gripper)
        return chunks - self._offset(state, chunks.shape[-1])

    def actions_to_robot(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Undo `actions_to_model`."""
        chunks = chunks + self._offset(state, chunks.shape[-1])
        return aloha.actions_from_pi(chunks, self.gripper) if self.adapt_to_pi else chunks

    def _offset(self, state: np.ndarray, action_size: int) -> np.ndarray:
        offset = np.zeros((len(state), 1, action_size))
        if self.delta_columns:
            columns = list(self.delta_columns)
            model_state = self.state_to_model(torch.tensor(state)).numpy()
            offset[:, 0, columns] = model_state[:, columns]
        return offset
