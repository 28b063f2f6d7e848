"""The update: epochs of minibatches, each summed over micro-batches and ranks into one gradient."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms.losses import pool_log_ratio, ppo_loss, value_loss
from vla_rl.config.schema import Config
from vla_rl.learner.memory import MicroBatch
from vla_rl.learner.optimizer import Optimizer
from vla_rl.learner.sharding import Layout, check_split
from vla_rl.policies.base import Decision, Inputs, Policy
from vla_rl.policies.tuning import make_agent
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer


class Learner:
    def __init__(self, policy: Policy, config: Config, ranks: Ranks, device: torch.device) -> None:
        self._config, self._ranks, self._device = config, ranks, device
        self._coarse = policy.dtype != torch.float32
        self._stale = config.rollout.staleness > 0
        self.micro_batch = MicroBatch(config.learner.micro_batch, sharded=ranks.size > 1 or config.learner.offload)
        check_split(policy, config.learner.tensor_parallel)
        self.agent = make_agent(policy, config)
        self.layout = Layout(self.agent, config.learner, ranks.size, device)
        self.optimizer = Optimizer(self.agent, config.learner, ranks)

    def warming_up(self, iteration: int) -> bool:
        return self.agent.value_head is not None and iteration <= self._config.algo.critic_warmup

    def update(
        self, buffer: ReplayBuffer, iteration: int, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> dict[str, float]:
        """Train on the buffer. Returns the metrics, averaged over the steps that were taken."""
        settings = self._config.learner
        rng = np.random.default_rng([self._config.run.seed, iteration, 2])
        minibatches = [
            one for _ in range(settings.epochs) for one in buffer.sample(settings.minibatches, rng, self._ranks)
        ]
        summary, taken = dict[str, float](), []

        def attempt(index: int) -> dict[str, float]:
            self.optimizer.clear()
            if index == 0 and (self._coarse or self._stale):
                summary.update(self._rescore(buffer, iteration))
            return self.accumulate(buffer, minibatches[index], self.warming_up(iteration))

        for index in range(len(minibatches)):
            progress(index, len(minibatches))
            metrics = self.micro_batch.fit(partial(attempt, index))
            if (norm := self.optimizer.step()) is not None:
                taken.append(metrics | {"grad_norm": norm})
        progress(len(minibatches), len(minibatches))
        summary |= {"optimizer_steps": len(taken), "skipped_steps": self.optimizer.skipped_steps}
        if not taken:
            return summary
        means = {key: fmean(step[key] for step in taken) for key in taken[0] if key != "ratio_error"}
        return means | {"first_ratio_error": taken[0]["ratio_error"]} | summary

    def accumulate(self, buffer: ReplayBuffer, minibatch: Minibatch, value_only: bool) -> dict[str, float]:
        """Leave the minibatch's gradient in the parameters. Returns its metrics, over all ranks."""
        totals: dict[str, float] = defaultdict(float)
        worst = 0.0
        for _, batch in self._batches(buffer, minibatch):
            loss, terms, ratio_error = self._loss(batch, minibatch, value_only)
            (loss * self.layout.data_ranks).backward()  # FSDP averages over them, and the weights are already global
            worst = max(worst, ratio_error.item())
            for key, term in terms.items():
                totals[key] += term.item() / self.layout.peers
        everyone = self._ranks.gather((dict(totals), worst))
        return {key: sum(one[key] for one, _ in everyone) for key in totals} | {
            "ratio_error": max(w for _, w in everyone)
        }

    @torch.no_grad()
    def _rescore(self, buffer: ReplayBuffer, iteration: int) -> dict[str, float]:
        """Make `old_logp` the learner's own, where what acting recorded would not do.

        An actor may have had older weights. And in bfloat16, another batch shape or a key-value cache can move a ratio
        by as much as the clip allows.
        """
        steps, worst = buffer.iterations[iteration], 0.0
        if self._stale and "behaviour_logp" not in steps.data:
            steps.data["behaviour_logp"] = steps.data["old_logp"].clone()
        for everything in buffer.sample(1, np.random.default_rng(0), self._ranks, since=iteration):
            for rows, batch in self._batches(buffer, everything):
                logp = self.layout.own(self._score(batch)[0].logp)[: len(rows)].cpu()
                if len(rows):
                    index = steps.index(rows[:, 1:])
                    worst = max(worst, (logp - steps.data["old_logp"][index]).expm1().abs().max().item())
                    steps.data["old_logp"][index] = logp
        return {"acting_ratio_error": max(self._ranks.gather(worst))}

    def _batches(self, buffer: ReplayBuffer, minibatch: Minibatch) -> Iterator[tuple[np.ndarray, TensorDict]]:
        """In bfloat16, rescoring helps only if every pass has one shape."""
        size = max(1, self.micro_batch.size // self.layout.peers)
        for rows in buffer.split(minibatch, size):
            batch = buffer.read(rows, at_least=size if self._coarse or self.layout.peers > 1 else 1)
            yield rows, self.layout.pool(batch.to(self._device))

    def _score(self, batch: TensorDict, value_only: bool = False) -> tuple[Decision, Tensor]:
        inputs = Inputs(batch["images"], batch["state"], batch["prompt"])
        return self.agent(inputs, batch["choice"], self._config.rollout.temperature, value_only)

    def _loss(
        self, batch: TensorDict, minibatch: Minibatch, value_only: bool
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """This micro-batch's share of the minibatch's mean loss and of its metrics, and its largest |ratio - 1|."""
        algo = self._config.algo
        decision, values = self._score(batch, value_only)
        _, chunk, tokens = decision.logp.shape
        executed = torch.arange(chunk, device=self._device) < batch["executed"][:, None]
        log_ratio, mask = pool_log_ratio(decision.logp - batch["old_logp"], executed, algo.ratio)
        counts = {"token": minibatch.actions * tokens, "action": minibatch.actions, "chunk": minibatch.chunks}
        weights = mask / counts[algo.ratio]

        surrogate = ppo_loss(
            log_ratio, batch["advantage"][:, None, None], algo.clip_low, algo.clip_high, algo.dual_clip
        )
        correction: Tensor | float = 1.0
        if self._stale:
            drift = pool_log_ratio(batch["old_logp"] - batch["behaviour_logp"], executed, algo.ratio)[0]
            correction = drift.exp().clamp(max=algo.stale_cap)
        terms = {
            "policy_loss": (surrogate.loss * correction * weights).sum(),
            "entropy": (decision.entropy * executed[..., None]).sum() / counts["token"],
            "approx_kl": (-log_ratio * weights).sum(),
            "clip_fraction": (surrogate.clipped * weights).sum(),
            "dual_clip_fraction": (surrogate.dual_clipped * weights).sum(),
        }
        loss = terms["policy_loss"]
        if algo.entropy_bonus:
            loss = loss - algo.entropy_bonus * terms["entropy"]
        if self.agent.value_head is not None:
            critic = value_loss(values, batch["value"], batch["return"], algo.value_clip, algo.huber_delta)
            terms["value_loss"] = (critic.loss * executed[:, 0]).sum() / minibatch.chunks
            terms["value_clip_fraction"] = (critic.clipped * executed[:, 0]).sum() / minibatch.chunks
            loss = loss + algo.value_weight * terms["value_loss"]
        return loss, terms, log_ratio.detach().expm1().abs().max()
