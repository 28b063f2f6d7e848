"""From finished episodes to each step's advantage and return, computed over all ranks' episodes at once.

N counts episodes and T steps, which are chunks or actions as `algo.step` says.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms import advantages as estimators
from vla_rl.config.schema import Algo
from vla_rl.errors import UserError
from vla_rl.learner.micro_batch import executed_mask
from vla_rl.plugins import load_plugin
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending


class Rewards(NamedTuple):
    """What an estimator without a critic is given: whole groups of `algo.group_size`, one after another."""

    outcome: Tensor  # [N]: earned at the end
    process: Tensor  # [N, T]: earned on the way
    mask: Tensor  # [N, T]: the steps that ran

    @property
    def totals(self) -> Tensor:
        return self.outcome + self.process.sum(1)


Estimator = Callable[[Rewards, Algo], Tensor]  # returns advantages [N] or [N, T]


def _grpo(rewards: Rewards, algo: Algo) -> Tensor:
    return estimators.grpo(rewards.totals, algo.group_size, algo.divide_by_std)


def _rloo(rewards: Rewards, algo: Algo) -> Tensor:
    return estimators.rloo(rewards.totals, algo.group_size)


def _gpg(rewards: Rewards, algo: Algo) -> Tensor:
    return estimators.gpg(rewards.totals, algo.group_size)


def _prime(rewards: Rewards, algo: Algo) -> Tensor:
    last = estimators.last_steps(rewards.mask)
    outcome = estimators.leave_one_out_returns(rewards.outcome[:, None] * last, last, algo.group_size, algo.gamma)
    process = estimators.leave_one_out_returns(rewards.process, rewards.mask, algo.group_size, algo.gamma)
    return estimators.whiten(outcome + process, rewards.mask)


GROUP_ESTIMATORS: dict[str, Estimator] = {"grpo": _grpo, "rloo": _rloo, "gpg": _gpg, "prime": _prime}


def find_group_estimator(algo: Algo) -> Estimator:
    return GROUP_ESTIMATORS.get(algo.name) or load_plugin(algo.name, "algo.name")


def select_episodes(
    trajectories: list[Trajectory], scores: list[float], algo: Algo, bounded: bool = True, partial_groups: bool = False
) -> Tensor:
    """Flag the episodes [N] that are trained on.

    A group needs a mean score within `algo.group_low` and `group_high` or, unless `bounded`, scores that differ.
    A fault costs its whole group or, with `partial_groups`, only its own episode.
    """
    no_fault = torch.tensor([trajectory.ending is not Ending.FAULT for trajectory in trajectories])
    if not algo.grouped:
        return no_fault
    values = torch.tensor(scores, dtype=torch.float32)
    kept = torch.zeros_like(no_fault)
    # A fault is left out of its group, in whose baseline it would count as a failure.
    for size, members in _groups_by_size(no_fault, algo.group_size).items():
        if size < algo.group_size and (size == 1 or not partial_groups):
            continue
        if bounded:
            kept[members] = estimators.keep_groups(values[members], size, algo.group_low, algo.group_high)
        else:
            kept[members] = estimators.differ(values[members], size)
    return kept


def _groups_by_size(episodes: Tensor, group_size: int) -> dict[int, Tensor]:
    """Split a mask [N] of episodes into one for each number of them that a group has."""
    sizes = episodes.view(-1, group_size).sum(1).repeat_interleave(group_size)
    return {size: episodes & (sizes == size) for size in sizes[episodes].unique().tolist()}


def count_executed(trajectories: list[Trajectory], kept: Tensor, chunk: int, max_chunks: int) -> Tensor:
    """Return how many of each chunk's actions are trained on, as [N, max_chunks]."""
    lengths = torch.tensor([trajectory.steps for trajectory in trajectories])
    return estimators.executed_actions(lengths * kept, chunk, max_chunks)


