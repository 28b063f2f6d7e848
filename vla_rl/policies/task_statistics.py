"""Giving each task its own suite's normalisation statistics, when one policy acts on several suites.

The network is loaded with the first task's. For a task with others, a copy without weights decodes the actions, and the
state is translated into the one that the network normalises to the same values. So training needs no second case.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint
from vla_rl.sim.protocol import Suite

_MAX_SCALE_RATIO = 1e3  # beyond it, float32 would lose too much of a translated state


@dataclass(frozen=True)
class TaskStatistics:
    """Which normalisation statistics each task uses. It is sent to other processes, so it holds no policy."""

    checkpoint: Checkpoint
    options: schema.Policy  # as the user gave them
    suites: dict[int, str]  # by task: the name that chooses its statistics

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: schema.Policy, suite: Suite, tasks: list[int]) -> Self:
        return cls(checkpoint, options, {task: suite.statistics_name(task) for task in tasks})

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.suites.values()))

    def other_policies(self, policy: Policy) -> dict[int, Policy]:
        """Return, for each task whose statistics are not `policy`'s, the same policy with those and without weights."""
        if policy.stats_key is None:
            return {}
        others = {}
        for name in self.names[1:]:
            other = self.checkpoint.meta_model(self.options, name)
            if other.stats_key == policy.stats_key:
                continue
            obstacle = _find_incompatibility(policy, other)
            if obstacle:
                raise UserError(
                    f"The statistics '{policy.stats_key}' and '{other.stats_key}' cannot be used side by side: "
                    f"{obstacle}. To use one set for all suites, set policy.stats_key."
                )
            others[name] = other
        return {task: others[name] for task, name in self.suites.items() if name in others}

    def keys(self, policy: Policy) -> dict[str, str]:
        """Return each suite's `stats_key`, for a policy that has one."""
        others = self.other_policies(policy)
        return {name: str(others.get(task, policy).stats_key) for task, name in self.suites.items()}


def translate_state(state: np.ndarray, source: Policy, target: Policy) -> np.ndarray:
    """Return the state that `target` normalises to what `source` makes of `state`."""
    if source.raw_state_normalizer is None or target.raw_state_normalizer is None:
        return state
    normalizer = source.raw_state_normalizer
    return target.raw_state_normalizer.unnormalize((state - normalizer.centre) / normalizer.scale)


def _find_incompatibility(policy: Policy, other: Policy) -> str | None:
    """Say why `policy` cannot stand in for `other`, if it cannot."""
    layouts = {(each.action_size, each.state_size, each.chunk, each.action_units) for each in (policy, other)}
    if len(layouts) > 1:
        return "they are for different robots"
    if not policy.state_size:
        return None
    if policy.raw_state_normalizer is None or other.raw_state_normalizer is None:
        return f"this {policy.family} policy does more to its state than normalise it"
    if (other.raw_state_normalizer.scale > _MAX_SCALE_RATIO * policy.raw_state_normalizer.scale).any():
        return "a state value is constant only in the first, so name the other suite first"
    return None
