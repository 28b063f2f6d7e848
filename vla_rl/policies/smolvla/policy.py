"""SmolVLA as a flow policy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import pad

from vla_rl.errors import UserError
from vla_rl.policies.base import FrozenPrefix, Inputs, Part
from vla_rl.policies.flow import FlowPolicy, check_action_scale
from vla_rl.policies.frames import preprocess_frame
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.padded_resize import ResizeWithPad
from vla_rl.policies.smolvla import tensor_names
from vla_rl.policies.smolvla.config import SmolVlaConfig
from vla_rl.policies.smolvla.network import Prefix, SmolVlaNetwork
from vla_rl.policies.smolvla.options import SmolVlaOptions
from vla_rl.sim.protocol import View

FRAME_SIZE = 256  # of the datasets that the published models learned from


@dataclass(frozen=True)
class Conventions:
    """How a checkpoint's inputs and outputs are treated."""

    view: View
    state: Normalizer
    actions: Normalizer
    tokenizer: Tokenizer | None  # None for a network that is only measured
    max_tokens: int | None
    tensor_prefix: str = tensor_names.PREFIX


def make_view(cameras: tuple[str, ...], frame_size: int, image_size: int) -> View:
    return View(cameras, frame_size, ResizeWithPad(image_size, antialias=False, bars="top_left"), keep_aspect=True)


class SmolVlaContext(NamedTuple):
    prefix: Prefix  # with the state's token
    state: Tensor  # normalised, and padded with zeros

    @property
    def features(self) -> Tensor:
        return torch.cat([self.prefix.mean, self.state], dim=1)


class SmolVlaPolicy(FlowPolicy[SmolVlaContext]):
    family = "smolvla"
    perceives = True
    autocasts_blocks = False  # a text layer runs twice, and its two gradients would be added in bfloat16
    imitates_padding = False
    action_units = "robot"
    split_layers = (r".*\.mlp\.(gate_proj|up_proj|fc1)", r".*\.mlp\.(down_proj|fc2)")

    def __init__(
        self, network: SmolVlaNetwork, config: SmolVlaConfig, conventions: Conventions, options: SmolVlaOptions
    ) -> None:
        horizon = options.horizon or config.chunk_size
        if options.chunk and options.chunk > horizon:
            raise UserError(f"policy.chunk is {options.chunk}, but the policy predicts only {horizon} actions.")
        chunk = options.chunk or min(config.n_action_steps, horizon)
        steps = options.flow_steps or config.num_inference_steps
        super().__init__(horizon, chunk, config.max_action_dim, steps, options.noise_level, conventions.actions)
        check_state_width(len(conventions.state), config)

        self.network = network
        self.view = conventions.view
        self.optional_cameras = self.view.cameras[1:]
        self.state_size = len(conventions.state)
        self.raw_state_normalizer = conventions.state
        self.stats_key = options.stats_key
        self.feature_size = network.text_width + config.max_state_dim
        self._state_width = config.max_state_dim
        self._conventions = conventions

    def tokenize(self, instruction: str) -> list[int]:
        """A prompt that is too long loses its start."""
        tokenizer = self._conventions.tokenizer
        max_tokens = self._conventions.max_tokens
        assert tokenizer is not None
        tokens = tokenizer.encode(instruction.removesuffix("\n") + "\n").ids
        return tokens[-max_tokens:] if max_tokens else tokens

    def preprocess(self, frame: np.ndarray, camera: str) -> np.ndarray:
        """LeRobot resizes in floating point. Only frames that a simulator or a dataset gives are rounded to bytes."""
        assert isinstance(self.view.transform, ResizeWithPad)
        exact_view = replace(self.view, transform=replace(self.view.transform, rounds=False))
        return preprocess_frame(frame, camera, exact_view, self.robot).astype(np.float32)

    def perceive(self, images: Tensor) -> Tensor:
        with self.autocast():
            return self.network.embed_images(images).to(self.dtype)

    def find_frozen_prefix(self) -> FrozenPrefix | None:
        return super().find_frozen_prefix() if self.trains("vision", "language") else "backbone"

    def run_frozen_prefix(self, inputs: Inputs, prefix: FrozenPrefix) -> dict[str, Tensor]:
        if prefix == "towers":
            return super().run_frozen_prefix(inputs, prefix)
        return self._read_images_and_prompt(inputs).to_tensors()

    def context(self, inputs: Inputs) -> SmolVlaContext:
        state = self._padded_state(inputs)
        prefix = self._read_images_and_prompt(inputs)
        with self.autocast():
            return SmolVlaContext(self.network.append_state(prefix, state), state)

    def _padded_state(self, inputs: Inputs) -> Tensor:
        state = self._conventions.state.normalize(inputs.state if self.state_size else inputs.state[:, :0])
        return pad(state, (0, self._state_width - self.state_size))

    def _read_images_and_prompt(self, inputs: Inputs) -> Prefix:
        if inputs.backbone_output is not None:
            return Prefix.from_tensors(inputs.backbone_output)
        are_frames = inputs.images.ndim == 5  # which may be floating point, as the towers' features are
        image_tokens = self.perceive(inputs.images) if are_frames else inputs.images
        with self.autocast():
            return self.network.read_images_and_prompt(image_tokens, inputs.prompt)

    def velocity(self, context: SmolVlaContext, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast():
            return self.network.velocity(context.prefix, x, time)

    def check_demonstrations(self, name: str, actions: np.ndarray) -> None:
        check_action_scale(name, actions, self.action_normalizer)

    def part(self, name: str) -> Part | None:
        """As in LeRobot, the state's projection trains with the expert. The connector counts as part of the tower."""
        if name.startswith(tensor_names.HEAD_MODULES):
            return "head"
        if name.startswith(("network.vision_model.", "network.connector.")):
            return "vision"
        return "language" if name.startswith("network.text_model.layers.") else None

    def keeps_float32(self, name: str) -> bool:
        return name.startswith(("network.state_proj.", "network.action_"))

    def stored_name(self, name: str) -> str:
        return tensor_names.stored_name(name.removeprefix("network."), self._conventions.tensor_prefix)

    def blocks(self) -> list[nn.Module]:
        network = self.network
        return [*network.vision_model.encoder.layers, *network.text_model.layers, *network.lm_expert.layers]


def check_state_width(state_size: int, config: SmolVlaConfig) -> None:
    if state_size > config.max_state_dim:
        raise UserError(
            f"The state has {state_size} values (state_size), and this SmolVLA reads at most {config.max_state_dim}. "
            "Record fewer, or use policy.family=vlm."
        )
