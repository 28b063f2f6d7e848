"""The policy update: epochs of minibatches, each summed over micro-batches and ranks into one gradient."""

from collections import defaultdict
from functools import partial
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDict

from vla_rl.config import schema
from vla_rl.learner.micro_batch import MicroBatchRunner
from vla_rl.learner.on_policy.objective import Objective, draw_by_advantage
from vla_rl.learner.optimizer import Optimizer
from vla_rl.learner.sharding import ParallelModel
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer
from vla_rl.rollout.collector import Progress
from vla_rl.runtime.ranks import Ranks


class PolicyUpdater:
    def __init__(
        self,
        model: ParallelModel,
        runner: MicroBatchRunner,
        objective: Objective,
        optimizers: dict[str, Optimizer],
        settings: schema.Learner,
        target_kl: float | None,
        ranks: Ranks,
    ) -> None:
        self._model = model
        self._runner = runner
        self._objective = objective
        self._optimizers = optimizers
        self._settings = settings
        self._target_kl = target_kl
        self._ranks = ranks

    def train(
        self, buffer: ReplayBuffer, rng: np.random.Generator, value_only: bool, progress: Progress
    ) -> dict[str, float]:
        """Train on the buffer. Return the metrics, averaged over the optimizer steps that were taken."""
        minibatches: list[Minibatch] = []
        for _ in range(self._settings.epochs):
            minibatches += buffer.sample(self._settings.minibatches, rng, self._ranks)

        steps: list[dict[str, float]] = []
        for index, minibatch in enumerate(minibatches):
            progress(index, len(minibatches))
            seed = int(rng.integers(2**32))
            attempt = partial(self.accumulate_gradient, buffer, minibatch, value_only, seed)
            metrics = self._runner.retry_if_out_of_memory(attempt)
            if steps and self._target_kl is not None and metrics["step_kl"] > self._target_kl:
                break
            if "critic" in self._optimizers:
                critic_grad_norm = self._optimizers["critic"].step()
                if critic_grad_norm is not None:
                    metrics["critic_grad_norm"] = critic_grad_norm
            grad_norm = self._optimizers["policy"].step()
            if grad_norm is not None:
                steps.append(metrics | {"grad_norm": grad_norm})
        self._model.agent.zero_grad()
        progress(len(minibatches), len(minibatches))
        return self._summarize(steps)

    def accumulate_gradient(
        self, buffer: ReplayBuffer, minibatch: Minibatch, value_only: bool, seed: int = 0
    ) -> dict[str, float]:
        """Leave the minibatch's gradient in the parameters. Return its metrics, over all ranks."""
        self._model.agent.zero_grad()
        rng = np.random.default_rng(seed)
        rows = self._gather_weight_columns(buffer, minibatch)
        loss_weights = self._objective.loss_weights(
            rows,
            episode_actions=torch.tensor(minibatch.all_rows["episode_actions"]),
            episode_chunks=torch.tensor(minibatch.all_rows["episode_chunks"]),
            max_chunks=buffer.newest.max_chunks,
            rng=rng,
        )
        if self._settings.chunk_share < 1:
            drawn, loss_weights = draw_by_advantage(rows["advantage"], loss_weights, self._settings.chunk_share, rng)
            minibatch = minibatch.select(drawn)

        totals: dict[str, float] = defaultdict(float)
        ratio_error = 0.0
        for _, batch in self._runner.batches(buffer, minibatch, self._objective.loss_columns, loss_weights):
            decision, values = self._runner.score(batch, value_only)
            output = self._objective.loss(batch, decision, values)
            self._runner.backward(output.loss)
            ratio_error = max(ratio_error, output.ratio_error.item())
            for key, value in output.metrics.items():
                totals[key] += value.item() / self._model.tp_size  # tensor-parallel ranks run the same rows

        all_totals, all_ratio_errors = zip(*self._ranks.all_gather((dict(totals), ratio_error)), strict=True)
        metrics = {key: sum(rank_totals[key] for rank_totals in all_totals) for key in totals}
        metrics["ratio_error"] = max(all_ratio_errors)
        return metrics

    def _gather_weight_columns(self, buffer: ReplayBuffer, minibatch: Minibatch) -> TensorDict:
        """Return the few columns that the loss weights depend on, for all ranks' rows of the minibatch."""
        own_columns = buffer.read(minibatch.rows, self._objective.weight_columns).to_dict()
        all_positions, all_columns = zip(*self._ranks.all_gather((minibatch.positions, own_columns)), strict=True)
        order = torch.from_numpy(np.concatenate(all_positions).argsort())
        rows = TensorDict(batch_size=len(order))
        for key in own_columns:
            rows[key] = torch.cat([columns[key] for columns in all_columns])[order]
        return rows

    def _summarize(self, steps: list[dict[str, float]]) -> dict[str, float]:
        summary = {}
        if steps:
            summary = {key: fmean(step[key] for step in steps if key in step) for key in steps[0]}
            del summary["ratio_error"]
            summary["first_ratio_error"] = steps[0]["ratio_error"]
            summary["lr"] = self._settings.lr * self._optimizers["policy"].scale
        summary["optimizer_steps"] = len(steps)
        summary["skipped_steps"] = sum(optimizer.skipped_steps for optimizer in self._optimizers.values())
        return summary
