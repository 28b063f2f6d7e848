"""A policy family: an MLP on a few pixels, the instruction's words and the state, with Gaussian actions.

python examples/family.py checkpoints/mlp
train-vla policy.path=checkpoints/mlp policy.family=examples/family.py:load run.dir=checkpoints/mlp_run
"""

import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from vla_rl import UserError
from vla_rl.policies.base import PAD, Decision, Inputs, Part, Policy
from vla_rl.policies.distributions import Gaussian
from vla_rl.policies.images import Resize
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import View

IMAGE_SIZE = 16
VOCABULARY_SIZE = 64  # words are hashed into this many ids
HIDDEN_SIZE = 64
ACTION_STD = 0.3  # at temperature 1


class Mlp(Policy):
    family = "mlp"

    def __init__(self) -> None:
        super().__init__()
        self.view = View(("scene",), IMAGE_SIZE, Resize(IMAGE_SIZE))
        self.horizon = 2  # actions that are predicted
        self.chunk = 2  # how many of them are executed
        self.action_size = 7
        self.state_size = 8
        self.feature_size = HIDDEN_SIZE
        self.trunk = nn.Linear(3 * IMAGE_SIZE**2 + VOCABULARY_SIZE + self.state_size, HIDDEN_SIZE)
        self.head = nn.Linear(HIDDEN_SIZE, self.chunk * self.action_size)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the mean actions [batch, chunk, action size], and the features that a value head reads."""
        one_hot_words = nn.functional.one_hot(inputs.prompt.clamp(min=0), VOCABULARY_SIZE)
        is_padding = inputs.prompt == PAD
        word_counts = one_hot_words.masked_fill(is_padding[..., None], 0).sum(dim=1)
        pixels = (inputs.images.flatten(1) / 255 - 0.5) / 4
        features = self.trunk(torch.cat([pixels, word_counts, inputs.state], dim=1)).tanh()
        mean = self.head(features).view(-1, self.chunk, self.action_size)
        return mean, features

    def tokenize(self, instruction: str) -> list[int]:
        return [zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in instruction.split()]

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        mean, features = self(inputs)
        distribution = Gaussian(mean, mean.new_tensor(temperature * ACTION_STD))
        return Decision.of(distribution, distribution.sample(rngs), features)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        mean, features = self(inputs)
        distribution = Gaussian(mean, mean.new_tensor(temperature * ACTION_STD))
        return Decision.of(distribution, choice, features)

    def check_demonstrations(self, name: str, actions: np.ndarray) -> None:
        """Optional. A dataset arrives in this policy's range, from -1 to 1, if its robot's bounds are known."""
        if np.percentile(np.abs(actions), 90, axis=0).max() > 1.5:
            raise UserError(f"The actions of {name} go far beyond 1. Name an environment with bounds in env.suite.")

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        return choice.numpy().clip(-1, 1)

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        mean, _ = self(inputs)
        targets = torch.from_numpy(actions).to(inputs.state)
        return (mean - targets).square().mean(dim=-1)

    def part(self, name: str) -> Part | None:
        return "head" if name.startswith("head") else "language"


def load(source: Source) -> Policy:
    with torch.device("meta"):
        policy = Mlp()
    source.fill(policy)  # checks every name and shape, and reads the weights when they are needed
    return policy


if __name__ == "__main__":  # writes a random checkpoint
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    save_file(Mlp().state_dict(), folder / "model.safetensors")
