"""A user's own reward function, and the episode as it sees it."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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


class Verdict(NamedTuple):
    reward: np.ndarray  # [] for the episode, or [n] for its chunks
    extras: dict[str, float]


def _typed(value: Any) -> Any:
    """Recipes and the command line leave numbers as text."""
    if isinstance(value, list | dict):
        return list(map(_typed, value)) if isinstance(value, list) else {k: _typed(v) for k, v in value.items()}
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


class UserFunction:
    """`function(rollout, **arguments)` returns a reward, or a dict with `reward` and any other numbers to log."""

    def __init__(self, settings: schema.Reward) -> None:
        assert settings.function
        self._name, self._function = settings.function, load_plugin(settings.function, "reward.function")
        signature = inspect.signature(self._function)
        texts = [
            n for n, it in signature.parameters.items() if it.annotation in (str, "str") or type(it.default) is str
        ]
        self._arguments = {key: it if key in texts else _typed(it) for key, it in settings.arguments.items()}
        try:
            signature.bind(None, **self._arguments)
        except TypeError as error:
            raise UserError(f"{self._name}{signature} does not fit a rollout and reward.arguments: {error}.") from None

    def __call__(self, rollout: Rollout) -> Verdict:
        how = f"{rollout.ending.value} after {len(rollout.actions)} steps"
        where = f"{self._name}, on an episode of {rollout.task} ({how}),"
        try:
            result = self._function(rollout, **self._arguments)
        except Exception as error:
            raise UserError(f"{where} raised an exception.\n{describe_failure(error)}") from None
        values, chunks = dict(result) if isinstance(result, Mapping) else {"reward": result}, len(rollout.states) - 1
        with suppress(KeyError, TypeError, ValueError):
            verdict = Verdict(np.array(values.pop("reward"), np.float32), {str(k): float(v) for k, v in values.items()})
            finite = np.isfinite(verdict.reward).all() and np.isfinite(list(verdict.extras.values())).all()
            if finite and verdict.reward.shape in ((), (chunks,)):
                return verdict
        raise UserError(
            f"{where} returned {result!r:.200}. It should return a finite number, or one for each of the {chunks} "
            "chunks, or a dict with that under 'reward' and other finite numbers."
        )
