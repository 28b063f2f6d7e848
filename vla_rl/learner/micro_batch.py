"""Running the agent over rows of the buffer, in micro-batches that every rank has equally many of."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.errors import OutOfMemory
from vla_rl.learner.memory import halve_micro_batch, is_out_of_memory
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.base import Decision, Inputs
from vla_rl.policies.lora.inject import DEFAULT_ADAPTER, use_adapter
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer
from vla_rl.runtime.devices import release_memory
from vla_rl.runtime.ranks import Ranks

T = TypeVar("T")


class MicroBatchRunner:
    def __init__(self, model: ParallelModel, micro_batch: int, temperature: float, ranks: Ranks) -> None:
        self.micro_batch = micro_batch
        # In bfloat16, another batch shape or a key-value cache can move a ratio by as much as the clip allows.
        self.low_precision = model.agent.policy.dtype != torch.float32
        self._model = model
        self._agent = model.agent
        self._temperature = temperature
        self._ranks = ranks

    def batches(
        self, buffer: ReplayBuffer, minibatch: Minibatch, columns: Sequence[str] = (), extra: TensorDict | None = None
    ) -> Iterator[tuple[np.ndarray, TensorDict]]:
        """Yield this rank's rows of each micro-batch, and the batch to run.

        The batch has what `score` reads, `executed`, and the buffer's further `columns`. `extra` holds columns from
        elsewhere for all ranks' rows of the minibatch, in which padding gets zeros.
        """
        tp_size = self._model.tp_size
        size = max(1, self.micro_batch // tp_size)
        needs_fixed_shape = self.low_precision or tp_size > 1
        images = "image_features" if self._agent.reuses_vision else "images"
        wanted = [images, "state", "prompt", "choice", "executed", *columns]

        for micro_batch in minibatch.split(size):
            rows = micro_batch.rows
            batch = buffer.read(rows, wanted, at_least=size if needs_fixed_shape else 1)
            batch["images"] = batch.pop(images)
            if extra is not None:
                positions = torch.from_numpy(micro_batch.positions)
                for key, column in extra.items():
                    padding = column.new_zeros(len(batch) - len(rows), *column.shape[1:])
                    batch[key] = torch.cat([column[positions], padding])
            yield rows, self._model.all_gather_batch(batch.to(self._agent.policy.device))

    def score(self, batch: TensorDict, value_only: bool = False, with_value: bool = True) -> tuple[Decision, Tensor]:
        inputs = Inputs(batch["images"], batch["state"], batch["prompt"])
        return self._agent(inputs, batch["choice"], self._temperature, value_only, with_value)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate a loss whose weights are already global. This undoes FSDP's averaging over the ranks."""
        (loss * self._model.dp_size).backward()

    def retry_if_out_of_memory(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` with smaller micro-batches until it fits.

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
            self.micro_batch = halve_micro_batch(self.micro_batch)

    def log_probs(
        self, buffer: ReplayBuffer, adapter: str | None = DEFAULT_ADAPTER, episodes: np.ndarray | None = None
    ) -> Tensor:
        """Score the newest iteration's choices again, or only those of some episodes. `adapter=None` is the base.

        The result is a column like `behaviour_logp`, which is zero in the rows that are not trained on.
        """
        storage = buffer.newest
        column = torch.zeros_like(storage.data["behaviour_logp"])
        rng = np.random.default_rng(0)
        minibatch = next(buffer.sample(1, rng, self._ranks, max(buffer.iterations), episodes), None)
        if minibatch is None:
            return column

        @torch.no_grad()
        def fill_column() -> None:
            for rows, batch in self.batches(buffer, minibatch):
                decision, _ = self.score(batch, with_value=False)
                logp = self._model.local_rows(decision.logp)
                column[storage.index(rows["episode"], rows["chunk"])] = logp[: len(rows)].cpu()

        with use_adapter(self._agent.policy, adapter):
            self.retry_if_out_of_memory(fill_column)
        return column


def executed_mask(executed: Tensor, chunk: int) -> Tensor:
    """Turn counts of executed actions, [...], into flags for each of a chunk's actions, [..., chunk]."""
    return torch.arange(chunk, device=executed.device) < executed[..., None]
