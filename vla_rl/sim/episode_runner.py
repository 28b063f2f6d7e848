"""Playing one episode on a simulator, and how gymnasium describes its progress."""

from typing import Any

import numpy as np

from vla_rl.sim.protocol import Ending, Episode, Simulator
from vla_rl.sim.robot import RobotSpec


class EpisodeRunner:
    """Settles a world, then counts its steps and ends it at the limit."""

    def __init__(self, simulator: Simulator, episode: Episode, robot: RobotSpec) -> None:
        self.episode = episode
        self.world = simulator.start(episode)
        self.steps = 0
        self.ending: Ending | None = None

        self._faulted = False  # a fault while settling ends the episode at its first step
        idle_action = np.array(robot.idle_action, np.float64)
        for _ in range(episode.settle_steps):
            if self.world.step(idle_action) is Ending.FAULT:
                self._faulted = True
                break

    @property
    def success(self) -> bool:
        return self.ending is Ending.SUCCESS

    def step(self, action: np.ndarray) -> None:
        if not np.isfinite(action).all():
            raise ValueError(f"The action {action} is not finite.")
        self.steps += 1
        self.ending = Ending.FAULT if self._faulted else self.world.step(action)
        if self.ending is None and self.steps >= self.episode.max_steps:
            self.ending = Ending.TIME_LIMIT


def step_reward(ending: Ending | None) -> float:
    """Return a simulated world's reward, which is 1 on the step that reaches the goal."""
    return 1.0 if ending is Ending.SUCCESS else 0.0


def step_info(ending: Ending | None) -> dict[str, Any]:
    return {"success": ending is Ending.SUCCESS, "fault": ending is Ending.FAULT}
