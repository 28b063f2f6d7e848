"""What is decided over a whole minibatch before any loss is computed: each element's weight, and which are singled
out. Tensors are [rows, ...], with a flag in `mask` for each element that counts."""

from typing import Literal

import torch
from torch import Tensor

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def aggregation_weights(mask: Tensor, sizes: Tensor, mode: Aggregation, width: int) -> Tensor:
    """The aggregate is the weighted sum. `sizes` [rows] counts the elements of each row's whole episode, and `width`
    those of the longest possible one. Where a row is a part of an episode, it counts as that fraction of one."""
    shares = mask / _by_row(sizes.clamp(min=1), mask)
    episodes = shares.sum().clamp(min=1e-12)
    return {
        "token-mean": mask / mask.sum().clamp(min=1),
        "seq-mean-token-sum": mask / episodes,
        "seq-mean-token-mean": shares / episodes,
        "seq-mean-token-sum-norm": mask / width,
    }[mode]


def length_normalized(weights: Tensor, lengths: Tensor, limit: int) -> Tensor:
    """An episode of any length weighs as much as one that runs to the step limit."""
    return weights * limit / _by_row(lengths, weights)


def importance_weights(drift: Tensor, mask: Tensor, cap: float, normalise: bool) -> Tensor:
    """For stale actions. `drift` is the learner's log-probability before the update, less that of acting."""
    weights = drift.clamp(-20, 20).exp().clamp(max=cap) * mask
    return weights / (weights.sum() / mask.sum().clamp(min=1) + 1e-8) if normalise else weights


def covariances(advantages: Tensor, logp: Tensor, mask: Tensor) -> Tensor:
    """Each element's part in the covariance that drives entropy down."""
    advantages = advantages.expand_as(logp)
    return (advantages - advantages[mask].mean()) * (logp - logp[mask].mean())


def largest(scores: Tensor, eligible: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Flags the eligible elements of largest score: up to `fraction` of those in `mask`, and at least one."""
    eligible = (eligible & mask).flatten()
    count = min(max(1, int(fraction * int(mask.sum()))), int(eligible.sum()))
    chosen = scores.flatten().masked_fill(~eligible, -torch.inf).topk(count).indices
    return torch.zeros_like(eligible).index_fill(0, chosen, True).view_as(mask)
