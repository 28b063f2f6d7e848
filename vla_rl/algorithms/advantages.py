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


def grpo(returns: Tensor, group_size: int, divide_by_std: bool = True) -> Tensor:
    """[N] returns, in consecutive groups, each standardised within its group. Equal returns give zero."""
    groups = returns.view(-1, group_size)
    centred = (groups - groups.mean(1, keepdim=True)) * differ(returns, group_size).view_as(groups)
    return (centred / (groups.std(1, keepdim=True) + 1e-6) if divide_by_std else centred).flatten()


def rloo(returns: Tensor, group_size: int) -> Tensor:
    """Each return, less the mean of the rest of its group."""
    return grpo(returns, group_size, divide_by_std=False) * group_size / (group_size - 1)


def gpg(returns: Tensor, group_size: int) -> Tensor:
    """Centred in its group, and scaled up for the share of all returns that are zero."""
    return grpo(returns, group_size, divide_by_std=False) * len(returns) / returns.count_nonzero().clamp(min=1)


def leave_one_out_returns(rewards: Tensor, given: Tensor, group_size: int, gamma: float) -> Tensor:
    """PRIME's discounted rewards-to-go [N, T] from one source, which has a reward where `given` is set.

    Each reward is compared with the other episodes of its group, at their mean reward per given step.
    """
    means = (rewards * given).sum(1) / given.sum(1).clamp(min=1)
    totals = means.view(-1, group_size).sum(1).repeat_interleave(group_size)
    return rewards_to_go((group_size * rewards - totals[:, None]) / (group_size - 1) * given, gamma)


def rewards_to_go(rewards: Tensor, gamma: float) -> Tensor:
    returns = rewards.clone()
    for step in reversed(range(rewards.shape[1] - 1)):
        returns[:, step] += gamma * returns[:, step + 1]
    return returns


def last_steps(mask: Tensor) -> Tensor:
    """[N, T] flags of each episode's last valid step."""
    return mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))


def executed_actions(lengths: Tensor, chunk: int, chunks: int) -> Tensor:
    """[N, chunks]: how many of each chunk's actions ran. The one that ends the episode counts."""
    return (lengths[:, None] - chunk * torch.arange(chunks)).clamp(0, chunk)


def differ(returns: Tensor, group_size: int) -> Tensor:
    """[N] flags: whether the returns of the episode's group are not all equal. Their mean can be off by a rounding."""
    groups = returns.view(-1, group_size)
    return (groups != groups[:, :1]).any(1).repeat_interleave(group_size)


def keep_groups(returns: Tensor, group_size: int, low: float, high: float) -> Tensor:
    """[N] flags: whether the mean return of the episode's group lies in [low, high]."""
    means = returns.double().view(-1, group_size).mean(1)
    return ((low <= means) & (means <= high)).repeat_interleave(group_size)
