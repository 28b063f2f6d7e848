"""The update: epochs of minibatches, each summed over micro-batches and ranks into one gradient."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms.losses import pool_log_ratio, ppo_loss, value_loss
from vla_rl.config.schema import Config
from vla_rl.learner.optimizer import Optimizer
from vla_rl.learner.sharding import shard
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Decision, Inputs, Policy
from vla_rl.policies.tuning import make_trainable
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer


class Learner:
    def __init__(self, policy: Policy, config: Config, ranks: Ranks, device: torch.device) -> None:
        self._config, self._ranks, self._device = config, ranks, device
        self._rescoring = policy.dtype != torch.float32
        torch.manual_seed(config.run.seed)  # the same new weights on every rank
        make_trainable(policy, config)
        self.agent = Agent(policy, critic=config.algo.name == "ppo").eval()
        if ranks.size > 1:
            shard(self.agent, ranks.size, device)
        else:
            self.agent.to(device)
        self.optimizer = Optimizer(self.agent, config.learner)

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
        summary = self._rescore(buffer, iteration) if self._rescoring else {}
        taken = []
        for index, minibatch in enumerate(minibatches):
            progress(index, len(minibatches))
            metrics = self.accumulate(buffer, minibatch, self.warming_up(iteration))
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
        for rows in buffer.split(minibatch, self._config.learner.micro_batch):
            loss, terms, ratio_error = self._loss(self._read(buffer, rows), minibatch, value_only)
            (loss * self._ranks.size).backward()  # FSDP averages over ranks, and the weights are already global
            worst = max(worst, ratio_error.item())
            for key, term in terms.items():
                totals[key] += term.item()
        everyone = self._ranks.gather((dict(totals), worst))
        return {key: sum(one[key] for one, _ in everyone) for key in totals} | {
            "ratio_error": max(w for _, w in everyone)
        }

    @torch.no_grad()
    def _rescore(self, buffer: ReplayBuffer, iteration: int) -> dict[str, float]:
        """Replace the log-probabilities from acting by those of the learner's own pass.

        In bfloat16, another batch shape or a key-value cache can move a ratio by as much as the clip allows.
        """
        steps, worst = buffer.iterations[iteration], 0.0
        for everything in buffer.sample(1, np.random.default_rng(0), self._ranks, since=iteration):
            for rows in buffer.split(everything, self._config.learner.micro_batch):
                logp = self._score(self._read(buffer, rows))[0].logp[: len(rows)].cpu()
                if len(rows):
                    index = steps.index(rows[:, 1:])
                    worst = max(worst, (logp - steps.data["old_logp"][index]).expm1().abs().max().item())
                    steps.data["old_logp"][index] = logp
        return {"acting_ratio_error": max(self._ranks.gather(worst))}

    def _read(self, buffer: ReplayBuffer, rows: np.ndarray) -> TensorDict:
        """Rescoring helps only if every pass has one shape."""
        return buffer.read(rows, at_least=self._config.learner.micro_batch if self._rescoring else 1).to(self._device)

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
        terms = {
            "policy_loss": (surrogate.loss * weights).sum(),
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
