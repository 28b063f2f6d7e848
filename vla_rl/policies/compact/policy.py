"""The compact policy and its checkpoint: `config.json` and `model.safetensors`."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor, nn

from vla_rl.config.parsing import Section
from vla_rl.errors import UserError
from vla_rl.files import write_json
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.policies.action_bins import soft_label_loss
from vla_rl.policies.base import Decision, FrozenPrefix, Inputs, Part, Policy
from vla_rl.policies.compact.network import (
    KEYPOINTS,
    LANGUAGE_WIDTH,
    MAX_WORDS,
    InstructionEncoder,
    KeypointEncoder,
    Trunk,
)
from vla_rl.policies.distributions import Tokens
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import describe_out_of_range
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT

FORMAT = 2  # the version of config.json
_UNKNOWN_WORD_ID = 0
_MAX_NAMED_INSTRUCTIONS = 5  # LIBERO-Plus has 1,537 rewordings
_PART_OF_MODULE: dict[str, Part] = {"eyes": "vision", "language": "language", "trunk": "language", "head": "head"}
_MAX_SIZE = 2**15  # so that the product of a layer's sizes cannot overflow
_MAX_IMAGE_SIZE = 2048  # as for any view
_FLOAT32 = torch.finfo(torch.float32)

_Size = Annotated[int, Field(ge=1, le=_MAX_SIZE)]
_Number = Annotated[float, Field(ge=_FLOAT32.min, le=_FLOAT32.max)]
_Scale = Annotated[float, Field(gt=0, le=_FLOAT32.max)]


class CompactConfig(Section):
    """The content of config.json."""

    model_type: Literal["vla-rl-compact"] = "vla-rl-compact"
    format: int = FORMAT
    vocabulary: tuple[str, ...]
    cameras: tuple[str, ...]
    image_size: int = Field(ge=1, le=_MAX_IMAGE_SIZE)
    chunk: _Size
    state_mean: tuple[_Number, ...] = (0.0,) * LIBERO_ROBOT.state_size
    state_scale: tuple[_Scale, ...] = (1.0,) * LIBERO_ROBOT.state_size
    action_size: _Size = LIBERO_ROBOT.action_size
    bins: int = Field(21, ge=2, le=_MAX_SIZE)  # the evenly spaced values that an action value can take
    action_range: tuple[tuple[_Number, _Number], ...] | None = None  # each column's outermost bins; None: -1 and 1
    width: _Size = 256

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if len(self.state_scale) != len(self.state_mean):
            raise ValueError(f"state_mean has {len(self.state_mean)} values, and state_scale {len(self.state_scale)}.")
        if self.action_range is None:
            return self
        if len(self.action_range) != self.action_size:
            raise ValueError(f"action_range has {len(self.action_range)} pairs, and action_size is {self.action_size}.")
        for column, (low, high) in enumerate(self.action_range):
            if low > high:
                raise ValueError(f"action_range should be [lowest, highest], and column {column} has [{low}, {high}].")
        return self


def split_words(instruction: str) -> list[str]:
    return re.findall(r"\w+", instruction.casefold())


class CompactPolicy(Policy):
    """Chooses a bin for each value of each action of a chunk, all in one pass."""

    family = "compact"
    discrete = True
    split_layers = (r"trunk\.second", r"trunk\.third")

    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        self.settings = config
        self.feature_size = config.width
        self.horizon = config.chunk
        self.chunk = config.chunk
        self.action_size = config.action_size
        self.state_size = len(config.state_mean)
        is_format_1 = config.format == 1  # which knew only the unit range, and square frames
        resize = Resize(config.image_size, Image.Resampling.BOX)
        self.view = View(config.cameras, config.image_size, resize, keep_aspect=not is_format_1)
        self.action_units = "unit_range" if is_format_1 else "robot"
        self._word_ids = {word: index for index, word in enumerate(config.vocabulary, start=_UNKNOWN_WORD_ID + 1)}
        self._named_instructions: set[str] = set()  # in warnings

        # These four attributes are the names in saved checkpoints. `eyes` has an encoder for each camera.
        self.language = InstructionEncoder(len(self._word_ids) + 1)
        self.eyes = nn.ModuleList(KeypointEncoder() for _ in config.cameras)
        num_coordinates = 2 * KEYPOINTS * len(config.cameras)
        self.trunk = Trunk(num_coordinates + self.state_size + LANGUAGE_WIDTH, config.width)
        self.head = nn.Linear(config.width, config.chunk * self.action_size * config.bins)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the logits [batch, chunk, action size, bins], and the features for a value head."""
        stored = inputs.backbone_output
        features = self._run_backbone(inputs) if stored is None else stored["features"]
        logits = self.head(features).unflatten(1, (self.chunk, self.action_size, -1))
        return logits, features

    def _run_backbone(self, inputs: Inputs) -> Tensor:
        given_size = inputs.state.shape[1]
        if given_size < self.state_size:  # it could be broadcast
            raise UserError(f"This policy reads {self.state_size} state values, and it was given {given_size}.")
        language_embedding = self.language(inputs.prompt)
        keypoints = [encoder(inputs.images[:, camera], language_embedding) for camera, encoder in enumerate(self.eyes)]
        scaled_keypoints = [4 * coordinates for coordinates in keypoints]
        mean, scale = inputs.state.new_tensor([self.settings.state_mean, self.settings.state_scale])
        state = (inputs.state[:, : self.state_size] - mean) / scale
        return self.trunk(torch.cat([*scaled_keypoints, state, language_embedding], dim=1))

    def find_frozen_prefix(self) -> FrozenPrefix | None:
        """Its image encoders read the instruction's embedding, so they are frozen only together with that."""
        return None if self.trains("vision", "language") else "backbone"

    def run_frozen_prefix(self, inputs: Inputs, prefix: FrozenPrefix) -> dict[str, Tensor]:
        return {"features": self._run_backbone(inputs)}

    def tokenize(self, instruction: str) -> list[int]:
        words = split_words(instruction)
        if len(words) > MAX_WORDS:
            warnings.warn(f"A compact policy reads only the first {MAX_WORDS} words of an instruction.", stacklevel=2)
            words = words[:MAX_WORDS]
        if not words:
            return [_UNKNOWN_WORD_ID]
        unknown = [word for word in words if word not in self._word_ids]
        if unknown:
            self._warn_of_unknown_words(unknown, instruction)
        return [self._word_ids.get(word, _UNKNOWN_WORD_ID) for word in words]

    def _warn_of_unknown_words(self, unknown: list[str], instruction: str) -> None:
        if len(self._named_instructions) < _MAX_NAMED_INSTRUCTIONS:
            self._named_instructions.add(instruction)
        if instruction in self._named_instructions:
            warnings.warn(f"This compact policy never saw the words {unknown} of '{instruction}'.", stacklevel=3)
        else:
            warnings.warn("This compact policy never saw the words of further instructions.", stacklevel=3)

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        logits, features = self(inputs)
        distribution = Tokens(logits, temperature, self.truncation)
        return Decision.of(distribution, distribution.sample(rngs), features)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        logits, features = self(inputs)
        distribution = Tokens(logits, temperature, self.truncation, choice)
        return Decision.of(distribution, choice, features)

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        normalized = np.linspace(-1, 1, self.settings.bins)[choice.numpy()]
        if self.settings.action_range is None:
            return normalized
        low, high = np.transpose(self.settings.action_range)
        return low + (normalized + 1) / 2 * (high - low)

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        targets = torch.from_numpy(self._normalize(actions)).to(inputs.state)
        logits, _ = self(inputs)
        return soft_label_loss(logits, targets).mean(-1)

    def check_demonstrations(self, name: str, actions: np.ndarray) -> None:
        low, high = np.transpose(self.settings.action_range or [(-1, 1)] * self.action_size)
        problem = describe_out_of_range(name, actions, low, high)
        if problem:
            raise UserError(f"{problem} Check their units, or unset policy.path to train a new policy.")

    def _normalize(self, actions: np.ndarray) -> np.ndarray:
        """Map the outermost bins onto -1 and 1."""
        if self.settings.action_range is None:
            return actions
        low, high = np.transpose(self.settings.action_range)
        width = np.where(high > low, high - low, 1)
        return 2 * (actions - low) / width - 1

    def part(self, name: str) -> Part | None:
        top_module = name.partition(".")[0]
        return _PART_OF_MODULE.get(top_module)

    def keeps_float32(self, name: str) -> bool:
        return True  # the network is too small for bfloat16 to save anything

    def blocks(self) -> list[nn.Module]:
        return [*self.eyes, self.trunk]

    def save(self, folder: Path) -> None:
        write_json(folder / "config.json", self.settings.model_dump(mode="json"))
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        save_tensors(tensors, folder / "model.safetensors")
