"""Losses, element by element. The caller weights and sums them, with weights fixed over the whole minibatch, so the
gradient does not depend on how that is split over ranks and micro-batches."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

RatioLevel = Literal["token", "action", "chunk"]
KlEstimator = Literal["k1", "abs", "k2", "k3"]


class PolicyTerms(NamedTuple):
    loss: Tensor
    clipped: Tensor  # flags
    dual_clipped: Tensor  # flags


class ValueTerms(NamedTuple):
    loss: Tensor
    clipped: Tensor  # flags


def pool_log_ratio(log_ratio: Tensor, executed: Tensor, level: RatioLevel) -> tuple[Tensor, Tensor]:
    """Sum token log-ratios [B, K, D] into one per token, action or chunk. Returns them and their mask, in one shape.

    `executed` [B, K] flags the actions that ran: an episode can end inside a chunk.
    """
    mask = executed[..., None].expand_as(log_ratio)
    log_ratio = torch.where(mask, log_ratio, 0.0)
    if level == "token":
        return log_ratio, mask
    axes = (2,) if level == "action" else (1, 2)
    return log_ratio.sum(axes, keepdim=True), mask.any(axes, keepdim=True)


def ppo_loss(
    log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> PolicyTerms:
    """The clipped surrogate. `advantages` broadcasts to `log_ratio`."""
    ratio = log_ratio.clamp(-20, 20).exp()
    ceiling = torch.inf if dual_clip is None else dual_clip
    bounded = torch.where(advantages >= 0, ratio.clamp(max=1 + clip_high), ratio.clamp(1 - clip_low, ceiling))
    clipped = ((advantages > 0) & (ratio > 1 + clip_high)) | ((advantages < 0) & (ratio < 1 - clip_low))
    return PolicyTerms(-advantages * bounded, clipped, (advantages < 0) & (ratio > ceiling))


def gpg_loss(logp: Tensor, advantages: Tensor) -> Tensor:
    """The plain policy gradient, with no ratio."""
    return -advantages * logp


def sapo_loss(log_ratio: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """A smooth gate in place of the clip. At a ratio of 1 its gradient is PPO's."""
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    return -advantages * 4 / tau * torch.sigmoid(tau * (log_ratio.clamp(-20, 20).exp() - 1))


def clip_cov_loss(log_ratio: Tensor, advantages: Tensor, chosen: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO without the dual clip, and without the `chosen` elements that it has not clipped anyway."""
    terms = ppo_loss(log_ratio, advantages, clip_low, clip_high, None)
    return terms.loss * (terms.clipped | ~chosen)


def kl_cov_loss(log_ratio: Tensor, advantages: Tensor, chosen: Tensor, weight: float) -> Tensor:
    """Unclipped, with a penalty on the moves of the `chosen` elements."""
    return -advantages * log_ratio.clamp(-20, 20).exp() + weight * log_ratio.abs() * chosen


def kl(log_ratio: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimates of KL(p || q) from log p - log q at samples of p."""
    if estimator == "k3":
        inverse = (-log_ratio).clamp(-20, 20)
        return (inverse.expm1() - inverse).clamp(max=10)
    return {"k1": log_ratio, "abs": log_ratio.abs(), "k2": log_ratio.square() / 2}[estimator]


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, huber_delta: float) -> ValueTerms:
    """The larger Huber error of the value and of the value held within `clip` of the old one."""
    held = values.clamp(old_values - clip, old_values + clip)
    free_error = huber_loss(values, returns, reduction="none", delta=huber_delta)
    held_error = huber_loss(held, returns, reduction="none", delta=huber_delta)
    return ValueTerms(torch.maximum(free_error, held_error), held_error > free_error)
