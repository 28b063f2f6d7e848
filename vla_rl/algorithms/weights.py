"""Loss weights and element selection, which are decided over a whole minibatch before any loss is computed.

Tensors are [B, ...], where B counts rows. An element is a token, an action or a chunk, and `mask` is true for the
elements that count.
"""

from typing import Literal

import torch
from torch import Tensor

from vla_rl.algorithms.losses import probability_ratio

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """View `values` [B] as [B, 1, ...], so that it broadcasts against `like`."""
    trailing_ones = (1,) * (like.ndim - 1)
    return values.view(-1, *trailing_ones)


def aggregation_weights(mask: Tensor, episode_sizes: Tensor, mode: Aggregation, max_episode_size: int) -> Tensor:
    """Return weights shaped like `mask`. The weighted sum of the elements' losses is their aggregate under `mode`.

    `episode_sizes` [B] counts the elements of each row's whole episode, and `max_episode_size` those of the longest
    possible one. A row that is part of an episode counts as that fraction of an episode.
    """
    episode_fractions = mask / broadcast_rows(episode_sizes.clamp(min=1), like=mask)
    episode_count = episode_fractions.sum().clamp(min=1e-12)
    match mode:
        case "token-mean":
            return mask / mask.sum().clamp(min=1)
        case "seq-mean-token-sum":
            return mask / episode_count
        case "seq-mean-token-mean":
            return episode_fractions / episode_count
        case "seq-mean-token-sum-norm":
            return mask / max_episode_size


def length_normalized(weights: Tensor, episode_lengths: Tensor, max_length: int) -> Tensor:
    """Rescale weights so that every episode weighs as much as one of `max_length`. `episode_lengths` is [B]."""
    return weights * max_length / broadcast_rows(episode_lengths, like=weights)


def importance_weights(log_ratio: Tensor, mask: Tensor, cap: float, normalise: bool) -> Tensor:
    """Return importance weights, truncated at `cap`, for actions that an older policy chose.

    `log_ratio` is the learner's log-probability before the update minus the behaviour policy's. With `normalise`, the
    weights have a mean of 1 over `mask`.
    """
    weights = probability_ratio(log_ratio).clamp(max=cap) * mask
    if not normalise:
        return weights
    mean_weight = weights.sum() / mask.sum().clamp(min=1)
    return weights / (mean_weight + 1e-8)


def covariances(advantages: Tensor, logp: Tensor, mask: Tensor) -> Tensor:
    """Return each element's term in the covariance of advantage and log-probability, which drives entropy down."""
    advantages = advantages.expand_as(logp)
    centred_advantages = advantages - advantages[mask].mean()
    centred_logp = logp - logp[mask].mean()
    return centred_advantages * centred_logp


def largest(scores: Tensor, eligible: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Return a mask of the `eligible` elements with the largest scores.

    It selects `fraction` of the number of elements in `mask`, and at least one, as far as enough are eligible.
    """
    eligible = (eligible & mask).flatten()
    wanted_count = max(1, int(fraction * int(mask.sum())))
    count = min(wanted_count, int(eligible.sum()))
    eligible_scores = scores.flatten().masked_fill(~eligible, -torch.inf)
    indices = eligible_scores.topk(count).indices
    return torch.zeros_like(eligible).index_fill(0, indices, True).view_as(mask)
