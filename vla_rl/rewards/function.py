"""A user's own reward function, and the episode as it sees it."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_map_only

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.plugins import describe_failure, load_plugin
from vla_rl.sim.protocol import Ending


@dataclass(frozen=True)
class Rollout:
    """A finished episode of n chunks. There is an observation before each chunk, and one at the end."""

    task: str
    instruction: str
    ending: Ending
    actions: np.ndarray  # [steps, action size]: those that ran, as the simulator took them
    states: np.ndarray  # [n + 1, state size]
    images: np.ndarray  # uint8 [n + 1, cameras, height, width, 3], as the policy saw them; read-only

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
        self._function = load_plugin(settings.function, "reward.function")
        signature = inspect.signature(self._function)
        self._arguments = {
            name: value if _takes_text(signature.parameters.get(name)) else tree_map_only(str, _parse_scalar, value)
            for name, value in settings.arguments.items()
        }
        try:
            signature.bind(None, **self._arguments)
        except TypeError as error:
            raise UserError(f"{self._name}{signature} does not fit a rollout and reward.arguments: {error}.") from None

    def __call__(self, rollout: Rollout) -> RewardOutput:
        ending = f"{rollout.ending.value} after {len(rollout.actions)} steps"
        where = f"{self._name}, on an episode of {rollout.task} ({ending}),"
        try:
            returned = self._function(rollout, **self._arguments)
        except Exception as error:
            raise UserError(f"{where} raised an exception.\n{describe_failure(error)}") from None
        chunks = len(rollout.states) - 1
        output = _parse_output(returned, chunks)
        if output is None:
            raise UserError(
                f"{where} returned {returned!r:.200}. It should return a finite number, or one for each of the "
                f"{chunks} chunks, or a dict with that under 'reward' and other finite numbers."
            )
        return output


def _takes_text(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and (parameter.annotation in (str, "str") or type(parameter.default) is str)


def _parse_scalar(text: str) -> int | float | bool | str:
    """Read a number or a boolean, which recipes and the command line leave as text. `1.0` stays a float."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_output(returned: Any, chunks: int) -> RewardOutput | None:
    """Return None for anything but finite numbers of the right shape."""
    values = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    try:
        reward = np.array(values.pop("reward"), np.float32)
        extras = {str(key): float(value) for key, value in values.items()}
    except (KeyError, TypeError, ValueError):
        return None
    finite = np.isfinite(reward).all() and np.isfinite(list(extras.values())).all()
    return RewardOutput(reward, extras) if finite and reward.shape in ((), (chunks,)) else None
