"""Advantage estimators. N counts episodes and T their steps.

A group is `group_size` consecutive episodes that share a start, so N is a multiple of `group_size`.
"""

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
    """Return the advantages and returns of generalised advantage estimation (GAE), both [N, T].

    `values` is [N, T + 1]; the rest are [N, T]. Where step t is truncated, `final_values[:, t]` is the value of the
    observation that it led to, and stands in for the rest of the episode. A termination wins over a truncation.
    """
    continues = ~(terminated | truncated)
    bootstrap_values = torch.where(terminated, 0.0, final_values)
    next_values = torch.where(continues, values[:, 1:], bootstrap_values)
    td_errors = rewards + gamma * next_values - values[:, :-1]

    advantages = torch.empty_like(td_errors)
    advantage = torch.zeros_like(td_errors[:, 0])
    for step in reversed(range(td_errors.shape[1])):
        advantage = td_errors[:, step] + gamma * lam * continues[:, step] * advantage
        advantages[:, step] = advantage
    returns = advantages + values[:, :-1]
    return advantages, returns


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Normalise the entries of `mask` to zero mean and unit standard deviation, and set the others to zero."""
    valid = advantages[mask]
    if len(valid) < 2:
        return advantages * mask
    whitened = (advantages - valid.mean()) / (valid.std() + 1e-5)
    return torch.where(mask, whitened, 0.0)


def grpo(returns: Tensor, group_size: int, divide_by_std: bool = True) -> Tensor:
    """Return the advantages [N] of group relative policy optimisation (GRPO): returns standardised in their group.

    A group of equal returns gets exactly zero, even where its mean is off by a rounding error.
    """
    groups = returns.view(-1, group_size)
    has_variance = differ(returns, group_size).view_as(groups)
    advantages = (groups - groups.mean(1, keepdim=True)) * has_variance
    if divide_by_std:
        advantages = advantages / (groups.std(1, keepdim=True) + 1e-6)
    return advantages.flatten()


def rloo(returns: Tensor, group_size: int) -> Tensor:
    """Return REINFORCE leave-one-out (RLOO) advantages [N]: each return minus the mean of the rest of its group."""
    centred = grpo(returns, group_size, divide_by_std=False)
    return centred * group_size / (group_size - 1)


def gpg(returns: Tensor, group_size: int) -> Tensor:
    """Return the advantages [N] of group policy gradient (GPG).

    Returns are centred in their group, and divided by the fraction of all returns that are not zero.
    """
    centred = grpo(returns, group_size, divide_by_std=False)
    nonzero_count = returns.count_nonzero().clamp(min=1)
    return centred * len(returns) / nonzero_count


def leave_one_out_returns(rewards: Tensor, mask: Tensor, group_size: int, gamma: float) -> Tensor:
    """Return PRIME's discounted rewards-to-go [N, T] for one source of rewards [N, T], which pays where `mask` is set.

    A reward's baseline comes from the other episodes of its group, each at its mean reward per step of `mask`.
    """
    episode_means = (rewards * mask).sum(1) / mask.sum(1).clamp(min=1)
    group_sums = episode_means.view(-1, group_size).sum(1).repeat_interleave(group_size)
    centred = (group_size * rewards - group_sums[:, None]) / (group_size - 1)
    return rewards_to_go(centred * mask, gamma)


def rewards_to_go(rewards: Tensor, gamma: float) -> Tensor:
    """Return the discounted sum [N, T] of the rewards [N, T] from each step on."""
    returns = rewards.clone()
    for step in reversed(range(rewards.shape[1] - 1)):
        returns[:, step] += gamma * returns[:, step + 1]
    return returns


def last_steps(mask: Tensor) -> Tensor:
    """Return a mask [N, T] of each episode's last step, given the mask [N, T] of its valid steps."""
    lengths = mask.sum(1, keepdim=True)
    return mask & (mask.cumsum(1) == lengths)


def executed_actions(lengths: Tensor, chunk: int, chunks: int) -> Tensor:
    """Return how many of each chunk's actions ran, [N, chunks], for episodes of `lengths` [N] actions.

    A chunk has `chunk` actions. The action that ends the episode counts.
    """
    chunk_starts = chunk * torch.arange(chunks)
    return (lengths[:, None] - chunk_starts).clamp(0, chunk)


def differ(returns: Tensor, group_size: int) -> Tensor:
    """Return a mask [N] of the episodes whose group's returns are not all equal.

    Returns are compared with the group's first, since their mean can be off by a rounding error.
    """
    groups = returns.view(-1, group_size)
    differs_from_first = groups != groups[:, :1]
    return differs_from_first.any(1).repeat_interleave(group_size)


def keep_groups(returns: Tensor, group_size: int, low: float, high: float) -> Tensor:
    """Return a mask [N] of the episodes whose group's mean return lies in [low, high]."""
    group_means = returns.double().view(-1, group_size).mean(1)
    in_range = (low <= group_means) & (group_means <= high)
    return in_range.repeat_interleave(group_size)
