"""The loss. `weigh` decides each element's weight over the whole minibatch, so that `loss` can be summed over any
split of it. B counts rows, K a chunk's actions and D an action's tokens."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms import losses, weights
from vla_rl.algorithms.losses import pool_log_ratio
from vla_rl.config.schema import Algo
from vla_rl.errors import UserError
from vla_rl.plugins import load_plugin
from vla_rl.policies.base import Decision


class Elements(NamedTuple):
    """What a policy loss is given. Each is [B, K, D], [B, K, 1] or [B, 1, 1], as `algo.ratio` says."""

    logp: Tensor
    log_ratio: Tensor  # to the policy before this update
    advantages: Tensor
    chosen: Tensor  # flags, for the losses that single some out


Loss = Callable[[Elements, Algo], Tensor]  # to a loss for each element


def _ppo(it: Elements, algo: Algo) -> losses.PolicyTerms:
    return losses.ppo_loss(it.log_ratio, it.advantages, algo.clip_low, algo.clip_high, algo.dual_clip)


LOSSES: dict[str, Loss] = {
    "ppo": lambda it, algo: _ppo(it, algo).loss,
    "gpg": lambda it, algo: losses.gpg_loss(it.logp, it.advantages),
    "sapo": lambda it, algo: losses.sapo_loss(it.log_ratio, it.advantages, algo.tau_positive, algo.tau_negative),
    "clip_cov": lambda it, algo: losses.clip_cov_loss(
        it.log_ratio, it.advantages, it.chosen, algo.clip_low, algo.clip_high
    ),
    "kl_cov": lambda it, algo: losses.kl_cov_loss(it.log_ratio, it.advantages, it.chosen, algo.cov_penalty),
}


def ran(batch: TensorDict) -> Tensor:
    """[B, K] flags of the actions that are trained on."""
    counts = batch["executed"]
    return torch.arange(batch["old_logp"].shape[1], device=counts.device) < counts[:, None]


class Objective:
    def __init__(self, algo: Algo, stale: bool) -> None:
        self._algo, self._stale = algo, stale
        self._policy_loss = LOSSES.get(algo.loss) or load_plugin(algo.loss, "algo.loss")
        self.columns = ("executed", "advantage", "old_logp", *(["behaviour_logp"] if stale else []))  # for `weigh`

    def weigh(self, rows: TensorDict, lengths: np.ndarray, chunks: int, rng: np.random.Generator) -> TensorDict:
        """For all ranks' rows. `lengths` [B, 2] has their episodes' actions and chunks, and `chunks` is the limit."""
        algo, executed, (_, chunk, tokens) = self._algo, ran(rows), rows["old_logp"].shape
        logp, mask = pool_log_ratio(rows["old_logp"], executed, algo.ratio)
        counted, correction = mask, mask.float()
        if self._stale:
            drift = pool_log_ratio(rows["old_logp"] - rows["behaviour_logp"], executed, algo.ratio)[0]
            counted = mask & (drift.exp() <= algo.stale_cap) if algo.stale_weights == "drop" else mask
            correction = weights.importance_weights(drift, mask, algo.stale_cap, algo.stale_weights == "normalise")
        actions, episode_chunks = torch.from_numpy(lengths).T
        sizes = {"token": actions * tokens, "action": actions, "chunk": episode_chunks}[algo.ratio]
        mode = algo.aggregate or ("seq-mean-token-mean" if algo.loss == "sapo" else "token-mean")
        policy = weights.aggregation_weights(counted, sizes, mode, chunks * mask[0].numel()) * correction
        valued = executed if rows["advantage"].ndim > 1 else executed[:, 0]
        if algo.length_normalise:
            policy = weights.length_normalised(policy, actions, chunks * chunk)
        columns = {
            "policy_weight": policy,
            "ratio_weight": mask / mask.sum(),
            "token_weight": executed[..., None] / (executed.sum() * tokens),
            "value_weight": valued / valued.sum(),
            "chosen": self._choose(rows["advantage"].view(len(rows), -1, 1), logp, mask, rng),
        }
        return TensorDict(columns, len(rows))

    def _choose(self, advantages: Tensor, logp: Tensor, mask: Tensor, rng: np.random.Generator) -> Tensor:
        """By the log-probabilities from before the update. The current ones are known for one micro-batch only."""
        algo = self._algo
        if algo.loss not in ("clip_cov", "kl_cov"):
            return torch.zeros_like(mask)
        covariances = weights.covariances(advantages, logp, mask)
        if algo.loss == "kl_cov":
            return weights.largest(covariances, mask, mask, algo.cov_fraction)
        within = (algo.cov_low < covariances) & (covariances < algo.cov_high)
        return weights.largest(torch.from_numpy(rng.random(mask.shape)), within, mask, algo.cov_fraction)

    def loss(self, batch: TensorDict, decision: Decision, values: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """This micro-batch's share of the minibatch's loss and of its metrics, and its largest |ratio - 1|."""
        algo, executed, by_token, by_ratio = self._algo, ran(batch), batch["token_weight"], batch["ratio_weight"]
        log_ratio = pool_log_ratio(decision.logp - batch["old_logp"], executed, algo.ratio)[0]
        advantages = batch["advantage"].view(len(batch), -1, 1).expand_as(log_ratio)
        logp = pool_log_ratio(decision.logp, executed, algo.ratio)[0]
        elements = Elements(logp, log_ratio, advantages, batch["chosen"])
        surrogate, clips = self._policy_loss(elements, algo), _ppo(elements, algo)
        if not isinstance(surrogate, Tensor) or surrogate.shape != log_ratio.shape:
            raise UserError(f"{algo.loss} should return a loss for each element: a tensor {list(log_ratio.shape)}.")
        terms = {
            "policy_loss": (surrogate * batch["policy_weight"]).sum(),
            "entropy": (decision.entropy * by_token).sum(),
            "approx_kl": (-log_ratio * by_ratio).sum(),
            "step_kl": (losses.kl(-log_ratio, "k3") * by_ratio).sum(),
            "clip_fraction": (clips.clipped * by_ratio).sum(),
            "dual_clip_fraction": (clips.dual_clipped * by_ratio).sum(),
        }
        loss = terms["policy_loss"]
        if algo.entropy_bonus:
            loss = loss - algo.entropy_bonus * terms["entropy"]
        if algo.kl_weight and algo.kl_as == "loss":
            apart = pool_log_ratio(decision.logp - batch["reference_logp"], executed, "token")[0]
            terms["reference_kl"] = (losses.kl(apart, algo.kl_estimator or "k3") * by_token).sum()
            loss = loss + algo.kl_weight * terms["reference_kl"]
        if not algo.grouped:
            critic = losses.value_loss(values, batch["value"], batch["return"], algo.value_clip, algo.huber_delta)
            terms["value_loss"] = (critic.loss * batch["value_weight"]).sum()
            terms["value_clip_fraction"] = (critic.clipped * batch["value_weight"]).sum()
            loss = loss + algo.value_weight * terms["value_loss"]
        return loss, terms, log_ratio.detach().expm1().abs().max()
