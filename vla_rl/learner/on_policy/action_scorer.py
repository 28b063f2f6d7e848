"""Log-probabilities of an iteration's actions, for the rewards that compare two policies on one base."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vla_rl.learner.micro_batch import MicroBatchRunner
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.runtime.ranks import Ranks


class ActionScorer:
    """Scores the buffer's newest iteration. `mask` [N, chunks, K] flags all ranks' actions that are trained on."""

    def __init__(self, runner: MicroBatchRunner, buffer: ReplayBuffer, mask: Tensor, ranks: Ranks) -> None:
        self.mask = mask
        self._runner = runner
        self._buffer = buffer
        self._ranks = ranks

    @cached_property
    def base_logp(self) -> Tensor:
        return self._runner.log_probs(self._buffer, adapter=None)

    @cached_property
    def policy_logp(self) -> Tensor:
        """Scored in the same batches as what it is compared with. Acting's differ by rounding, or by staleness."""
        return self._runner.log_probs(self._buffer)

    def adapter_logp(self, adapter: str, episodes: np.ndarray | None = None) -> Tensor:
        return self._runner.log_probs(self._buffer, adapter, episodes)

    def sum_by_action(self, column: Tensor) -> Tensor:
        """Turn this rank's column of values for each token into all ranks' values for each action, like `mask`."""
        storage = self._buffer.newest
        own_sums = column[: len(storage.episode_ids), : storage.max_chunks].sum(-1)
        sums = torch.zeros(self.mask.shape)
        for episodes, rank_sums in self._ranks.all_gather((storage.episode_ids.tolist(), own_sums)):
            sums[episodes] = rank_sums
        return torch.where(self.mask, sums, 0.0)
