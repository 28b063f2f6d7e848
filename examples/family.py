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

from vla_rl.policies.base import PAD, Decision, Inputs, Part, Policy
from vla_rl.policies.distributions import Gaussian
from vla_rl.policies.images import Resize
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import View

PIXELS, WORDS, WIDTH, NOISE = 16, 64, 64, 0.3


class Mlp(Policy):
    family = "mlp"

    def __init__(self) -> None:
        super().__init__()
        self.view = View(("scene",), PIXELS, Resize(PIXELS))
        self.horizon = self.chunk = 2
        self.action_size, self.state_size, self.feature_size = 7, 8, WIDTH
        self.trunk = nn.Linear(3 * PIXELS**2 + WORDS + self.state_size, WIDTH)
        self.head = nn.Linear(WIDTH, self.chunk * self.action_size)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Mean actions, and the features that a value head reads."""
        words = nn.functional.one_hot(inputs.prompt.clamp(min=0), WORDS) * (inputs.prompt != PAD)[..., None]
        pixels = (inputs.images.flatten(1) / 255 - 0.5) / 4
        features = self.trunk(torch.cat([pixels, words.sum(1), inputs.state], dim=1)).tanh()
        return self.head(features).view(-1, self.chunk, self.action_size), features

    def tokenize(self, instruction: str) -> list[int]:
        return [zlib.crc32(word.encode()) % WORDS for word in instruction.split()]

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        mean, features = self(inputs)
        actions = Gaussian(mean, mean.new_tensor(temperature * NOISE))
        return Decision.of(actions, actions.sample(rngs), features)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        mean, features = self(inputs)
        return Decision.of(Gaussian(mean, mean.new_tensor(temperature * NOISE)), choice, features)

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        return choice.numpy().clip(-1, 1)

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        return (self(inputs)[0] - torch.from_numpy(actions).to(inputs.state)).square().mean(-1)

    def part(self, name: str) -> Part | None:
        return "head" if name.startswith("head") else "language"


def load(source: Source) -> Policy:
    with torch.device("meta"):
        policy = Mlp()
    source.fill(policy)  # checks every name and shape, and reads the weights when they are needed
    return policy


if __name__ == "__main__":  # writes a random checkpoint
    torch.manual_seed(0)
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    save_file(Mlp().state_dict(), folder / "model.safetensors")
