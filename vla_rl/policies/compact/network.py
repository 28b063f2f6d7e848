"""The compact network: the instruction steers a convolution stem, whose keypoints and the state feed an MLP."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, silu

LANGUAGE_WIDTH = 64
CHANNELS = 32
KEYPOINTS = 16
MAX_WORDS = 48


class Language(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, LANGUAGE_WIDTH)
        self.places = nn.Embedding(MAX_WORDS, LANGUAGE_WIDTH)
        self.mix = nn.Linear(LANGUAGE_WIDTH, LANGUAGE_WIDTH)

    def forward(self, prompt: Tensor) -> Tensor:
        real = (prompt >= 0)[..., None]
        # A word meets its place before the sum, so "red on blue" differs from "blue on red".
        words = silu(self.mix(self.words(prompt.clamp(min=0)) + self.places.weight[: prompt.shape[1]]))
        return (words * real).sum(1) / real.sum(1).sqrt()


class KeypointEncoder(nn.Module):
    """One camera to keypoints: where in the image each learned feature is."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, CHANNELS, 4, stride=4)
        self.film = nn.Linear(LANGUAGE_WIDTH, 2 * CHANNELS)
        self.context = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.heat = nn.Conv2d(CHANNELS, KEYPOINTS, 1)

    def forward(self, image: Tensor, language: Tensor) -> Tensor:
        scale, shift = self.film(language)[..., None, None].chunk(2, dim=1)
        pixels = image.permute(0, 3, 1, 2).to(language.dtype) / 64 - 2
        features = relu(torch.addcmul(shift, self.patches(pixels), 1 + scale))
        heat = self.heat(relu(self.context(features)))
        axis = torch.linspace(-1, 1, heat.shape[-1], device=heat.device, dtype=heat.dtype)
        return (heat.flatten(2).softmax(-1) @ torch.cartesian_prod(axis, axis)).flatten(1).clone()  # no view, for FSDP


class Trunk(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.second = nn.Linear(width, width)
        self.third = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = silu(self.first(x))
        return self.norm(x + self.third(silu(self.second(x))))
