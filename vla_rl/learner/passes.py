"""Running the agent over rows of the buffer, in micro-batches that every rank has equally many of."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.config.schema import Config
from vla_rl.learner.memory import MicroBatch
from vla_rl.learner.sharding import Layout
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Decision, Inputs
from vla_rl.policies.lora import OWN, using
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer


class Passes:
    def __init__(self, agent: Agent, layout: Layout, config: Config, ranks: Ranks) -> None:
        self._agent, self._layout, self._temperature, self._ranks = agent, layout, config.rollout.temperature, ranks
        self.micro_batch = MicroBatch(config.learner.micro_batch, sharded=layout.actor is not agent)
        # In bfloat16, another batch shape or a key-value cache can move a ratio by as much as the clip allows.
        self.coarse = agent.policy.dtype != torch.float32

    def batches(
        self, buffer: ReplayBuffer, minibatch: Minibatch, extra: TensorDict | None = None
    ) -> Iterator[tuple[np.ndarray, TensorDict]]:
        """This rank's rows, and what is to be run. `extra` has more columns for all ranks' rows; padding gets zeros."""
        size, first = max(1, self.micro_batch.size // self._layout.peers), 0
        for rows in buffer.split(minibatch, size):
            batch = buffer.read(rows, at_least=size if self.coarse or self._layout.peers > 1 else 1)
            batch["images"] = batch.pop("seen", batch["images"])
            places, first = torch.from_numpy(minibatch.places[first : first + len(rows)]), first + len(rows)
            for key, column in extra.items() if extra is not None else ():
                batch[key] = torch.cat([column[places], column.new_zeros(len(batch) - len(rows), *column.shape[1:])])
            yield rows, self._layout.pool(batch.to(self._agent.policy.device))

    def score(self, batch: TensorDict, value_only: bool = False, valued: bool = True) -> tuple[Decision, Tensor]:
        inputs = Inputs(batch["images"], batch["state"], batch["prompt"])
        return self._agent(inputs, batch["choice"], self._temperature, value_only, valued)

    def backward(self, loss: Tensor) -> None:
        (loss * self._layout.data_ranks).backward()  # FSDP averages over them, and the weights are already global

    def log_probs(
        self, buffer: ReplayBuffer, iteration: int, adapter: str | None = OWN, only: np.ndarray | None = None
    ) -> Tensor:
        """A column like `old_logp`, for the iteration's rows that are trained on. It is zero elsewhere."""
        steps = buffer.iterations[iteration]
        column = torch.zeros_like(steps.data["old_logp"])
        everything = list(buffer.sample(1, np.random.default_rng(0), self._ranks, iteration, only))

        @torch.no_grad()
        def fill() -> None:
            for rows, batch in self.batches(buffer, everything[0]) if everything else ():
                logp = self._layout.own(self.score(batch, valued=False)[0].logp)
                column[steps.index(rows[:, 1:])] = logp[: len(rows)].cpu()

        with using(self._agent.policy, adapter):
            self.micro_batch.fit(fill)
        return column
