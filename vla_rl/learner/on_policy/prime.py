"""PRIME's implicit process reward. Its second policy is a second adapter on the same base."""

from functools import partial

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms import prime
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.micro_batch import MicroBatchRunner, executed_mask
from vla_rl.learner.on_policy.action_scorer import ActionScorer
from vla_rl.learner.optimizer import Optimizer
from vla_rl.policies.agent import Agent
from vla_rl.policies.lora.inject import use_adapter
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer
from vla_rl.runtime.random_streams import Stream
from vla_rl.runtime.ranks import Ranks

PRIME_ADAPTER = "prime"


class Prime:
    """Trains the second adapter on outcomes, and rewards each action by its log-ratio to the reference."""

    def __init__(
        self,
        settings: AlgorithmSettings,
        group_size: int,
        agent: Agent,
        runner: MicroBatchRunner,
        optimizer: Optimizer,
        ranks: Ranks,
    ) -> None:
        self._settings = settings.prime
        self._seed = settings.seed
        self._minibatches = settings.learner.minibatches
        self._group_size = group_size
        self._agent = agent
        self._runner = runner
        self._optimizer = optimizer
        self._ranks = ranks

    def step(
        self, scorer: ActionScorer, buffer: ReplayBuffer, kept: Tensor, success: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        """Return the unweighted rewards of the kept episodes' actions, and metrics. Train before or after that."""
        if self._settings.update == "before":
            self._train(scorer, buffer, kept, success)

        mask = scorer.mask[kept]
        log_ratios = self._log_ratios(scorer)[kept].flatten(1)
        rewards = prime.process_rewards(log_ratios, mask.flatten(1), self._settings.granularity == "whole")
        totals = log_ratios.sum(1)
        metrics = {"prime_loss": self._losses(totals, success[kept]).mean().item()}
        if self._group_size > 1:
            metrics["prime_accuracy"] = prime.pair_accuracy(totals, success[kept], self._group_size).item()

        if self._settings.update == "after":
            self._train(scorer, buffer, kept, success)
        return rewards.view_as(mask), metrics

    def _log_ratios(self, scorer: ActionScorer, episodes: np.ndarray | None = None) -> Tensor:
        reference_logp = scorer.base_logp if self._settings.reference == "base" else scorer.policy_logp
        return scorer.sum_by_action(scorer.adapter_logp(PRIME_ADAPTER, episodes) - reference_logp)

    def _losses(self, totals: Tensor, success: Tensor) -> Tensor:
        if self._settings.loss == "dpo":
            return prime.dpo_losses(totals, success, self._settings.beta, self._group_size)
        return prime.ce_losses(totals, success, self._settings.beta)

    def _train(self, scorer: ActionScorer, buffer: ReplayBuffer, kept: Tensor, success: Tensor) -> None:
        """Make one pass, in minibatches of whole groups.

        The loss is of an episode's sum, whose rows lie in many micro-batches. So a first pass finds its slope for each
        episode, and a second weights the rows by that.
        """
        iteration = max(buffer.iterations)
        rng = np.random.default_rng([self._seed, iteration, Stream.PRIME_MINIBATCHES])
        groups = rng.permutation(kept.nonzero().view(-1, self._group_size).numpy())
        for minibatch_groups in np.array_split(groups, min(len(groups), self._minibatches)):
            episodes = minibatch_groups.flatten()
            totals = self._log_ratios(scorer, episodes)[episodes].sum((1, 2)).requires_grad_()
            loss = self._losses(totals, success[episodes]).mean()
            slopes = torch.zeros(len(success))
            (slopes[episodes],) = torch.autograd.grad(loss, totals)

            (minibatch,) = buffer.sample(1, rng, self._ranks, iteration, episodes)
            self._runner.retry_if_out_of_memory(partial(self._accumulate_gradient, buffer, minibatch, slopes))
            self._optimizer.step()

    def _accumulate_gradient(self, buffer: ReplayBuffer, minibatch: Minibatch, slopes: Tensor) -> None:
        row_slopes = slopes[torch.tensor(minibatch.all_rows["episode"])]
        extra = TensorDict({"slope": row_slopes}, len(row_slopes))
        self._agent.zero_grad()
        with use_adapter(self._agent.policy, PRIME_ADAPTER):
            for _, batch in self._runner.batches(buffer, minibatch, extra=extra):
                decision, _ = self._runner.score(batch, with_value=False)
                action_logp = decision.logp.sum(2)
                executed = executed_mask(batch["executed"], action_logp.shape[1])
                self._runner.backward((action_logp * executed * batch["slope"][:, None]).sum())
