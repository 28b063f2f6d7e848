"""Losses, element by element. The caller weights and sums them, with weights fixed over the whole minibatch, so the
gradient does not depend on how that is split over ranks and micro-batches."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

RatioLevel = Literal["token", "action", "chunk"]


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


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, huber_delta: float) -> ValueTerms:
    """The larger Huber error of the value and of the value held within `clip` of the old one."""
    held = values.clamp(old_values - clip, old_values + clip)
    free_error = huber_loss(values, returns, reduction="none", delta=huber_delta)
    held_error = huber_loss(held, returns, reduction="none", delta=huber_delta)
    return ValueTerms(torch.maximum(free_error, held_error), held_error > free_error)
