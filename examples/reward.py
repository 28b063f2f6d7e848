"""A reward that prefers smooth motion. It is added to the task's own success.

train-vla reward.function=examples/reward.py:smoothness reward.arguments.cost=0.2 run.dir=checkpoints/smooth
"""

import numpy as np

from vla_rl.rewards.function import Rollout


def smoothness(rollout: Rollout, cost: float = 0.1) -> dict[str, float]:
    """Charge for changes in the arm's action from one step to the next. Keys besides `reward` are logged."""
    arm_actions = rollout.actions[:, :6]  # without the gripper
    changes = np.diff(arm_actions, axis=0, prepend=0)
    jerk = np.abs(changes).mean()
    return {"reward": -cost * jerk, "jerk": jerk}
