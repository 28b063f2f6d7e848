"""The compact policy and its checkpoint: `config.json` and `model.safetensors`."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from safetensors.torch import save_file
from torch import Tensor, nn

from vla_rl.config.parsing import Section
from vla_rl.errors import UserError
from vla_rl.files import write_json
from vla_rl.policies.base import Decision, Inputs, Part, Policy
from vla_rl.policies.compact.network import KEYPOINTS, LANGUAGE_WIDTH, MAX_WORDS, KeypointEncoder, Language, Trunk
from vla_rl.policies.distributions import Tokens
from vla_rl.policies.images import Resize
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec

FORMAT = 1
_PARTS: dict[str, Part] = {"eyes": "vision", "language": "language", "trunk": "language", "head": "head"}
_LABEL_SPREAD = 0.75  # in bins: neighbouring bins share a label, which teaches the network that they are neighbours


class CompactConfig(Section):
    model_type: Literal["vla-rl-compact"] = "vla-rl-compact"
    format: int = FORMAT
    vocabulary: tuple[str, ...]
    cameras: tuple[str, ...]
    image_size: int
    chunk: int = Field(ge=1)
    state_mean: tuple[float, ...] = (0.0,) * LIBERO_ROBOT.state_size
    state_scale: tuple[float, ...] = (1.0,) * LIBERO_ROBOT.state_size
    action_size: int = Field(LIBERO_ROBOT.action_size, ge=1)
    bins: int = Field(21, ge=2)
    width: int = Field(256, ge=1)


def split_words(instruction: str) -> list[str]:
    return re.findall(r"\w+", instruction.casefold())


class CompactPolicy(Policy):
    family = "compact"
    discrete = True
    split_layers = (r"trunk\.second", r"trunk\.third")

    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        self.settings, self.feature_size = config, config.width
        self.horizon = self.chunk = config.chunk
        self.action_size, self.state_size = config.action_size, len(config.state_mean)
        self.view = View(config.cameras, config.image_size, Resize(config.image_size, Image.Resampling.BOX))
        self._ids = {word: index for index, word in enumerate(config.vocabulary, start=1)}  # 0 is any other word
        self.language = Language(len(self._ids) + 1)
        self.eyes = nn.ModuleList(KeypointEncoder() for _ in config.cameras)
        self.trunk = Trunk(2 * KEYPOINTS * len(config.cameras) + self.state_size + LANGUAGE_WIDTH, config.width)
        self.head = nn.Linear(config.width, config.chunk * self.action_size * config.bins)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Logits [B, K, D, bins] and features."""
        language = self.language(inputs.prompt)
        keypoints = [eye(inputs.images[:, index], language) for index, eye in enumerate(self.eyes)]
        mean, scale = inputs.state.new_tensor([self.settings.state_mean, self.settings.state_scale])
        state = (inputs.state[:, : self.state_size] - mean) / scale
        features = self.trunk(torch.cat([*(4 * points for points in keypoints), state, language], dim=1))
        return self.head(features).unflatten(1, (self.chunk, self.action_size, -1)), features

    def tokenize(self, instruction: str) -> list[int]:
        words = split_words(instruction)[:MAX_WORDS]
        if unknown := [word for word in words if word not in self._ids]:
            warnings.warn(f"This compact policy never saw the words {unknown} of '{instruction}'.", stacklevel=2)
        return [self._ids.get(word, 0) for word in words] or [0]

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        logits, features = self(inputs)
        tokens = Tokens(logits, temperature, self.truncation)
        return Decision.of(tokens, tokens.sample(rngs), features)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        logits, features = self(inputs)
        return Decision.of(Tokens(logits, temperature, self.truncation, choice), choice, features)

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        return np.linspace(-1, 1, self.settings.bins)[choice.numpy()]

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        bins = self.settings.bins
        place = (torch.from_numpy(actions).to(inputs.state).clamp(-1, 1) + 1) / 2 * (bins - 1)
        distance = (torch.arange(bins, device=place.device) - place[..., None]) / _LABEL_SPREAD
        labels = (-(distance**2) / 2).softmax(-1)
        return -(labels * Tokens(self(inputs)[0], 1.0).log_probs).sum(-1).mean(-1)

    def check_robot(self, name: str, robot: RobotSpec) -> None:
        super().check_robot(name, robot)
        if set(robot.action_low) != {-1} or set(robot.action_high) != {1}:
            raise UserError(f"A compact policy's actions run from -1 to 1, and those of {name} have other bounds.")

    def part(self, name: str) -> Part | None:
        return _PARTS.get(name.partition(".")[0])

    def keeps_float32(self, name: str) -> bool:
        return True  # it is too small for bfloat16 to save anything

    def blocks(self) -> list[nn.Module]:
        return [*self.eyes, self.trunk]

    def save(self, folder: Path) -> None:
        write_json(folder / "config.json", self.settings.model_dump(mode="json"))
        save_file(
            {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()},
            folder / "model.safetensors",
        )
