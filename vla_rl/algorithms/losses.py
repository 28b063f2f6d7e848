"""Policy and value losses, element by element. B counts rows, K a chunk's actions and D an action's tokens.

The caller weights and sums the elements. Its weights are fixed over the whole minibatch, so the gradient does not
depend on how that is split over ranks and micro-batches.

`log_ratio` is the log-probability under the current policy minus that before the update. `advantages` broadcasts to it,
and each loss has its shape.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

RatioLevel = Literal["token", "action", "chunk"]
KlEstimator = Literal["k1", "abs", "k2", "k3"]

_MAX_LOG_RATIO = 20  # keeps the exponential finite


class PolicyTerms(NamedTuple):
    loss: Tensor
    clipped: Tensor  # bool: where PPO's clip removed the gradient
    dual_clipped: Tensor  # bool: where the dual clip did


class ValueTerms(NamedTuple):
    loss: Tensor
    clipped: Tensor  # bool: where the clipped value had the larger error


def probability_ratio(log_ratio: Tensor) -> Tensor:
    """Return exp(log_ratio), bounded so that it cannot overflow."""
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def pool_log_ratio(log_ratio: Tensor, executed: Tensor, level: RatioLevel) -> tuple[Tensor, Tensor]:
    """Sum token log-ratios [B, K, D] into one per token, action or chunk. Return the sums and their mask.

    Both are [B, K, D], [B, K, 1] or [B, 1, 1]. `executed` [B, K] masks the actions that ran, since an episode can end
    inside a chunk.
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
    """Return the clipped surrogate loss of proximal policy optimisation (PPO).

    The ratio is at most `1 + clip_high` where the advantage is positive. Where it is negative, the ratio is at least
    `1 - clip_low` and at most `dual_clip`.
    """
    ratio = probability_ratio(log_ratio)
    max_ratio = torch.inf if dual_clip is None else dual_clip
    ratio_if_positive = ratio.clamp(max=1 + clip_high)
    ratio_if_negative = ratio.clamp(1 - clip_low, max_ratio)
    clipped_ratio = torch.where(advantages >= 0, ratio_if_positive, ratio_if_negative)

    clipped_above = (advantages > 0) & (ratio > 1 + clip_high)
    clipped_below = (advantages < 0) & (ratio < 1 - clip_low)
    return PolicyTerms(
        loss=-advantages * clipped_ratio,
        clipped=clipped_above | clipped_below,
        dual_clipped=(advantages < 0) & (ratio > max_ratio),
    )


def gpg_loss(logp: Tensor, advantages: Tensor) -> Tensor:
    """Return the loss of group policy gradient (GPG): the plain policy gradient, with no ratio."""
    return -advantages * logp


def sapo_loss(log_ratio: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """Return the loss of soft adaptive policy optimisation (SAPO), which has a smooth gate in place of PPO's clip.

    The gate's temperature `tau` depends on the advantage's sign. At a ratio of 1, the gradient is PPO's.
    """
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    scale = -advantages * 4 / tau
    gate = torch.sigmoid(tau * (probability_ratio(log_ratio) - 1))
    return scale * gate


def clip_cov_loss(log_ratio: Tensor, advantages: Tensor, chosen: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Return Clip-Cov's loss: PPO's without the dual clip, and zero at the `chosen` elements that PPO did not clip."""
    terms = ppo_loss(log_ratio, advantages, clip_low, clip_high, dual_clip=None)
    kept = terms.clipped | ~chosen
    return terms.loss * kept


def kl_cov_loss(log_ratio: Tensor, advantages: Tensor, chosen: Tensor, weight: float) -> Tensor:
    """Return the KL-Cov loss: the unclipped surrogate, plus a KL penalty on the `chosen` elements."""
    surrogate = -advantages * probability_ratio(log_ratio)
    penalty = weight * log_ratio.abs() * chosen
    return surrogate + penalty


def kl(log_ratio: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate the Kullback-Leibler divergence KL(p || q) from `log_ratio` = log p - log q at samples of p.

    k1, k2 and k3 are the estimators of Schulman's "Approximating KL Divergence".
    """
    match estimator:
        case "k1":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "k2":
            return log_ratio.square() / 2
        case "k3":
            reverse_log_ratio = (-log_ratio).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            return (reverse_log_ratio.expm1() - reverse_log_ratio).clamp(max=10)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, huber_delta: float) -> ValueTerms:
    """Return PPO's clipped value loss. All tensors have one shape.

    It is the larger of two Huber errors: that of the value, and that of the value kept within `clip` of the old one.
    """
    clipped_values = values.clamp(old_values - clip, old_values + clip)
    unclipped_error = huber_loss(values, returns, reduction="none", delta=huber_delta)
    clipped_error = huber_loss(clipped_values, returns, reduction="none", delta=huber_delta)
    return ValueTerms(loss=torch.maximum(unclipped_error, clipped_error), clipped=clipped_error > unclipped_error)
