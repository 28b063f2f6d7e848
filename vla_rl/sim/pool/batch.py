"""What a batched simulator offers to `BatchedPool`: environments of one task that all step together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.arrays import Array, Device
from vla_rl.sim.protocol import Episode


class Transition(NamedTuple):
    """The outcome of one step. Each is [envs], on the batch's device."""

    rewards: Array
    succeeded: Array
    terminated: Array
    truncated: Array


class Reading(NamedTuple):
    """What one environment shows, on the host."""

    frames: list[np.ndarray]  # one for each camera, before the view is applied
    state: np.ndarray
    instruction: str | None  # None: the task's
    info: dict[str, Any]


class Batch(ABC):
    """No environment can pause. One whose episode is over is still stepped, and what it returns is ignored."""

    device: Device  # known once it has been reset
    partial_resets: bool = False  # whether some environments can be reset while the others go on
    seeds_each_start: bool = True  # whether a start depends on its episode alone, and not on the rest of the batch
    renders_on_demand: bool = False  # whether `observation` is costly, and so worth a look at the flags to avoid

    @abstractmethod
    def reset(self, episodes: Mapping[int, Episode]) -> None:
        """Start episodes in the given environments. Without `partial_resets`, all others may be reset too."""

    @abstractmethod
    def upload(self, actions: np.ndarray) -> Array:
        """Convert actions [steps, envs, action size] from the robot's units, and move them to the device."""

    @abstractmethod
    def step(self, actions: Array) -> Transition: ...

    @abstractmethod
    def observation(self) -> dict[str, Array]:
        """Return the arrays [envs, ...] that a policy needs. For an episode that just ended, they show its end."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """Return whatever else `read` needs of this moment, as nested dicts."""

    @abstractmethod
    def read(self, env: int, observation: dict[str, np.ndarray], info: dict[str, Any]) -> Reading:
        """Interpret one environment's row of `observation`, and the whole `info` of that moment, both on the host."""

    @abstractmethod
    def close(self) -> None: ...

    def note_episode_end(self) -> None:  # noqa: B027  (few need it)
        """Called whenever an episode has ended."""

    def expert_actions(self) -> Array:
        """Return a scripted controller's actions [envs, action size], in the robot's units."""
        raise UserError("This environment has no scripted expert.")


def info_row(info: Mapping[str, Any], env: int, num_envs: int) -> dict[str, Any]:
    """Return one environment's part of a batched `info` on the host. As in gymnasium, `_key` says who has `key`."""
    row = {}
    for key, value in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        mask = info.get(f"_{key}")
        if is_mask or (mask is not None and not mask[env]):
            continue
        is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if isinstance(value, Mapping):
            row[key] = info_row(value, env, num_envs)
        elif is_sequence and len(value) == num_envs:
            row[key] = value[env]
        else:
            row[key] = value
    return row