def compute_targets(
    trajectories: list[Trajectory],
    outcomes: list[float],
    chunk: int,
    max_chunks: int,
    algo: Algo,
    kept: Tensor | None = None,
    action_rewards: Tensor | None = None,
) -> tuple[TensorDict, dict[str, float]]:
    """Return the columns `advantage`, `return` and `executed`, [N, max_chunks], with their metrics.

    `outcomes` are earned at the episodes' ends, and `action_rewards` [N, max_chunks, chunk] on the way.
    """
    if kept is None:
        kept = select_episodes(trajectories, outcomes, algo)
    executed = count_executed(trajectories, kept, chunk, max_chunks)
    action_mask = executed_mask(executed, chunk)
    action_rewards = torch.zeros(action_mask.shape) if action_rewards is None else action_rewards * action_mask

    steps_are_actions = algo.step == "action" and chunk > 1
    column_shape = action_mask.shape if steps_are_actions else executed.shape
    by_step = (len(trajectories), column_shape[1:].numel(), -1)  # [N, T, actions in a step]
    rewards = Rewards(
        outcome=torch.tensor(outcomes, dtype=torch.float32),
        process=action_rewards.view(by_step).sum(2),
        mask=action_mask.view(by_step).any(2),
    )

    advantages = torch.zeros(rewards.mask.shape)
    returns = torch.zeros(rewards.mask.shape)
    metrics = {}
    if algo.grouped:
        metrics["groups_kept"] = kept.float().mean().item()
        for size, members in _groups_by_size(kept, algo.group_size).items():
            group_rewards = Rewards(rewards.outcome[members], rewards.process[members], rewards.mask[members])
            advantages[members] = _group_advantages(group_rewards, algo.model_copy(update={"group_size": size}))
    elif kept.any():
        advantages, returns, metrics = _critic_advantages(trajectories, rewards, algo)

    columns = {"advantage": advantages.view(column_shape), "return": returns.view(column_shape), "executed": executed}
    return TensorDict(columns, executed.shape), metrics


def _group_advantages(rewards: Rewards, algo: Algo) -> Tensor:
    estimated = find_group_estimator(algo)(rewards, algo)
    by_episode = list(rewards.outcome.shape)
    by_step = list(rewards.mask.shape)
    if not isinstance(estimated, Tensor) or list(estimated.shape) not in (by_episode, by_step):
        raise UserError(f"{algo.name} should return a tensor of the shape {by_episode} or {by_step}.")
    advantages = torch.where(rewards.mask, estimated.view(len(estimated), -1).float(), 0.0)
    if not advantages.isfinite().all():
        raise UserError(f"The advantages from {algo.name} are not finite.")
    return advantages


def _critic_advantages(
    trajectories: list[Trajectory], rewards: Rewards, algo: Algo
) -> tuple[Tensor, Tensor, dict[str, float]]:
    """Return whitened generalised advantage estimates, the returns, and the critic's metrics."""
    mask = rewards.mask
    episodes, steps = mask.shape
    values = torch.zeros(episodes, steps + 1)
    for row, trajectory in enumerate(trajectories):
        episode_values = torch.tensor(trajectory.values).flatten()
        values[row, : len(episode_values)] = episode_values
    final_values = torch.tensor([[trajectory.final_value] for trajectory in trajectories]).expand_as(mask)

    last = estimators.last_steps(mask)
    hit_limit = torch.tensor([[trajectory.ending is Ending.TIME_LIMIT] for trajectory in trajectories])
    truncated = last & hit_limit & algo.bootstrap_timeouts
    terminated = last & ~truncated
    step_rewards = rewards.outcome[:, None] * last + rewards.process
    advantages, returns = estimators.gae(
        step_rewards, values, final_values, terminated, truncated, algo.gamma, algo.gae_lambda
    )

    unexplained = advantages[mask].var(correction=0) / returns[mask].var(correction=0).clamp(min=1e-8)
    metrics = {"value_mean": values[:, :-1][mask].mean().item(), "explained_variance": 1 - unexplained.item()}
    return estimators.whiten(advantages, mask), returns, metrics
