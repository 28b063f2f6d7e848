"""A user's own reward function, and the episode as it sees it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.plugins import describe_failure, load_plugin, parse_arguments
from vla_rl.sim.arrays import to_host
from vla_rl.sim.protocol import Ending


@dataclass(frozen=True)
class Rollout:
    """A finished episode of n chunks. There is an observation before each chunk, and one at the end."""

    task: str
    instruction: str  # at the start
    ending: Ending
    actions: np.ndarray  # [steps, action size]: those that ran, as `make_env` takes them
    states: np.ndarray  # [n + 1, state size]
    images: np.ndarray  # uint8 [n + 1, cameras, height, width, 3], as the policy saw them; read-only
    robot_actions: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # `actions`, in the robot's units
    env_rewards: np.ndarray = field(default_factory=lambda: np.empty(0))  # [n]: the environment's own, for each chunk
    infos: tuple[dict[str, Any], ...] = ()  # n + 1: the environment's `info` at each observation
    instructions: tuple[str, ...] = ()  # n + 1

    @property
    def info(self) -> dict[str, Any]:
        """The environment's `info` at the end."""
        return self.infos[-1]

    @property
    def success(self) -> bool:
        return self.ending is Ending.SUCCESS


class RewardOutput(NamedTuple):
    reward: np.ndarray  # [] for the episode, or [n] for its chunks
    extras: dict[str, float]


class RewardFunction:
    """Calls `function(rollout, **arguments)`, which returns a reward, or a dict with `reward` and numbers to log."""

    def __init__(self, settings: schema.Reward) -> None:
        assert settings.function
        self._name = settings.function
        with _restoring_torch_settings():
            self._function = load_plugin(settings.function, "reward.function")
        signature = inspect.signature(self._function)
        self._arguments = parse_arguments(self._function, settings.arguments)
        try:
            signature.bind(None, **self._arguments)
        except TypeError as error:
            raise UserError(f"{self._name}{signature} does not fit a rollout and reward.arguments: {error}.") from None

    def __call__(self, rollout: Rollout) -> RewardOutput:
        ending = f"{rollout.ending.value} after {len(rollout.actions)} steps"
        where = f"{self._name}, on an episode of {rollout.task} ({ending}),"
        images = rollout.images.copy()  # training reads these, and torch writes even to a read-only array
        images.flags.writeable = False
        try:
            with _restoring_torch_settings():
                returned = self._function(replace(rollout, images=images), **self._arguments)
        except (Exception, SystemExit) as error:
            raise UserError(f"{where} raised an exception.\n{describe_failure(error)}") from None
        chunks = len(rollout.states) - 1
        output = _parse_output(returned, chunks)
        if output is None:
            raise UserError(
                f"{where} returned {returned!r:.200}. It should return a finite number, or one for each of the "
                f"{chunks} chunks, or a dict with that under 'reward' and other finite numbers."
            )
        return output


@contextmanager
def _restoring_torch_settings() -> Iterator[None]:
    """A user's file may switch off gradients, or change the default dtype, for the whole process."""
    dtype = torch.get_default_dtype()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_default_dtype(dtype)


def _on_host(value: Any) -> Any:
    """A function that calls a network returns tensors, which may need a gradient or be on a GPU."""
    return [to_host(item) for item in value] if isinstance(value, list | tuple) else to_host(value)


def _parse_output(returned: Any, chunks: int) -> RewardOutput | None:
    """Return None for anything but finite numbers of the right shape."""
    values = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    try:
        reward = np.array(_on_host(values.pop("reward")), np.float32)
        extras = {str(key): float(np.asarray(_on_host(value)).item()) for key, value in values.items()}
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    finite = np.isfinite(reward).all() and np.isfinite(list(extras.values())).all()
    return RewardOutput(reward, extras) if finite and reward.shape in ((), (chunks,)) else None
