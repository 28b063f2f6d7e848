"""From finished episodes to each step's advantage and return, computed over all ranks' episodes at once.

N counts episodes and T steps, which are chunks or actions as `algo.step` says.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms import advantages as maths
from vla_rl.config.schema import Algo
from vla_rl.errors import UserError
from vla_rl.plugins import load_plugin
from vla_rl.rollout.collector import Trajectory
from vla_rl.sim.protocol import Ending


class Rewards(NamedTuple):
    """What an estimator without a critic is given: whole groups of `algo.group_size`, one after another."""

    outcome: Tensor  # [N]: earned at the end
    process: Tensor  # [N, T]: earned on the way
    mask: Tensor  # [N, T]: the steps that ran

    @property
    def totals(self) -> Tensor:
        return self.outcome + self.process.sum(1)


Estimator = Callable[[Rewards, Algo], Tensor]  # to advantages [N] or [N, T]


def _prime(rewards: Rewards, algo: Algo) -> Tensor:
    last = maths.last_steps(rewards.mask)
    sources = ((rewards.outcome[:, None] * last, last), (rewards.process, rewards.mask))
    outcome, process = (maths.leave_one_out_returns(*source, algo.group_size, algo.gamma) for source in sources)
    return maths.whiten(outcome + process, rewards.mask)


ESTIMATORS: dict[str, Estimator] = {
    "grpo": lambda rewards, algo: maths.grpo(rewards.totals, algo.group_size, algo.divide_by_std),
    "rloo": lambda rewards, algo: maths.rloo(rewards.totals, algo.group_size),
    "gpg": lambda rewards, algo: maths.gpg(rewards.totals, algo.group_size),
    "prime": _prime,
}


def find_estimator(algo: Algo) -> Estimator:
    return ESTIMATORS.get(algo.name) or load_plugin(algo.name, "algo.name")


def worth_training(trajectories: list[Trajectory], scores: list[float], algo: Algo, bounded: bool = True) -> Tensor:
    """[N] flags. Groups need a mean score within the bounds or, if that is not `bounded`, scores that differ."""
    sound = torch.tensor([trajectory.ending is not Ending.FAULT for trajectory in trajectories])
    if not algo.grouped:
        return sound
    size, values = algo.group_size, torch.tensor(scores, dtype=torch.float32)
    mixed = maths.keep_groups(values, size, algo.group_low, algo.group_high) if bounded else maths.differ(values, size)
    return mixed & maths.keep_groups(sound, size, 1, 1)  # a fault would count as a failure in its group's baseline


def executed_actions(trajectories: list[Trajectory], kept: Tensor, chunk: int, chunks: int) -> Tensor:
    """[N, chunks]: how many of each chunk's actions are trained on."""
    return maths.executed_actions(torch.tensor([one.steps for one in trajectories]) * kept, chunk, chunks)


def estimate(
    trajectories: list[Trajectory],
    rewards: list[float],
    chunk: int,
    chunks: int,
    algo: Algo,
    kept: Tensor | None = None,
    process: Tensor | None = None,
) -> tuple[TensorDict, dict[str, float]]:
    """[N, chunks] of `advantage`, `return` and `executed`. `process` [N, chunks, chunk] is each action's own reward."""
    kept = worth_training(trajectories, rewards, algo) if kept is None else kept
    executed = executed_actions(trajectories, kept, chunk, chunks)
    ran = torch.arange(chunk) < executed[..., None]
    process = torch.zeros(ran.shape) if process is None else process * ran
    shape = ran.shape if algo.step == "action" and chunk > 1 else executed.shape
    by_step = (len(ran), shape[1:].numel(), -1)
    mask, process = ran.view(by_step).any(2), process.view(by_step).sum(2)
    earned = Rewards(torch.tensor(rewards, dtype=torch.float32), process, mask)
    advantages, returns, metrics = torch.zeros(mask.shape), torch.zeros(mask.shape), {}
    if algo.grouped:
        metrics = {"groups_kept": kept.float().mean().item()}
    if kept.any() and algo.grouped:
        advantages[kept] = _by_group(Rewards(*(part[kept] for part in earned)), algo)
    elif kept.any():
        advantages, returns, metrics = _by_critic(trajectories, earned, algo)
    columns = {"advantage": advantages.view(shape), "return": returns.view(shape), "executed": executed}
    return TensorDict(columns, executed.shape), metrics


def _by_group(rewards: Rewards, algo: Algo) -> Tensor:
    found, shapes = find_estimator(algo)(rewards, algo), (rewards.outcome.shape, rewards.mask.shape)
    if not isinstance(found, Tensor) or found.shape not in shapes:
        raise UserError(f"{algo.name} should return a tensor of the shape {list(shapes[0])} or {list(shapes[1])}.")
    advantages = torch.where(rewards.mask, found.view(len(found), -1).float(), 0.0)
    if not advantages.isfinite().all():
        raise UserError(f"The advantages from {algo.name} are not finite.")
    return advantages


def _by_critic(trajectories: list[Trajectory], rewards: Rewards, algo: Algo) -> tuple[Tensor, Tensor, dict[str, float]]:
    ran, last = rewards.mask, maths.last_steps(rewards.mask)
    values = torch.zeros(len(ran), ran.shape[1] + 1)
    for row, one in zip(values, trajectories, strict=True):
        known = torch.tensor(one.values).flatten()
        row[: len(known)] = known
    final_values = torch.tensor([[one.final_value] for one in trajectories]).expand_as(ran)
    cut_off = torch.tensor([[one.ending is Ending.TIME_LIMIT] for one in trajectories])
    earned = rewards.outcome[:, None] * last + rewards.process
    advantages, returns = maths.gae(
        earned, values, final_values, last & ~cut_off, last & cut_off, algo.gamma, algo.gae_lambda
    )
    unexplained = advantages[ran].var(correction=0) / returns[ran].var(correction=0).clamp(min=1e-8)
    metrics = {"value_mean": values[:, :-1][ran].mean().item(), "explained_variance": 1 - unexplained.item()}
    return maths.whiten(advantages, ran), returns, metrics
