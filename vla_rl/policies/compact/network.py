"""The compact network: the instruction steers a convolution stem, whose keypoints and the state feed an MLP.

The attributes of the modules are the names in saved checkpoints. B is the batch.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, silu

LANGUAGE_WIDTH = 64
CHANNELS = 32
KEYPOINTS = 16
MAX_WORDS = 48


class InstructionEncoder(nn.Module):
    """Pools the words of an instruction into one embedding."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, LANGUAGE_WIDTH)
        self.places = nn.Embedding(MAX_WORDS, LANGUAGE_WIDTH)  # the position embedding
        self.mix = nn.Linear(LANGUAGE_WIDTH, LANGUAGE_WIDTH)

    def forward(self, prompt: Tensor) -> Tensor:
        """Turn word ids [B, length], which are negative for padding, into [B, LANGUAGE_WIDTH]."""
        mask = (prompt >= 0)[..., None]
        word_embeddings = self.words(prompt.clamp(min=0))
        position_embeddings = self.places.weight[: prompt.shape[1]]
        # Each word is mixed with its position before the sum, so "red on blue" differs from "blue on red".
        mixed = silu(self.mix(word_embeddings + position_embeddings))
        return (mixed * mask).sum(1) / mask.sum(1).sqrt()


class KeypointEncoder(nn.Module):
    """Finds keypoints in one camera's image: where each learned feature is, by a spatial softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, CHANNELS, 4, stride=4)
        self.film = nn.Linear(LANGUAGE_WIDTH, 2 * CHANNELS)  # the instruction's scale and shift for each channel
        self.context = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.heat = nn.Conv2d(CHANNELS, KEYPOINTS, 1)

    def forward(self, image: Tensor, language_embedding: Tensor) -> Tensor:
        """Turn square uint8 images [B, size, size, 3] into coordinates [B, 2 * KEYPOINTS] in [-1, 1]."""
        scale, shift = self.film(language_embedding)[..., None, None].chunk(2, dim=1)
        pixels = image.permute(0, 3, 1, 2).to(language_embedding.dtype) / 64 - 2
        features = relu(torch.addcmul(shift, self.patches(pixels), 1 + scale))
        features = relu(self.context(features))
        heatmaps = self.heat(features)

        axis = torch.linspace(-1, 1, heatmaps.shape[-1], device=heatmaps.device, dtype=heatmaps.dtype)
        grid = torch.cartesian_prod(axis, axis)
        keypoints = heatmaps.flatten(2).softmax(-1) @ grid
        return keypoints.flatten(1).clone()  # FSDP needs an output that is not a view


class Trunk(nn.Module):
    """An MLP with one residual block."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(input_width, width)
        self.second = nn.Linear(width, width)
        self.third = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = silu(self.first(x))
        residual = self.third(silu(self.second(x)))
        return self.norm(x + residual)
