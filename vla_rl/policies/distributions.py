"""Action distributions. Acting and scoring both go through these, so the PPO ratio starts at 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor


class Distribution(Protocol):
    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Each row draws from its own generator, so its result does not depend on the rest of the batch."""

    def log_prob(self, choice: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Truncation(NamedTuple):
    top_k: int | None = None
    top_p: float | None = None

    def support(self, logits: Tensor) -> Tensor:
        """The k likeliest bins, and of those each whose likelier ones total less than p."""
        ranked, order = logits.sort(dim=-1, descending=True, stable=True)
        kept = (torch.arange(logits.shape[-1], device=logits.device) < (self.top_k or math.inf)).expand_as(ranked)
        if self.top_p is not None and self.top_p < 1:
            shares = ranked.masked_fill(~kept, -torch.inf).softmax(-1)
            kept = kept & (shares.cumsum(-1) - shares < self.top_p)
        return kept.scatter(-1, order, kept)


class Tokens:
    """Independent choices among bins. `logits` is [B, ..., bins]; temperature 0 is greedy, and is scored as 1.

    The support moves with the weights. So that an earlier choice never becomes impossible, `scored` is kept in it.
    """

    def __init__(
        self,
        logits: Tensor,
        temperature: float,
        truncation: Truncation | None = None,
        scored: Tensor | None = None,
    ) -> None:
        self._greedy, logits = temperature == 0, logits.float() / (temperature or 1.0)
        if truncation and any(truncation):
            support = truncation.support(logits.detach())
            support = support if scored is None else support.scatter(-1, scored[..., None], True)
            logits = logits.masked_fill(~support, -torch.inf)
        self.log_probs = logits.log_softmax(-1)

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


class Gaussian:
    """Independent values around `mean`. A deviation of 0 gives the mean, whose log-probability counts as 0."""

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        self.mean, self.deviation = torch.broadcast_tensors(mean.float(), deviation.float())
        self._random = self.deviation > 0
        self._safe = torch.where(self._random, self.deviation, 1.0)

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        return self.mean + self.deviation * standard_normal(rngs, self.mean.shape[1:], self.mean.device)

    def log_prob(self, choice: Tensor) -> Tensor:
        distance = (choice - self.mean) / self._safe
        return (-(distance**2) / 2 - self._safe.log() - math.log(2 * math.pi) / 2) * self._random

    def entropy(self) -> Tensor:
        return (self._safe.log() + math.log(2 * math.pi * math.e) / 2) * self._random


class Laplace(Gaussian):
    """The distribution whose likelihood an L1 loss maximises. `deviation` is its scale b."""

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        draws = np.stack([rng.laplace(size=self.mean.shape[1:]) for rng in rngs])
        return self.mean + self.deviation * torch.from_numpy(draws).to(self.mean)

    def log_prob(self, choice: Tensor) -> Tensor:
        return (-(choice - self.mean).abs() / self._safe - (2 * self._safe).log()) * self._random

    def entropy(self) -> Tensor:
        return ((2 * self._safe).log() + 1) * self._random


def standard_normal(rngs: Sequence[np.random.Generator], shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack([rng.standard_normal(tuple(shape), np.float32) for rng in rngs])).to(device)
