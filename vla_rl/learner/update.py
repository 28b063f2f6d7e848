"""The update: epochs of minibatches, each summed over micro-batches and ranks into one gradient."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDict

from vla_rl.config.schema import Config
from vla_rl.learner.objective import Objective
from vla_rl.learner.optimizer import Optimizer, cosine
from vla_rl.learner.passes import Passes
from vla_rl.learner.sharding import Layout
from vla_rl.policies.base import Policy
from vla_rl.policies.tuning import make_agent
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer


class Learner:
    def __init__(
        self, policy: Policy, config: Config, ranks: Ranks, device: torch.device, critic: Policy | None = None
    ) -> None:
        self._config, self._ranks, self._stale = config, ranks, config.rollout.staleness > 0
        self._objective = Objective(config.algo, self._stale)
        self.agent = make_agent(policy, config, critic)
        self.layout = Layout(self.agent, config.learner, ranks.size, device)
        self.passes = Passes(self.agent, self.layout, config, ranks)
        self.optimizers = self._make_optimizers()  # by `Agent.owner`
        self.optimizer = self.optimizers["policy"]

    def _make_optimizers(self) -> dict[str, Optimizer]:
        config, owned = self._config, defaultdict[str, dict[str, torch.Tensor]](dict)
        for name, parameter in self.agent.trainable().items():
            owned[self.agent.owner(name)][name] = parameter
        lr = config.learner.lr
        rates = {"policy": lr, "critic": config.critic.lr or lr, "value_head": config.learner.value_lr}
        prime_rates = {"policy": config.prime.lr or lr}
        return {
            owner: Optimizer(parameters, prime_rates if owner == "prime" else rates, config.learner, self._ranks)
            for owner, parameters in owned.items()
        }

    def warming_up(self, iteration: int) -> bool:
        return self.agent.value_head is not None and iteration <= self._config.algo.critic_warmup

    def begin(self, iteration: int) -> None:
        """Set the learning rates for an iteration."""
        settings, progress = self._config.learner, (iteration - 1) / max(1, self._config.run.iterations - 1)
        for optimizer in self.optimizers.values():
            optimizer.scale = cosine(progress, settings.final_lr_ratio) if settings.schedule == "cosine" else 1.0

    def update(
        self, buffer: ReplayBuffer, iteration: int, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> dict[str, float]:
        """Train on the buffer. Returns the metrics, averaged over the steps that were taken."""
        settings, limit = self._config.learner, self._config.algo.target_kl
        rng = np.random.default_rng([self._config.run.seed, iteration, 2])
        minibatches = [
            one for _ in range(settings.epochs) for one in buffer.sample(settings.minibatches, rng, self._ranks)
        ]
        summary = self._rescore(buffer, iteration) if self.passes.coarse or self._stale else {}
        taken: list[dict[str, float]] = []
        for index, minibatch in enumerate(minibatches):
            progress(index, len(minibatches))
            attempt = partial(self.accumulate, buffer, minibatch, self.warming_up(iteration), int(rng.integers(2**32)))
            metrics = self.passes.micro_batch.fit(attempt)
            if limit is not None and taken and metrics["step_kl"] > limit:
                break
            if "critic" in self.optimizers and (norm := self.optimizers["critic"].step()) is not None:
                metrics["critic_grad_norm"] = norm
            if (norm := self.optimizer.step()) is not None:
                taken.append(metrics | {"grad_norm": norm})
        self.agent.zero_grad()
        progress(len(minibatches), len(minibatches))
        summary |= {
            "optimizer_steps": len(taken),
            "skipped_steps": sum(one.skipped_steps for one in self.optimizers.values()),
        }
        if not taken:
            return summary
        means = {key: fmean(step[key] for step in taken if key in step) for key in taken[0] if key != "ratio_error"}
        means |= {"first_ratio_error": taken[0]["ratio_error"], "lr": settings.lr * self.optimizer.scale}
        return means | summary

    def accumulate(
        self, buffer: ReplayBuffer, minibatch: Minibatch, value_only: bool, seed: int = 0
    ) -> dict[str, float]:
        """Leave the minibatch's gradient in the parameters. Returns its metrics, over all ranks."""
        self.agent.zero_grad()
        totals, worst = defaultdict[str, float](float), 0.0
        for _, batch in self.passes.batches(buffer, minibatch, self._weigh(buffer, minibatch, seed)):
            loss, terms, ratio_error = self._objective.loss(batch, *self.passes.score(batch, value_only))
            self.passes.backward(loss)
            worst = max(worst, ratio_error.item())
            for key, term in terms.items():
                totals[key] += term.item() / self.layout.peers
        shares, errors = zip(*self._ranks.gather((dict(totals), worst)), strict=True)
        return {key: sum(share[key] for share in shares) for key in totals} | {"ratio_error": max(errors)}

    def _weigh(self, buffer: ReplayBuffer, minibatch: Minibatch, seed: int) -> TensorDict:
        mine = buffer.read(minibatch.rows, 0, self._objective.columns).to_dict()
        places, parts = zip(*self._ranks.gather((minibatch.places, mine)), strict=True)
        order = torch.from_numpy(np.concatenate(places).argsort())
        rows = TensorDict({key: torch.cat([part[key] for part in parts])[order] for key in mine}, len(order))
        chunks = buffer.iterations[max(buffer.iterations)].chunks
        return self._objective.weigh(rows, minibatch.lengths, chunks, np.random.default_rng(seed))

    def _rescore(self, buffer: ReplayBuffer, iteration: int) -> dict[str, float]:
        """Make `old_logp` the learner's own, where acting had older weights or rounded otherwise."""
        data, logp = buffer.iterations[iteration].data, self.passes.log_probs(buffer, iteration)
        worst = ((logp - data["old_logp"]).expm1().abs() * (data["executed"] > 0)[..., None, None]).max().item()
        if self._stale:
            data["behaviour_logp"] = data["old_logp"]
        data["old_logp"] = logp
        return {"acting_ratio_error": max(self._ranks.gather(worst))}
