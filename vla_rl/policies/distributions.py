"""Action distributions. Acting and scoring both go through these, so the PPO ratio starts at 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn


class Distribution(Protocol):
    """A batch of distributions over choices [B, ...], whose elements are independent."""

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Sample each row from its own generator, so that its result does not depend on the rest of the batch."""

    def log_prob(self, choice: Tensor) -> Tensor:
        """Return the log-probability of each element of `choice`."""

    def entropy(self) -> Tensor:
        """Return the entropy of each element."""


class Truncation(NamedTuple):
    """The limits of top-k and top-p (nucleus) sampling."""

    top_k: int | None = None
    top_p: float | None = None

    def support(self, logits: Tensor) -> Tensor:
        """Return a mask of the bins that may be sampled, shaped like `logits` [..., bins].

        Of the `top_k` likeliest bins, each is kept if the likelier ones have a total probability below `top_p`.
        """
        sorted_logits, order = logits.sort(dim=-1, descending=True, stable=True)
        positions = torch.arange(logits.shape[-1], device=logits.device)
        top_k = self.top_k or math.inf
        kept = (positions < top_k).expand_as(sorted_logits)
        if self.top_p is not None and self.top_p < 1:
            probs = sorted_logits.masked_fill(~kept, -torch.inf).softmax(-1)
            likelier_mass = probs.cumsum(-1) - probs
            kept = kept & (likelier_mass < self.top_p)
        return kept.scatter(-1, order, kept)  # undoes the sort


class Tokens:
    """Independent categorical distributions. `logits` is [B, ..., bins]. Temperature 0 is greedy, and is scored as 1.

    A truncated support moves with the weights. So that an earlier choice never becomes impossible, the tokens `scored`
    [B, ...] are always kept in it.
    """

    def __init__(
        self,
        logits: Tensor,
        temperature: float,
        truncation: Truncation | None = None,
        scored: Tensor | None = None,
    ) -> None:
        self._greedy = temperature == 0
        scoring_temperature = 1.0 if self._greedy else temperature
        logits = logits.float() / scoring_temperature
        if truncation is not None and (truncation.top_k or truncation.top_p):
            support = truncation.support(logits.detach())
            if scored is not None:
                support = support.scatter(-1, scored[..., None], True)
            logits = logits.masked_fill(~support, -torch.inf)
        self.log_probs = logits.log_softmax(-1)

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        if self._greedy:
            return self.log_probs.argmax(-1)

        # Invert the cumulative distribution: the token is the number of bins that end at or below a uniform draw.
        cdf = self.log_probs.exp().cumsum(-1)
        total = cdf[..., -1:]  # 1, but for rounding
        row_shape = cdf.shape[1:-1]
        draws = np.stack([rng.random(row_shape, np.float32) for rng in rngs])
        threshold = torch.from_numpy(draws).to(cdf.device)[..., None] * total
        return (cdf[..., :-1] <= threshold).sum(-1)

    def log_prob(self, choice: Tensor) -> Tensor:
        return self.log_probs.gather(-1, choice[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        # An impossible bin has log p = -inf, and 0 * inf would be NaN in the value and in the gradient.
        log_probs = self.log_probs.clamp(min=torch.finfo(torch.float32).min)
        return -(log_probs.exp() * log_probs).sum(-1)


class Gaussian:
    """Independent normal distributions. A `deviation` of 0 gives the mean, with a log-probability and entropy of 0."""

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        self.mean, self.deviation = torch.broadcast_tensors(mean.float(), deviation.float())
        self._is_random = self.deviation > 0
        self._safe_deviation = torch.where(self._is_random, self.deviation, 1.0)  # has a logarithm, and can divide

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        noise = standard_normal(rngs, self.mean.shape[1:], self.mean.device)
        return self.mean + self.deviation * noise

    def log_prob(self, choice: Tensor) -> Tensor:
        z_score = (choice - self.mean) / self._safe_deviation
        log_density = -(z_score**2) / 2 - self._safe_deviation.log() - math.log(2 * math.pi) / 2
        return log_density * self._is_random

    def entropy(self) -> Tensor:
        entropy = self._safe_deviation.log() + math.log(2 * math.pi * math.e) / 2
        return entropy * self._is_random


class Laplace(Gaussian):
    """Independent Laplace distributions, whose likelihood an L1 loss maximises. `deviation` is the scale b."""

    def sample(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        draws = np.stack([rng.laplace(size=self.mean.shape[1:]) for rng in rngs])
        noise = torch.from_numpy(draws).to(self.mean)
        return self.mean + self.deviation * noise

    def log_prob(self, choice: Tensor) -> Tensor:
        distance = (choice - self.mean).abs()
        log_density = -distance / self._safe_deviation - (2 * self._safe_deviation).log()
        return log_density * self._is_random

    def entropy(self) -> Tensor:
        entropy = (2 * self._safe_deviation).log() + 1
        return entropy * self._is_random


class LearnedScale(nn.Module):
    """The scale of the exploration noise, with one parameter for each of an action's values."""

    def __init__(self, action_size: int, initial_scale: float) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.full((action_size,), math.log(initial_scale)))

    def forward(self) -> Tensor:
        return self.log_scale.exp()


def standard_normal(rngs: Sequence[np.random.Generator], shape: Sequence[int], device: torch.device) -> Tensor:
    """Return float32 noise [len(rngs), *shape], with each row drawn from its own generator."""
    draws = np.stack([rng.standard_normal(tuple(shape), np.float32) for rng in rngs])
    return torch.from_numpy(draws).to(device)
