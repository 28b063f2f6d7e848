"""PRIME's implicit process reward. q [N, T] is a second policy's log-probability less a reference's, and 0 where
masked. Its sum over an episode, Q [N], is trained to tell successes from failures."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vla_rl.algorithms.advantages import last_steps, rewards_to_go


def process_rewards(q: Tensor, mask: Tensor, whole: bool) -> Tensor:
    """q on each step, or Q on the last, scaled so that the batch's largest reward-to-go has size 1."""
    rewards = q.sum(1, keepdim=True) * last_steps(mask) if whole else q
    return rewards / (rewards_to_go(rewards, 1.0).abs().max() + 1e-6)


def ce_losses(totals: Tensor, success: Tensor, beta: float) -> Tensor:
    return -logsigmoid(torch.where(success, beta, -beta) * totals)


def dpo_losses(totals: Tensor, success: Tensor, beta: float, group_size: int) -> Tensor:
    """Each episode against the mean of those in its group that ended otherwise."""
    outcomes = success.view(-1, group_size)
    opposite = outcomes[:, :, None] != outcomes[:, None, :]
    others = (opposite * totals.detach().view(-1, 1, group_size)).sum(2) / opposite.sum(2).clamp(min=1)
    return ce_losses(totals - others.flatten(), success, beta)


def pair_accuracy(totals: Tensor, success: Tensor, group_size: int) -> Tensor:
    """The share of a group's pairs of a success and a failure that Q puts in order, or a half without any. Averaged."""
    outcomes, scores = success.view(-1, group_size), totals.view(-1, group_size)
    pairs = outcomes[:, :, None] & ~outcomes[:, None, :]
    right, count = (pairs & (scores[:, :, None] > scores[:, None, :])).sum((1, 2)), pairs.sum((1, 2))
    return torch.where(count > 0, right / count.clamp(min=1), 0.5).mean()
