"""What episodes earn. A `Reward` passed to `train` stands in for the task's own success."""

from collections.abc import Callable

from vla_rl.rollout.collector import Trajectory

Reward = Callable[[Trajectory], float]


def success_reward(trajectory: Trajectory) -> float:
    return float(trajectory.success)
