"""One iteration's experience: episodes are collected and scored, and become advantages in the buffer."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import torch
from tensordict import TensorDict

from vla_rl.learner.targets import estimate, executed_actions, worth_training
from vla_rl.learner.update import Learner
from vla_rl.ranks import Ranks
from vla_rl.rewards.outcomes import Earned, Outcomes
from vla_rl.rewards.process import ProcessRewards
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.collector import Trajectory
from vla_rl.rollout.rollouts import Plan, Progress, Rollouts
from vla_rl.sim.protocol import Ending


class Experience:
    """Every rank holds all ranks' trajectories and rewards, and the frames of its own."""

    def __init__(self, plan: Plan, iteration: int, chunk: int, buffer: ReplayBuffer, ranks: Ranks) -> None:
        self._plan, self._iteration, self._chunk, self._buffer, self._ranks = plan, iteration, chunk, buffer, ranks
        config = plan.config
        room = (1 + config.algo.refills) * math.ceil(config.rollout.episodes / ranks.size)
        self._steps = buffer.begin(iteration, [], math.ceil(plan.max_steps / chunk), room)
        self._trajectories, self._earned = list[Trajectory](), list[Earned]()
        self.informative = False  # whether there is anything to learn from it

    def collect(self, rollouts: Rollouts, outcomes: Outcomes, progress: Progress) -> None:
        """Further rounds replace the groups that are left out, each as large as the rate so far suggests."""
        config, ranks, groups = self._plan.config, self._ranks, None
        for refill in range(1 + config.algo.refills):
            episodes, first = self._plan.episodes(self._iteration, refill, groups), len(self._trajectories)
            self._steps.extend(ranks.share(list(range(first, first + len(episodes)))))
            mine = rollouts.collect(episodes, self._steps, progress)
            self._trajectories += ranks.join(mine)
            self._earned += ranks.join(outcomes.score(mine, self._steps))
            bounded = config.reward.success_only
            scores = [one.parts["success"] if bounded else one.total for one in self._earned]
            self._kept = worth_training(self._trajectories, scores, config.algo, bounded)
            if (missing := config.rollout.episodes - (kept := int(self._kept.sum()))) <= 0:
                break
            wanted = min(config.rollout.episodes, missing * len(self._kept) / max(1, kept))
            groups = math.ceil(wanted / config.algo.group_size)

    def estimate(self, learner: Learner) -> dict[str, float]:
        """Give the buffer's rows their advantages and returns."""
        config, steps, chunk = self._plan.config, self._steps, self._chunk
        executed = executed_actions(self._trajectories, self._kept, chunk, steps.chunks)
        steps.assign(TensorDict({"executed": executed}, executed.shape))
        mask, success = torch.arange(chunk) < executed[..., None], torch.tensor([t.success for t in self._trajectories])
        by_action = ProcessRewards(config, learner, self._buffer, self._iteration, mask, self._ranks)
        process, metrics = by_action.compute(success)
        by_chunk = torch.zeros(executed.shape)
        for row, one in zip(by_chunk, self._earned, strict=True):
            row[: len(one.by_chunk)] = torch.from_numpy(one.by_chunk)
        process += by_chunk[..., None] * (torch.arange(chunk) == executed[..., None] - 1)  # on its last action
        outcomes = [one.outcome for one in self._earned]
        # Bootstrapping a judged episode would pay it twice, and so reward stalling near the goal.
        played = [
            replace(one, final_value=0.0) if it.conclusive else one
            for one, it in zip(self._trajectories, self._earned, strict=True)
        ]
        targets, more = estimate(played, outcomes, chunk, steps.chunks, config.algo, self._kept, process)
        steps.assign(targets)
        # A critic's own errors make advantages out of nothing, so there it takes a reward too.
        rewarded = config.algo.grouped or any(outcomes) or bool(by_chunk.any())
        self.informative = rewarded and bool(targets["advantage"].any())
        return metrics | more

    def summary(self) -> dict[str, float]:
        """Of all that was collected, before any group was left out."""
        played, parts = self._trajectories, defaultdict(list)
        for one in self._earned if not self._plan.config.reward.success_only else ():
            for key, value in one.parts.items():
                parts[f"reward/{key}"].append(value)
        by_task = defaultdict(list)
        for trajectory in played:
            by_task[trajectory.episode.task].append(trajectory.success)
        oldest = self._steps.data["version"][: len(self._steps.episodes), 0].min()
        return {
            "success_rate": fmean(one.success for one in played),
            "reward": fmean(one.total for one in self._earned),
            **{key: fmean(values) for key, values in parts.items()},
            **{f"success/{self._plan.suite.tasks[task].name}": fmean(won) for task, won in by_task.items()},
            "episodes": len(played),
            "faults": sum(one.ending is Ending.FAULT for one in played),
            "env_steps": sum(one.steps for one in played),
            "staleness": self._iteration - 1 - min(self._ranks.gather(int(oldest))),
        }
