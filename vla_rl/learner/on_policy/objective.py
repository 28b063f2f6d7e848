"""The loss. B counts rows, K a chunk's actions and D an action's tokens.

`Objective.loss_weights` decides each element's weight over the whole minibatch, so that `Objective.loss` can be summed
over any split of it.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms import losses, subsampling, weights
from vla_rl.algorithms.losses import pool_log_ratio
from vla_rl.config.schema import Algo
from vla_rl.errors import UserError
from vla_rl.learner.micro_batch import executed_mask
from vla_rl.plugins import load_plugin
from vla_rl.policies.base import Decision


class Elements(NamedTuple):
    """What a policy loss is given. Each is [B, K, D], [B, K, 1] or [B, 1, 1], as `algo.ratio` says."""

    logp: Tensor
    log_ratio: Tensor  # to the policy before this update
    advantages: Tensor
    chosen: Tensor  # flags, for the losses that single some out


class LossOutput(NamedTuple):
    """A micro-batch's share of its minibatch's loss and metrics."""

    loss: Tensor
    metrics: dict[str, Tensor]
    ratio_error: Tensor  # its largest |ratio - 1|


PolicyLoss = Callable[[Elements, Algo], Tensor]  # returns a loss for each element


def _ppo_terms(elements: Elements, algo: Algo) -> losses.PolicyTerms:
    return losses.ppo_loss(elements.log_ratio, elements.advantages, algo.clip_low, algo.clip_high, algo.dual_clip)


def _ppo(elements: Elements, algo: Algo) -> Tensor:
    return _ppo_terms(elements, algo).loss


def _gpg(elements: Elements, algo: Algo) -> Tensor:
    return losses.gpg_loss(elements.logp, elements.advantages)


def _sapo(elements: Elements, algo: Algo) -> Tensor:
    return losses.sapo_loss(elements.log_ratio, elements.advantages, algo.tau_positive, algo.tau_negative)


def _clip_cov(elements: Elements, algo: Algo) -> Tensor:
    return losses.clip_cov_loss(elements.log_ratio, elements.advantages, elements.chosen, algo.clip_low, algo.clip_high)


def _kl_cov(elements: Elements, algo: Algo) -> Tensor:
    return losses.kl_cov_loss(elements.log_ratio, elements.advantages, elements.chosen, algo.cov_penalty)


LOSSES: dict[str, PolicyLoss] = {"ppo": _ppo, "gpg": _gpg, "sapo": _sapo, "clip_cov": _clip_cov, "kl_cov": _kl_cov}
COVARIANCE_LOSSES = ("clip_cov", "kl_cov")


class Objective:
    def __init__(self, algo: Algo, stale: bool) -> None:
        """With `stale`, older weights may have acted, and importance weights make up for that."""
        self.uses_own_logp = False  # in place of `old_logp`, for an update in which no step precedes any pass
        self._algo = algo
        self._stale = stale
        self._policy_loss = LOSSES.get(algo.loss) or load_plugin(algo.loss, "algo.loss")
        self._has_kl_loss = bool(algo.kl_weight) and algo.kl_as == "loss"

        # The buffer's columns that `loss_weights` and `loss` read.
        self.weight_columns = ["executed", "advantage", "old_logp"]
        self.loss_columns = ["advantage", "old_logp"]
        if stale:
            self.weight_columns.append("behaviour_logp")
        if self._has_kl_loss:
            self.loss_columns.append("reference_logp")
        if not algo.grouped:
            self.loss_columns += ["value", "return"]

    def loss_weights(
        self,
        rows: TensorDict,
        episode_actions: Tensor,
        episode_chunks: Tensor,
        max_chunks: int,
        rng: np.random.Generator,
    ) -> TensorDict:
        """Weigh all ranks' rows of a minibatch, given the length [B] of each row's episode in actions and in chunks."""
        algo = self._algo
        _, chunk, tokens = rows["old_logp"].shape
        executed = executed_mask(rows["executed"], chunk)
        old_logp, mask = pool_log_ratio(rows["old_logp"], executed, algo.ratio)

        counted, importance = self._importance_weights(rows, executed, mask)
        episode_sizes = {"token": episode_actions * tokens, "action": episode_actions, "chunk": episode_chunks}
        aggregation = algo.aggregate or ("seq-mean-token-mean" if algo.loss == "sapo" else "token-mean")
        max_episode_size = max_chunks * mask[0].numel()
        policy_weight = weights.aggregation_weights(counted, episode_sizes[algo.ratio], aggregation, max_episode_size)
        policy_weight = policy_weight * importance
        if algo.length_normalise:
            policy_weight = weights.length_normalized(policy_weight, episode_actions, max_chunks * chunk)

        has_value_per_action = rows["advantage"].ndim > 1
        value_mask = executed if has_value_per_action else executed[:, 0]
        advantages = rows["advantage"].view(len(rows), -1, 1)
        columns = {
            "policy_weight": policy_weight,
            "ratio_weight": mask / mask.sum(),
            "token_weight": executed[..., None] / (executed.sum() * tokens),
            "value_weight": value_mask / value_mask.sum(),
            "chosen": self._choose_by_covariance(advantages, old_logp, mask, rng),
        }
        return TensorDict(columns, len(rows))

    def loss(self, batch: TensorDict, decision: Decision, values: Tensor) -> LossOutput:
        algo = self._algo
        executed = executed_mask(batch["executed"], batch["old_logp"].shape[1])
        token_weight = batch["token_weight"]
        ratio_weight = batch["ratio_weight"]

        old_logp = decision.logp.detach() if self.uses_own_logp else batch["old_logp"]
        log_ratio, _ = pool_log_ratio(decision.logp - old_logp, executed, algo.ratio)
        advantages = batch["advantage"].view(len(batch), -1, 1).expand_as(log_ratio)
        logp, _ = pool_log_ratio(decision.logp, executed, algo.ratio)
        elements = Elements(logp, log_ratio, advantages, batch["chosen"])
        surrogate = self._policy_loss(elements, algo)
        if not isinstance(surrogate, Tensor) or surrogate.shape != log_ratio.shape:
            raise UserError(f"{algo.loss} should return a loss for each element: a tensor {list(log_ratio.shape)}.")
        if log_ratio.requires_grad and not surrogate.requires_grad:
            problem = f"The result of {algo.loss} has no gradient, so it teaches the policy nothing. Is it detached?"
            if algo.grouped:
                raise UserError(problem)
            warnings.warn(problem, stacklevel=1)  # the critic still learns

        clipping = _ppo_terms(elements, algo)  # reported for every loss
        metrics = {
            "policy_loss": (surrogate * batch["policy_weight"]).sum(),
            "entropy": (decision.entropy * token_weight).sum(),
            "approx_kl": (-log_ratio * ratio_weight).sum(),
            "step_kl": (losses.kl(-log_ratio, "k3") * ratio_weight).sum(),
            "clip_fraction": (clipping.clipped * ratio_weight).sum(),
            "dual_clip_fraction": (clipping.dual_clipped * ratio_weight).sum(),
        }
        loss = metrics["policy_loss"]
        if algo.entropy_bonus:
            loss = loss - algo.entropy_bonus * metrics["entropy"]
        if self._has_kl_loss:
            reference_log_ratio, _ = pool_log_ratio(decision.logp - batch["reference_logp"], executed, "token")
            metrics["reference_kl"] = (losses.kl(reference_log_ratio, algo.kl_estimator or "k3") * token_weight).sum()
            loss = loss + algo.kl_weight * metrics["reference_kl"]
        if not algo.grouped:
            critic = losses.value_loss(values, batch["value"], batch["return"], algo.value_clip, algo.huber_delta)
            metrics["value_loss"] = (critic.loss * batch["value_weight"]).sum()
            metrics["value_clip_fraction"] = (critic.clipped * batch["value_weight"]).sum()
            loss = loss + algo.value_weight * metrics["value_loss"]
        return LossOutput(loss, metrics, ratio_error=log_ratio.detach().expm1().abs().max())

    def _importance_weights(self, rows: TensorDict, executed: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return which elements count, and their weights."""
        algo = self._algo
        if not self._stale:
            return mask, mask.float()
        drift, _ = pool_log_ratio(rows["old_logp"] - rows["behaviour_logp"], executed, algo.ratio)
        importance = weights.importance_weights(drift, mask, algo.stale_cap, algo.stale_weights == "normalise")
        if algo.stale_weights == "drop":
            return mask & (drift.exp() <= algo.stale_cap), importance
        return mask, importance

    def _choose_by_covariance(
        self, advantages: Tensor, old_logp: Tensor, mask: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """Flag the elements that clip-cov and KL-cov single out.

        This goes by the log-probabilities from before the update. The current ones are known for one micro-batch only.
        """
        algo = self._algo
        if algo.loss not in COVARIANCE_LOSSES:
            return torch.zeros_like(mask)
        covariances = weights.covariances(advantages, old_logp, mask)
        if algo.loss == "kl_cov":
            return weights.largest(covariances, mask, mask, algo.cov_fraction)
        within_bounds = (algo.cov_low < covariances) & (covariances < algo.cov_high)
        random_scores = torch.from_numpy(rng.random(mask.shape))
        return weights.largest(random_scores, within_bounds, mask, algo.cov_fraction)


def draw_by_advantage(
    advantages: Tensor, loss_weights: TensorDict, share: float, rng: np.random.Generator
) -> tuple[np.ndarray, TensorDict]:
    """Draw a share of a minibatch's rows. Return their indices, and loss weights that make up for the other rows."""
    row_count = len(advantages)
    priorities = advantages.view(row_count, -1).norm(dim=1)
    probabilities = subsampling.inclusion_probabilities(priorities, math.ceil(share * row_count))
    drawn = subsampling.systematic_sample(probabilities, offset=rng.random())

    drawn_weights = loss_weights[drawn]
    drawn_probabilities = probabilities[drawn].float()
    for key, column in drawn_weights.exclude("chosen").items():
        drawn_weights[key] = column / weights.broadcast_rows(drawn_probabilities, like=column)
    return drawn.numpy(), drawn_weights
