"""Adds up what episodes earn from success, the environment, a user's function and a reward model."""

import math
from typing import NamedTuple

import numpy as np

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.rewards import SuccessReward
from vla_rl.rewards.function import RewardFunction, Rollout
from vla_rl.rewards.model import RewardModel
from vla_rl.rollout.storage import ROBOT_STATE, RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending, Suite


class EpisodeReward(NamedTuple):
    outcome: float  # earned at the end
    by_chunk: np.ndarray  # earned on the way
    parts: dict[str, float]  # each source's unweighted value, and a function's extras
    conclusive: bool  # whether a model or a function scored it as a whole, so that nothing follows its step limit

    @property
    def total(self) -> float:
        return self.outcome + float(self.by_chunk.sum())


class RewardManager:
    def __init__(
        self, settings: schema.Reward, suite: Suite, success: SuccessReward, model: RewardModel | None
    ) -> None:
        self._settings = settings
        self._suite = suite
        self._success = success
        self._model = model
        self._function = RewardFunction(settings) if settings.function else None

    def score(self, trajectories: list[Trajectory], storage: RolloutStorage) -> list[EpisodeReward]:
        """Reward the episodes of this rank's latest round. Every rank must call it."""
        rollouts = {
            index: self._rollout(trajectory, storage, index)
            for index, trajectory in enumerate(trajectories)
            if trajectory.ending is not Ending.FAULT
        }
        model_scores = {}
        if self._model:
            model_scores = dict(zip(rollouts, self._model.score(list(rollouts.values())), strict=True))
        return [
            self._weighted_sum(trajectory, rollouts.get(index), model_scores.get(index))
            for index, trajectory in enumerate(trajectories)
        ]

    def _rollout(self, trajectory: Trajectory, storage: RolloutStorage, index: int) -> Rollout:
        assert trajectory.ending
        suite, task_number = self._suite.locate(trajectory.episode.task)
        task = suite.tasks[task_number]
        observations = len(trajectory.chunks) + 1
        state_column = ROBOT_STATE if ROBOT_STATE in storage.data else "state"
        states = storage.episode_rows(state_column, index)[:observations].numpy().copy()
        images = storage.episode_rows("images", index)[:observations].numpy()
        images.flags.writeable = False  # they are the storage's own
        return Rollout(
            task=task.name,
            instruction=trajectory.instructions[0],
            ending=trajectory.ending,
            actions=self._in_public_units(trajectory).actions,
            states=states,
            images=images,
            robot_actions=trajectory.in_units("robot", self._suite.robot).actions,
            env_rewards=np.array(trajectory.env_rewards),
            infos=tuple(trajectory.infos),
            instructions=tuple(trajectory.instructions),
        )

    def _in_public_units(self, trajectory: Trajectory) -> Trajectory:
        suite, _ = self._suite.locate(trajectory.episode.task)
        return trajectory.in_units(suite.public_units, suite.robot)

    def _weighted_sum(
        self, trajectory: Trajectory, rollout: Rollout | None, model_score: float | None
    ) -> EpisodeReward:
        settings = self._settings
        success = float(self._success(self._in_public_units(trajectory)))
        if not math.isfinite(success):
            raise UserError(f"The reward function returned {success}. It should return a finite number.")
        parts = {"success": success}
        outcome = settings.success * success
        by_chunk = np.zeros(len(trajectory.chunks), np.float32)
        conclusive = False

        if settings.env and rollout:
            if not np.isfinite(rollout.env_rewards).all():
                raise UserError(f"In an episode of {rollout.task}, the environment's reward is not finite.")
            parts["env"] = float(rollout.env_rewards.sum())
            by_chunk += settings.env * rollout.env_rewards
        if model_score is not None:
            parts["model"] = model_score
            outcome += settings.model_weight * model_score
            conclusive = True
        if self._function and rollout:
            reward, extras = self._function(rollout)
            parts["function"] = float(reward.sum())
            parts |= {f"function/{key}": value for key, value in extras.items()}
            if reward.ndim:
                by_chunk += settings.function_weight * reward
            else:
                outcome += settings.function_weight * float(reward)
                conclusive = True
        return EpisodeReward(outcome, by_chunk, parts, conclusive)
