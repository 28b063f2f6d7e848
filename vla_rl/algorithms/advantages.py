"""Advantage estimators. N counts episodes and T their steps."""

import torch
from torch import Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and returns, both [N, T].

    `values` is [N, T + 1]; the rest are [N, T]. Where step t is truncated, `final_values[:, t]` is the value of the
    observation that it led to, and stands in for the rest of the episode. A termination wins over a truncation.
    """
    continues = ~(terminated | truncated)
    next_values = torch.where(continues, values[:, 1:], torch.where(terminated, 0.0, final_values))
    deltas = rewards + gamma * next_values - values[:, :-1]
    advantages, running = torch.empty_like(deltas), torch.zeros_like(deltas[:, 0])
    for step in reversed(range(deltas.shape[1])):
        running = deltas[:, step] + gamma * lam * continues[:, step] * running
        advantages[:, step] = running
    return advantages, advantages + values[:, :-1]


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Zero mean and unit deviation over the entries of `mask`, and zero elsewhere."""
    valid = advantages[mask]
    if len(valid) < 2:
        return advantages * mask
    return torch.where(mask, (advantages - valid.mean()) / (valid.std() + 1e-5), 0.0)


def grpo(returns: Tensor, group_size: int) -> Tensor:
    """[N] returns, in consecutive groups, each standardised within its group. Equal returns give zero."""
    groups = returns.view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()


def keep_groups(returns: Tensor, group_size: int, low: float, high: float) -> Tensor:
    """[N] flags: whether the mean return of the episode's group lies in [low, high]."""
    means = returns.double().view(-1, group_size).mean(1)
    return ((low <= means) & (means <= high)).repeat_interleave(group_size)
