"""One denoising step as a distribution. Time runs from 1, noise, to 0, actions: step k of N starts at 1 - k/N."""

import math

import torch
from torch import Tensor, nn

from vla_rl.policies.distributions import Gaussian

_SMALLEST, _LARGEST = 0.08, 0.16  # flow-noise's range of deviations


def sde_step(x: Tensor, velocity: Tensor, step: Tensor, steps: int, noise_level: Tensor) -> Gaussian:
    """Flow-SDE: noise, and the drift that keeps the marginals of the ODE. `step` and `noise_level` are [B].

    A noise level of 0 gives the plain Euler step.
    """
    time, size = (1 - step / steps)[:, None, None], 1 / steps
    # At the first step 1 - t is 0, and the second step's value stands in.
    variance = noise_level[:, None, None] ** 2 * time / (1 - time).clamp(min=size)
    mean = x - size * velocity - variance * size / (2 * time) * (x + (1 - time) * velocity)
    return Gaussian(mean, (variance * size).sqrt())


class NoiseHead(nn.Sequential):
    """Flow-noise: each value's deviation, learned from the expert's hidden state."""

    def __init__(self, width: int, action_width: int) -> None:
        super().__init__(
            nn.Linear(width, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, action_width), nn.Tanh()
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return _SMALLEST * torch.exp(math.log(_LARGEST / _SMALLEST) * (super().forward(hidden) + 1) / 2)
