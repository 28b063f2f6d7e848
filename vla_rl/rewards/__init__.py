"""What an episode earns. The reward is given on its last chunk."""

from collections.abc import Callable

from vla_rl.rollout.collector import Trajectory

Reward = Callable[[Trajectory], float]


def success_reward(trajectory: Trajectory) -> float:
    return float(trajectory.success)
