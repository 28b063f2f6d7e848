"""From an episode to its rewards. A `SuccessReward` that is passed to `train` stands in for the task's own success."""

from collections.abc import Callable

from vla_rl.rollout.trajectory import Trajectory

SuccessReward = Callable[[Trajectory], float]


def success_reward(trajectory: Trajectory) -> float:
    return float(trajectory.success)
