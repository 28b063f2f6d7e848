"""A flow-matching MLP. It supplies a context and a velocity, and `FlowPolicy` samples, scores and imitates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from vla_rl.config import schema
from vla_rl.config.options import Options
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.policies.base import Inputs, Part
from vla_rl.policies.family import FromScratchFamily, TrainingData
from vla_rl.policies.flow import FlowPolicy
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec

HIDDEN_SIZE = 256
IMAGE_FEATURES = 4


class FlowMlpOptions(Options):
    denoising_steps: int = Field(10, ge=2, description="Euler steps from noise to actions.")


class FlowMlpConfig(BaseModel):
    """A checkpoint's `config.json`."""

    model_type: Literal["flow-mlp"] = "flow-mlp"
    cameras: tuple[str, ...]
    image_size: int
    chunk: int
    state_size: int
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]


class Context(NamedTuple):
    features: Tensor


class FlowMlp(FlowPolicy[Context]):
    action_units = "robot"
    family = "flow_mlp"

    def __init__(self, config: FlowMlpConfig, options: FlowMlpOptions) -> None:
        low = np.array(config.action_low)
        high = np.array(config.action_high)
        super().__init__(
            horizon=config.chunk,
            chunk=config.chunk,
            width=len(low),
            steps=options.denoising_steps,
            noise_level=0.5,
            action_normalizer=Normalizer((high + low) / 2, (high - low) / 2),
        )
        self.config = config
        self.view = View(config.cameras, config.image_size, Resize(config.image_size))
        self.state_size = config.state_size
        self.feature_size = HIDDEN_SIZE

        chunk_size = self.horizon * self.width
        self.vision = nn.Linear(3 * len(config.cameras) * config.image_size**2, IMAGE_FEATURES)
        self.encoder = nn.Linear(IMAGE_FEATURES + config.state_size, HIDDEN_SIZE)
        self.denoiser = nn.Sequential(nn.Linear(HIDDEN_SIZE + chunk_size + 1, HIDDEN_SIZE), nn.GELU())
        self.head = nn.Linear(HIDDEN_SIZE, chunk_size)

    def context(self, inputs: Inputs) -> Context:
        ink = 1 - inputs.images.flatten(1) / 255
        image_features = self.vision(ink / self.view.size)
        state = 8 * (inputs.state - 0.5)
        return Context(self.encoder(torch.cat([image_features, state], dim=1)))

    def velocity(self, context: Context, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.denoiser(torch.cat([context.features, x.flatten(1), time[:, None]], dim=1))
        return self.head(hidden).view_as(x), hidden

    def tokenize(self, instruction: str) -> list[int]:
        return [0]  # there is one task, so the instruction is not read

    def part(self, name: str) -> Part | None:
        return "vision" if name.startswith("vision") else "head"


class FlowMlpFamily(FromScratchFamily):
    name = "flow_mlp"
    options = FlowMlpOptions

    def matches(self, source: Source) -> bool:
        return source.config.get("model_type") == "flow-mlp"

    def load(self, source: Source, options: FlowMlpOptions) -> FlowMlp:
        config = FlowMlpConfig.model_validate(source.config)
        with torch.device("meta"):
            policy = FlowMlp(config, options)
        source.fill(policy)
        return policy

    def create(
        self,
        settings: schema.Compact,
        options: FlowMlpOptions,
        robot: RobotSpec,
        instructions: Sequence[str],
        data: TrainingData | None,
    ) -> FlowMlp:
        config = FlowMlpConfig(
            cameras=settings.cameras,
            image_size=settings.image_size,
            chunk=settings.chunk,
            state_size=robot.state_size,
            action_low=robot.action_low,
            action_high=robot.action_high,
        )
        return FlowMlp(config, options)

    def save(self, policy: FlowMlp, folder: Path) -> None:
        (folder / "config.json").write_text(policy.config.model_dump_json())
        save_tensors(policy.state_dict(), folder / "model.safetensors")
