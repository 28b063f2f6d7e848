"""The implicit process reward of PRIME (process reinforcement through implicit rewards).

N counts episodes and T their steps. `log_ratios` [N, T] is the reward model's log-probability of each step minus a
reference policy's, and 0 where masked. Its sum over an episode is that episode's score. The reward model is trained so
that the `scores` [N] tell successes from failures, as `success` [N] gives them.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vla_rl.algorithms.advantages import last_steps, rewards_to_go


def process_rewards(log_ratios: Tensor, mask: Tensor, per_episode: bool) -> Tensor:
    """Return rewards [N, T], scaled so that the batch's largest reward-to-go has a magnitude of 1.

    Each step is paid its log-ratio. With `per_episode`, the last step is paid the episode's score instead.
    """
    rewards = log_ratios
    if per_episode:
        rewards = log_ratios.sum(1, keepdim=True) * last_steps(mask)
    largest_return = rewards_to_go(rewards, gamma=1.0).abs().max()
    return rewards / (largest_return + 1e-6)


def ce_losses(scores: Tensor, success: Tensor, beta: float) -> Tensor:
    """Return each episode's binary cross-entropy [N], with `beta * score` as the logit of success."""
    signed_beta = torch.where(success, beta, -beta)
    return -logsigmoid(signed_beta * scores)


def dpo_losses(scores: Tensor, success: Tensor, beta: float, group_size: int) -> Tensor:
    """Return each episode's direct preference optimisation (DPO) loss [N].

    Its score is compared with the mean score of the episodes in its group that had the other outcome.
    """
    group_success = success.view(-1, group_size)
    group_scores = scores.detach().view(-1, 1, group_size)
    opposite = group_success[:, :, None] != group_success[:, None, :]  # [groups, group_size, group_size]
    opposite_means = (opposite * group_scores).sum(2) / opposite.sum(2).clamp(min=1)
    return ce_losses(scores - opposite_means.flatten(), success, beta)


def pair_accuracy(scores: Tensor, success: Tensor, group_size: int) -> Tensor:
    """Return the fraction of a group's (success, failure) pairs that the scores rank correctly, averaged over groups.

    A group without such a pair counts as 0.5.
    """
    group_success = success.view(-1, group_size)
    group_scores = scores.view(-1, group_size)
    pairs = group_success[:, :, None] & ~group_success[:, None, :]  # [groups, group_size, group_size]
    scored_higher = group_scores[:, :, None] > group_scores[:, None, :]

    correct_count = (pairs & scored_higher).sum((1, 2))
    pair_count = pairs.sum((1, 2))
    accuracies = torch.where(pair_count > 0, correct_count / pair_count.clamp(min=1), 0.5)
    return accuracies.mean()
