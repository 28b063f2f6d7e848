"""What episodes earn from success, a user's function and a reward model, added up by weight."""

from typing import NamedTuple

import numpy as np
import torch

from vla_rl.errors import UserError
from vla_rl.policies.base import Policy
from vla_rl.ranks import Ranks
from vla_rl.rewards import Reward
from vla_rl.rewards.function import Rollout, UserFunction
from vla_rl.rewards.model import RewardModel
from vla_rl.rollout.buffer import Steps
from vla_rl.rollout.collector import Trajectory
from vla_rl.rollout.rollouts import Plan
from vla_rl.sim.protocol import Ending


class Earned(NamedTuple):
    outcome: float  # at the end
    by_chunk: np.ndarray  # on the way
    parts: dict[str, float]  # each source's unweighted value, and a function's extras
    conclusive: bool  # whether a model or a function judged it as a whole, so that nothing follows its step limit

    @property
    def total(self) -> float:
        return self.outcome + float(self.by_chunk.sum())


class Outcomes:
    """Making one checks every source, and reads no weights."""

    def __init__(self, plan: Plan, policy: Policy, success: Reward) -> None:
        self._plan, self._settings, self._success = plan, plan.config.reward, success
        self._function = UserFunction(self._settings) if self._settings.function else None
        self._model = RewardModel(plan.config, policy) if self._settings.model else None

    def place(self, ranks: Ranks, device: torch.device) -> None:
        if self._model:
            self._model.place(ranks, device)

    def score(self, trajectories: list[Trajectory], steps: Steps) -> list[Earned]:
        """Of the episodes that this rank collected last. Every rank must call it."""
        first, scores = len(steps.episodes) - len(trajectories), list[float]()
        sound = {
            i: self._rollout(it, steps, first + i) for i, it in enumerate(trajectories) if it.ending is not Ending.FAULT
        }
        if self._model:
            scores = self._model.score(list(sound.values()), self._plan.instructions)
        judged = dict(zip(sound, scores, strict=False))
        return [self._add_up(one, sound.get(index), judged.get(index)) for index, one in enumerate(trajectories)]

    def _rollout(self, trajectory: Trajectory, steps: Steps, row: int) -> Rollout:
        task, seen = self._plan.suite.tasks[trajectory.episode.task], len(trajectory.chunks) + 1
        images, states = (steps.data.get(key)[row, :seen].numpy() for key in ("images", "state"))
        images.flags.writeable = False  # they are the buffer's own
        assert trajectory.ending
        return Rollout(task.name, task.instruction, trajectory.ending, trajectory.actions, states.copy(), images)

    def _add_up(self, trajectory: Trajectory, rollout: Rollout | None, judged: float | None) -> Earned:
        settings, parts = self._settings, {"success": float(self._success(trajectory))}
        if not np.isfinite(parts["success"]):
            raise UserError(f"The reward function returned {parts['success']}. It should return a finite number.")
        outcome, by_chunk = settings.success * parts["success"], np.zeros(len(trajectory.chunks), np.float32)
        conclusive = judged is not None
        if judged is not None:
            parts["model"], outcome = judged, outcome + settings.model_weight * judged
        if self._function and rollout:
            reward, extras = self._function(rollout)
            parts |= {"function": float(reward.sum())} | {f"function/{key}": value for key, value in extras.items()}
            if reward.ndim:
                by_chunk += settings.function_weight * reward
            else:
                outcome, conclusive = outcome + settings.function_weight * float(reward), True
        return Earned(outcome, by_chunk, parts, conclusive)
