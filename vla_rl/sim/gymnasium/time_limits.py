"""Raising gymnasium's `TimeLimit` wrappers, so that they do not end an episode before its own step limit.

None is lowered: an episode's steps are counted here too, and one under a wrapper that repeats actions counts more.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vla_rl.sim.gymnasium.wrappers import layers

_LIMIT = "_max_episode_steps"  # TimeLimit has no public way to change it
_ATTRIBUTES = (_LIMIT, "_elapsed_steps")  # by which one is known in another process


class TimeLimits:
    """Those of a single environment."""

    def __init__(self, env: Any) -> None:
        wrappers = [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
        self._own_limits = [(wrapper, getattr(wrapper, _LIMIT)) for wrapper in wrappers]

    def allow(self, steps: int) -> None:
        """An episode whose limit is the outermost wrapper's runs as in gymnasium, where an inner one may end it."""
        is_as_stated = bool(self._own_limits) and self._own_limits[0][1] == steps
        for wrapper, own_limit in self._own_limits:
            setattr(wrapper, _LIMIT, own_limit if is_as_stated else max(own_limit, steps))


class BatchTimeLimits:
    """Those of a batch's sub-environments. In another process, only the outermost of each can be reached."""

    def __init__(self, env: Any) -> None:
        base = self._base = env.unwrapped
        self._local = [TimeLimits(sub_env) for sub_env in base.envs] if isinstance(base, SyncVectorEnv) else []
        self._remote_limits: tuple[int, ...] = ()
        if isinstance(base, AsyncVectorEnv) and all(all(base.call("has_wrapper_attr", name)) for name in _ATTRIBUTES):
            self._remote_limits = base.get_attr(_LIMIT)

    def allow(self, steps: Sequence[int]) -> None:
        """`steps` has a number for each environment."""
        for index, limits in enumerate(self._local):
            limits.allow(steps[index])
        if self._remote_limits and None not in self._remote_limits:
            self._base.set_attr(_LIMIT, list(map(max, self._remote_limits, steps)))
