"""A reward that prefers smooth motion. It is added to the task's own success.

train-vla reward.function=examples/reward.py:smoothness reward.arguments.cost=0.2 run.dir=checkpoints/smooth
"""

import numpy as np

from vla_rl.rewards.function import Rollout


def smoothness(rollout: Rollout, cost: float = 0.1) -> dict[str, float]:
    """Keys besides `reward` are logged."""
    jerk = np.abs(np.diff(rollout.actions[:, :6], axis=0, prepend=0)).mean()
    return {"reward": -cost * jerk, "jerk": jerk}
