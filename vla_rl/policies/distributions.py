"""Action distributions. Acting and scoring both go through these, so the PPO ratio starts at 1."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Distribution(Protocol):
    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Each row draws from its own generator, so its result does not depend on the rest of the batch."""

    def log_prob(self, choice: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Tokens:
    """Independent choices among bins. `logits` is [B, ..., bins]; temperature 0 is greedy, and is scored as 1."""

    def __init__(self, logits: Tensor, temperature: float) -> None:
        self._greedy = temperature == 0
        self.log_probs = (logits.float() / (temperature or 1.0)).log_softmax(-1)

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        if self._greedy:
            return self.log_probs.argmax(-1)
        cumulative = self.log_probs.exp().cumsum(-1)
        uniform = torch.from_numpy(np.stack([rng.random(cumulative.shape[1:-1], np.float32) for rng in rngs]))
        threshold = uniform.to(cumulative.device)[..., None] * cumulative[..., -1:]
        return (cumulative[..., :-1] <= threshold).sum(-1)

    def log_prob(self, choice: Tensor) -> Tensor:
        return self.log_probs.gather(-1, choice[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        # An impossible bin has log p = -inf, and 0 * inf would be NaN in the value and in the gradient.
        finite = self.log_probs.clamp(min=torch.finfo(torch.float32).min)
        return -(finite.exp() * finite).sum(-1)
