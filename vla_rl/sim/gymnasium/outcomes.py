"""Reading what a gymnasium environment's `reset` and `step` return, and whether it says that the task is done."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.checks import EnvWarning, read_flag
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.protocol import Ending

OLD_API_ADVICE = "Port it to gymnasium, or wrap it in shimmy's GymV21CompatibilityV0."
_SUCCESS_KEYS = ("success", "is_success.task", "is_success")  # the second is robomimic's
_WITHOUT_SUCCESS_KEY = {  # by `env.success_rule`
    "sparse_reward": "Without it, an episode is a failure unless it terminates with its only positive reward. Name "
    "another key of `info` in env.success_key or, if terminating with any positive reward means success, set "
    "env.success_rule=terminal_reward.",
    "terminal_reward": "Without it, terminating with a positive reward is a success. Check env.success_key.",
    "info": "Without it, every episode is a failure. Check env.success_key.",
}


def unpack_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise UserError(
            f"Its reset should return (observation, info), as gymnasium's do, and not gym's. {OLD_API_ADVICE}"
        )
    return result[0], result[1] or {}


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise UserError(f"Its step should return (observation, reward, terminated, truncated, info). {OLD_API_ADVICE}")
    observation, reward, terminated, truncated, info = result
    if not isinstance(info, Mapping):
        raise UserError(f"The `info` of its step is {info!r:.60}. It should be a dict.")
    return observation, reward, terminated, truncated, info


def find_entry(info: Mapping[str, Any], key: str) -> tuple[Any, Any]:
    """Return the value at a key, whose dots may lead into nested dicts, and the mask that a batch has beside it."""
    outer_key, _, inner_key = key.partition(".")
    if key not in info and inner_key and isinstance(info.get(outer_key), Mapping):
        return find_entry(info[outer_key], inner_key)
    return info.get(key), info.get(f"_{key}")


class SuccessReader:
    """Takes the environment's word for success. Without that word, `env.success_rule` reads the rewards."""

    def __init__(self, options: RobotOptions) -> None:
        self._rule = options.success_rule
        self._keys = (options.success_key,) if options.success_key else _SUCCESS_KEYS
        self._needs_warning = self._rule == "sparse_reward" or bool(options.success_key)

    def stated_keys(self, info: Mapping[str, Any]) -> list[str]:
        """Return the keys under which this `info` states success. The first decides."""
        values = {key: find_entry(info, key)[0] for key in self._keys}
        keys = [key for key, value in values.items() if value is not None]
        if "is_success.task" in keys:
            keys = [key for key in keys if key != "is_success"]
        if keys:
            self._needs_warning = False
        return keys

    def succeeds_by_reward(self, reward: Any, terminated: Any, was_rewarded: Any) -> Any:
        """Apply the rule to one environment or to a batch. `was_rewarded`: an earlier step had a positive reward.

        An environment that pays on the way, as for staying upright, also pays for the step in which it falls.
        """
        ends_with_reward = terminated & (reward > 0)
        if self._rule == "sparse_reward":
            return ends_with_reward & (was_rewarded ^ True)  # `~` would not negate a plain bool
        return ends_with_reward & (self._rule == "terminal_reward")

    def read_ending(
        self, reward: float, terminated: Any, truncated: Any, info: Mapping[str, Any], was_rewarded: bool
    ) -> Ending | None:
        """Return how a step of a single environment ended the episode, if it did."""
        terminated = read_flag(terminated, "`terminated`")
        truncated = read_flag(truncated, "`truncated`")
        keys = self.stated_keys(info)
        if keys:
            value, _ = find_entry(info, keys[0])
            succeeded = read_flag(value, f"info['{keys[0]}']")
            self._warn_of_rival(succeeded, keys, info)
        else:
            succeeded = self.succeeds_by_reward(reward, terminated, was_rewarded)

        if succeeded:
            return Ending.SUCCESS
        if terminated:
            return Ending.LOST
        return Ending.TIME_LIMIT if truncated else None

    def _warn_of_rival(self, succeeded: bool, keys: list[str], info: Mapping[str, Any]) -> None:
        for key in keys[1:]:
            value, _ = find_entry(info, key)
            if np.isscalar(value) and value == (not succeeded):
                message = (
                    f"info['{keys[0]}'] and info['{key}'] disagree. The first counts, unless env.success_key is set."
                )
                warnings.warn(message, EnvWarning, stacklevel=1)

    def note_episode_end(self) -> None:
        """Warn, once, if the environment has yet to say anything of success."""
        if self._needs_warning:
            self._needs_warning = False
            missing = f"An episode ended, and the environment has given no info['{self._keys[0]}']."
            warnings.warn(f"{missing} {_WITHOUT_SUCCESS_KEY[self._rule]}", EnvWarning, stacklevel=1)
