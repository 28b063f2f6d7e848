"""Rewards for single actions, from the policy's own network: the cost of leaving the reference, and PRIME's implicit
process reward. PRIME's second policy is a second adapter on the same base."""

from functools import cached_property, partial

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms import prime
from vla_rl.algorithms.losses import kl
from vla_rl.config.schema import Config
from vla_rl.learner.objective import ran
from vla_rl.learner.update import Learner
from vla_rl.policies.lora import PRIME, using
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer


class ProcessRewards:
    """For one iteration. Tensors cover all ranks' episodes: `mask` [N, chunks, K] flags the actions trained on."""

    def __init__(
        self, config: Config, learner: Learner, buffer: ReplayBuffer, iteration: int, mask: Tensor, ranks: Ranks
    ) -> None:
        self._config, self._learner, self._buffer, self._iteration = config, learner, buffer, iteration
        self._steps, self._mask, self._ranks = buffer.iterations[iteration], mask, ranks
        self._kept = mask[:, 0, 0]
        self._group_size = config.algo.group_size if config.algo.grouped else 1

    def compute(self, success: Tensor) -> tuple[Tensor, dict[str, float]]:
        """The weighted rewards, in the mask's shape, and their metrics. Leaves `reference_logp` in the buffer."""
        config, algo, data = self._config, self._config.algo, self._steps.data
        rewards, metrics = torch.zeros(self._mask.shape), dict[str, float]()
        if algo.kl_weight or (config.prime_weight and config.prime.reference == "base"):
            data["reference_logp"] = self._learner.passes.log_probs(self._buffer, self._iteration, adapter=None)
        if not self._kept.any():
            return rewards, metrics
        if algo.kl_weight and algo.kl_as == "reward":
            costs = self._by_action(kl(self._own_logp - data["reference_logp"], algo.kl_estimator or "k1"))
            metrics["reference_kl"] = (costs.sum() / self._mask.sum() / data["old_logp"].shape[-1]).item()
            rewards -= algo.kl_weight * costs
        if config.prime_weight:
            self._reference = data["reference_logp"] if config.prime.reference == "base" else self._own_logp
            if config.prime.update == "before":
                self._learn(success)
            q, mask = self._log_ratios()[self._kept].flatten(1), self._mask[self._kept]
            implicit = prime.process_rewards(q, mask.flatten(1), whole=config.prime.granularity == "whole")
            rewards[self._kept] += config.prime_weight * implicit.view_as(mask)
            metrics["prime_loss"] = self._losses(q.sum(1), success[self._kept]).mean().item()
            if algo.grouped:
                metrics["prime_accuracy"] = prime.pair_accuracy(q.sum(1), success[self._kept], self._group_size).item()
            if config.prime.update == "after":
                self._learn(success)
        return rewards, metrics

    @cached_property
    def _own_logp(self) -> Tensor:
        """Scored in the same batches as what it is compared with. Acting's differ by rounding, or by staleness."""
        return self._learner.passes.log_probs(self._buffer, self._iteration)

    def _by_action(self, column: Tensor) -> Tensor:
        """From this rank's values for each token."""
        everyone = torch.zeros(self._mask.shape)
        mine = column[: len(self._steps.episodes), :-1].sum(-1)
        for episodes, values in self._ranks.gather((self._steps.episodes, mine)):
            everyone[episodes] = values
        return torch.where(self._mask, everyone, 0.0)

    def _log_ratios(self, only: np.ndarray | None = None) -> Tensor:
        logp = self._learner.passes.log_probs(self._buffer, self._iteration, PRIME, only)
        return self._by_action(logp - self._reference)

    def _losses(self, totals: Tensor, success: Tensor) -> Tensor:
        if self._config.prime.loss == "dpo":
            return prime.dpo_losses(totals, success, self._config.prime.beta, self._group_size)
        return prime.ce_losses(totals, success, self._config.prime.beta)

    def _learn(self, success: Tensor) -> None:
        """One pass, in minibatches of whole groups. The loss is of an episode's sum, whose rows lie in many
        micro-batches. So a first pass finds its slope for each episode, and a second weights the rows by that."""
        rng = np.random.default_rng([self._config.run.seed, self._iteration, 5])
        groups = rng.permutation(self._kept.nonzero().view(-1, self._group_size).numpy())
        for part in np.array_split(groups, min(len(groups), self._config.learner.minibatches)):
            episodes = part.flatten()
            totals = self._log_ratios(episodes)[episodes].sum((1, 2)).requires_grad_()
            slopes = torch.zeros(len(success))
            (slopes[episodes],) = torch.autograd.grad(self._losses(totals, success[episodes]).mean(), totals)
            (minibatch,) = self._buffer.sample(1, rng, self._ranks, self._iteration, episodes)
            self._learner.passes.micro_batch.fit(partial(self._accumulate, minibatch, slopes))
            self._learner.optimizers["prime"].step()

    def _accumulate(self, minibatch: Minibatch, slopes: Tensor) -> None:
        agent, passes, by_row = self._learner.agent, self._learner.passes, torch.zeros(minibatch.chunks)
        by_row[minibatch.places] = slopes[minibatch.rows[:, 1]]  # each rank reads only its own rows' entries
        agent.zero_grad()
        with using(agent.policy, PRIME):
            for _, batch in passes.batches(self._buffer, minibatch, TensorDict({"slope": by_row}, len(by_row))):
                logp = passes.score(batch, valued=False)[0].logp
                passes.backward((logp.sum(2) * ran(batch) * batch["slope"][:, None]).sum())
