"""Playing one episode on a simulator."""

from typing import Any

import numpy as np

from vla_rl.sim.progress import EpisodeProgress, ProgressTracker
from vla_rl.sim.protocol import Ending, Episode, Simulator, Suite


class EpisodeRunner:
    """Settles a world, then counts its steps and ends it at the limit."""

    def __init__(self, simulator: Simulator, episode: Episode, suite: Suite, tracks_progress: bool = False) -> None:
        self.episode = episode
        self.world = simulator.start(episode)
        self.steps = 0
        self.ending: Ending | None = None
        self.instruction = suite.first_instruction(episode)
        self.reward = 0.0  # the environment's own, for the latest action or chunk
        self.info: dict[str, Any] = {}

        self._faulted = False  # a fault while settling ends the episode at its first step
        idle_action = np.array(suite.robot.idle_action, np.float64)
        if not episode.settle_opens_gripper:
            idle_action[list(suite.robot.gripper_columns)] = 0
        for _ in range(episode.settle_steps):
            if self.world.step(idle_action) is Ending.FAULT:
                self._faulted = True
                break
        self._read_feedback()
        self.reward = 0.0
        self._tracker = ProgressTracker(self.world) if tracks_progress and not self._faulted else None

    @property
    def progress(self) -> EpisodeProgress:
        """How far the episode got, once it has ended."""
        if self._tracker is None or self.ending in (None, Ending.FAULT):
            return EpisodeProgress()
        return self._tracker.summarize(failed=not self.success)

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
        if self._tracker and self.ending is not Ending.FAULT:
            self._tracker.update()
        self._read_feedback()

    def run_chunk(self, chunk: np.ndarray) -> None:
        """Apply actions until the episode ends. `reward` becomes the sum of theirs."""
        total_reward = 0.0
        for action in chunk:
            self.step(action)
            total_reward += self.reward
            if self.ending:
                break
        self.reward = total_reward

    def abandon(self) -> None:
        """Make the next step end the episode in a fault."""
        self._faulted = True

    def _read_feedback(self) -> None:
        feedback = self.world.feedback()
        self.reward = float(self.success) if feedback.reward is None else feedback.reward
        self.info = feedback.info | ending_info(self.ending)
        if feedback.instruction is not None:
            self.instruction = feedback.instruction


def ending_info(ending: Ending | None) -> dict[str, Any]:
    """Return the entries that every `info` has, whatever the environment."""
    return {"success": ending is Ending.SUCCESS, "fault": ending is Ending.FAULT}
