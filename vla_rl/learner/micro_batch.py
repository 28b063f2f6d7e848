"""Running the agent over rows of the buffer, in micro-batches that every rank has equally many of."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.config import schema
from vla_rl.errors import OutOfMemory
from vla_rl.learner.memory import halve_micro_batch, is_out_of_memory, warn_of_recomputing
from vla_rl.learner.row_plan import Pass, fixed_pass_sizes, plan_minibatch
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.base import Decision, Inputs
from vla_rl.policies.lora.inject import DEFAULT_ADAPTER, use_adapter
from vla_rl.policies.tuning import recompute_blocks
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer
from vla_rl.runtime.devices import release_memory
from vla_rl.runtime.ranks import Ranks

T = TypeVar("T")


class MicroBatchRunner:
    def __init__(self, model: ParallelModel, settings: schema.Learner, temperature: float, ranks: Ranks) -> None:
        self.micro_batch = settings.micro_batch
        # In bfloat16, another batch shape or a key-value cache can move a ratio by as much as the clip allows.
        self.low_precision = model.agent.policy.dtype != torch.float32
        self._model = model
        self._agent = model.agent
        self._minibatches = settings.minibatches
        self._chunk_share = settings.chunk_share
        self._may_recompute_more = settings.activation_checkpointing == "auto"
        self._temperature = temperature
        self._ranks = ranks

    def batches(
        self, buffer: ReplayBuffer, minibatch: Minibatch, columns: Sequence[str] = (), extra: TensorDict | None = None
    ) -> Iterator[tuple[np.ndarray, TensorDict]]:
        """Yield the rows that this rank runs in each micro-batch, whichever rank holds them, and the batch to run.

        The batch has what `score` reads, `executed`, and the buffer's further `columns`. `extra` holds columns from
        elsewhere for all ranks' rows of the minibatch. Padding has zeros in those, and in `executed`.
        """
        passes = plan_minibatch(minibatch.all_rows, self._ranks.world_size, self.pass_sizes(minibatch))
        wanted = ["state", "prompt", "choice", "executed", *columns]

        for this_pass in self._model.accumulate_gradients(passes):
            batch = self._fetch(buffer, minibatch.all_rows, this_pass, wanted)
            positions = this_pass.positions[self._ranks.rank]
            count = this_pass.counts[self._ranks.rank]
            if extra is not None:
                batch.update(extra[torch.from_numpy(positions)].to(self._agent.policy.device))

            padded_size = this_pass.size if self._needs_fixed_shape else len(positions)
            if count < padded_size:
                batch = _pad(batch, count, padded_size, zeroed=["executed", *(() if extra is None else extra.keys())])
            yield minibatch.all_rows[positions[:count]], self._model.all_gather_batch(batch)

    @property
    def _needs_fixed_shape(self) -> bool:
        return self.low_precision or self._model.tp_size > 1

    def pass_sizes(self, minibatch: Minibatch) -> dict[bool, int]:
        """Return the most rows that a rank brings to a pass, by whether their frozen prefix is stored.

        Scoring and training get the same, and so round alike.
        """
        limit = max(1, self.micro_batch // self._model.tp_size)
        if not self._needs_fixed_shape:
            return {True: limit, False: limit}
        return fixed_pass_sizes(
            minibatch.epoch_has_prefix, self._minibatches, self._ranks.world_size, limit, self._chunk_share
        )

    def _fetch(self, buffer: ReplayBuffer, all_rows: np.ndarray, this_pass: Pass, columns: list[str]) -> TensorDict:
        """Read the pass's rows that this rank holds, and trade them for those that it runs."""
        ranks = self._ranks
        device = self._agent.policy.device
        rows_by_rank = [all_rows[positions] for positions in this_pass.positions]
        held_by_rank = [rows[rows["rank"] == ranks.rank] for rows in rows_by_rank]
        held = np.concatenate(held_by_rank)

        if rows_by_rank[ranks.rank]["has_prefix"][0]:
            batch = buffer.read(held, columns).to(device)
            batch["prefix"] = buffer.read_prefixes(held, device)
        else:
            batch = buffer.read(held, ["images", *columns]).to(device)
        if all((rows["rank"] == rank).all() for rank, rows in enumerate(rows_by_rank)):
            return batch

        sent = [len(rows) for rows in held_by_rank]
        received = np.bincount(rows_by_rank[ranks.rank]["rank"], minlength=ranks.world_size).tolist()
        fetched = TensorDict(batch_size=[sum(received)])
        for key in sorted(batch.keys(include_nested=True, leaves_only=True), key=str):
            fetched[key] = ranks.all_to_all(batch[key], sent, received)
        return fetched

    def score(self, batch: TensorDict, value_only: bool = False, with_value: bool = True) -> tuple[Decision, Tensor]:
        inputs = Inputs(batch.get("images", None), batch["state"], batch["prompt"])
        if "prefix" in batch:
            inputs = inputs.with_prefix(batch["prefix"].to_dict())
        return self._agent(inputs, batch["choice"], self._temperature, value_only, with_value)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate a loss whose weights are already global. This undoes FSDP's averaging over the ranks."""
        (loss * self._model.dp_size).backward()

    def retry_if_out_of_memory(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` with more recomputation, or else with smaller micro-batches, until it fits.

        FSDP cannot repeat a broken pass, so a sharded model raises `OutOfMemory`, and the ranks start afresh.
        """
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._model.is_sharded:
                    raise OutOfMemory(str(error)) from None
            release_memory()  # only here has the traceback let go of the activations
            self._save_memory()

    def _save_memory(self) -> None:
        if self._may_recompute_more and self._agent.policy.recomputed_share < 1:
            warn_of_recomputing()
            for network in self._agent.networks():
                recompute_blocks(network, share=1)
        else:
            self.micro_batch = halve_micro_batch(self.micro_batch)

    def log_probs(
        self, buffer: ReplayBuffer, adapter: str | None = DEFAULT_ADAPTER, episodes: np.ndarray | None = None
    ) -> Tensor:
        """Score the newest iteration's choices again, or only those of some episodes. `adapter=None` is the base.

        The result is a column like `behaviour_logp`, which is zero in the rows that are not trained on.
        """
        return self.score_rows(buffer, newest_rows(buffer, self._ranks, episodes), adapter)

    def score_rows(
        self, buffer: ReplayBuffer, minibatch: Minibatch | None, adapter: str | None = DEFAULT_ADAPTER
    ) -> Tensor:
        """Do as `log_probs` does, for some of the newest iteration's rows."""
        storage = buffer.newest
        column = torch.zeros_like(storage.data["behaviour_logp"])
        if minibatch is None:
            return column

        @torch.no_grad()
        def score_share() -> tuple[np.ndarray, Tensor]:
            scored_rows = []
            logps = []
            for rows, batch in self.batches(buffer, minibatch):
                decision, _ = self.score(batch, with_value=False)
                scored_rows.append(rows)
                logps.append(self._model.local_rows(decision.logp)[: len(rows)].cpu())
            return np.concatenate(scored_rows), torch.cat(logps)

        with use_adapter(self._agent.policy, adapter):
            share = self.retry_if_out_of_memory(score_share)
        for rows, logp in self._ranks.all_gather(share):
            is_held = rows["rank"] == self._ranks.rank
            column[storage.index(rows["episode"][is_held], rows["chunk"][is_held])] = logp[torch.from_numpy(is_held)]
        return column


def newest_rows(buffer: ReplayBuffer, ranks: Ranks, episodes: np.ndarray | None = None) -> Minibatch | None:
    """Return the newest iteration's rows that are trained on, shuffled, or None if there are none."""
    rng = np.random.default_rng(0)
    return next(buffer.sample(1, rng, ranks, max(buffer.iterations), episodes), None)


def _pad(batch: TensorDict, count: int, size: int, zeroed: list[str]) -> TensorDict:
    """Keep `count` rows, and fill up to `size` with copies of the first, from which nothing is learned."""
    sources = torch.arange(size)
    sources[count:] = 0
    padded = batch[sources]
    for key in zeroed:
        padded[key][count:] = 0
    return padded


def executed_mask(executed: Tensor, chunk: int) -> Tensor:
    """Turn counts of executed actions, [...], into flags for each of a chunk's actions, [..., chunk]."""
    return torch.arange(chunk, device=executed.device) < executed[..., None]
