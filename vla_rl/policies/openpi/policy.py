"""pi0 and pi0.5 as flow policies."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vla_rl.errors import UserError
from vla_rl.policies.base import FrozenPrefix, Inputs, Part, is_image_features
from vla_rl.policies.flow import FlowPolicy, check_action_scale
from vla_rl.policies.openpi.forward import Prefix, run_action_expert, run_prefix, run_vision_tower
from vla_rl.policies.openpi.norm_stats import NormStats
from vla_rl.policies.openpi.presets import Pi0Settings
from vla_rl.policies.openpi.tensor_names import TensorNames
from vla_rl.policies.openpi.tokenizer import PromptTokenizer
from vla_rl.policies.openpi.transforms import Transforms
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec


class Pi0Context(NamedTuple):
    """What every denoising step of a batch shares."""

    prefix: Prefix
    state: Tensor  # normalised, and padded with zeros to the width that the network takes

    @property
    def features(self) -> Tensor:
        return torch.cat([self.prefix.mean, self.state], dim=1)


class Pi0Policy(FlowPolicy[Pi0Context]):
    """pi0, whose action expert reads the state as a token of its own."""

    family = "pi0"
    has_state_token = True
    perceives = True
    autocasts_blocks = True
    # Only the MLPs are split, because Gemma's attention has a single key head.
    split_layers = (r".*\.mlp\.(gate_proj|up_proj|fc1)", r".*\.mlp\.(down_proj|fc2)")

    def __init__(
        self,
        network: Any,
        tensor_names: TensorNames,
        view: View,
        prompt_tokenizer: PromptTokenizer,
        settings: Pi0Settings,
        norm_stats: NormStats,
        noise_level: float,
    ) -> None:
        width = network.config.max_action_dim
        super().__init__(settings.horizon, settings.chunk, width, settings.flow_steps, noise_level, norm_stats.actions)
        self.network = network
        self.view = view
        self.prompt_tokenizer = prompt_tokenizer
        self.stats_key = norm_stats.asset_id
        self.time_sampling = settings.time_sampling
        self._state_width = network.config.max_state_dim if self.has_state_token else self.width
        self.feature_size = network.config.vlm_config.text_config.hidden_size + self._state_width
        self._camera_order = settings.camera_order
        self._bars = settings.bars
        self._tensor_names = tensor_names
        self._state_normalizer = norm_stats.state

        self.clients = settings.clients
        self.optional_cameras = () if settings.needs_all_cameras else view.cameras[1:]
        self.transforms = Transforms.of(settings, self.action_size, len(norm_stats.state))
        self._assumes_delta_columns = settings.delta_actions and settings.delta_columns is None
        reads_state = self.has_state_token or prompt_tokenizer.state_in_prompt or self.transforms.delta_columns
        self.state_size = len(norm_stats.state) if reads_state else 0
        if reads_state and not self.transforms.adapt_to_pi:
            self.raw_state_normalizer = norm_stats.state
        if self.has_state_token and self.state_size > self._state_width:
            raise UserError(
                f"The statistics are for {self.state_size} state values, and this pi0 reads at most "
                f"{self._state_width}. Set policy.state_size, or use the statistics that it was trained with."
            )

    def tokenize(self, instruction: str) -> list[int]:
        return self.prompt_tokenizer.encode_instruction(instruction)

    def perceive(self, images: Tensor) -> Tensor:
        with self.autocast():
            return self._image_features(images).to(self.dtype)

    def _image_features(self, images: Tensor) -> Tensor:
        if self._camera_order:
            images = images[:, list(self._camera_order)]
        return run_vision_tower(self.network, images, self._bars)

    def find_frozen_prefix(self) -> FrozenPrefix | None:
        return super().find_frozen_prefix() if self.trains("vision", "language") else "backbone"

    def run_frozen_prefix(self, inputs: Inputs, prefix: FrozenPrefix) -> dict[str, Tensor]:
        if prefix == "towers":
            return super().run_frozen_prefix(inputs, prefix)
        return self.context(inputs).prefix.to_tensors()

    def context(self, inputs: Inputs) -> Pi0Context:
        state = inputs.state[:, :0]  # for a policy that does not read it, which is all zeros once it is padded
        if self.state_size:
            state = self._state_normalizer.normalize(self.transforms.state_to_model(inputs.state))
        padded_state = pad(state, (0, self._state_width - state.shape[1]))
        return Pi0Context(self._prefix(inputs, state), padded_state)

    def _prefix(self, inputs: Inputs, state: Tensor) -> Prefix:
        if inputs.backbone_output is not None:
            return Prefix.from_tensors(inputs.backbone_output)
        prompt = self.prompt_tokenizer.finish(inputs.prompt, state)
        with self.autocast():
            image_features = inputs.images if is_image_features(inputs.images) else self._image_features(inputs.images)
            return run_prefix(self.network, image_features, prompt)

    def velocity(self, context: Pi0Context, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        state = context.state if self.has_state_token else None
        with self.autocast():
            return run_action_expert(self.network, context.prefix, state, x, time)

    def actions_to_model(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.transforms.actions_to_model(actions, state)

    def actions_to_robot(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.transforms.actions_to_robot(actions, state)

    def check_robot(self, name: str, robot: RobotSpec) -> None:
        super().check_robot(name, robot)
        columns = self.transforms.delta_columns
        if self._assumes_delta_columns and robot.delta_columns and columns != robot.delta_columns:
            raise UserError(
                f"policy.delta_actions adds the state to the action columns {list(columns)}, and those of {name} are "
                f"{list(robot.delta_columns)}. Set policy.delta_columns to those that it was trained with."
            )

    def check_demonstrations(self, name: str, actions: np.ndarray) -> None:
        targets = replace(self.transforms, delta_columns=()).actions_to_model(actions[:, None], actions[:, :0])
        check_action_scale(name, targets[:, 0], self.action_normalizer, skipped=self.transforms.delta_columns)

    def part(self, name: str) -> Part | None:
        if not name.startswith("network."):
            return None
        if ".embed_tokens" in name:  # it never trains, because a checkpoint may store it under two names
            return None
        if name.startswith("network.model.vlm."):
            return "vision" if ".vision_tower." in name else "language"
        return "head"

    def keeps_float32(self, name: str) -> bool:
        """As in openpi, Gemma's norms stay in float32, and so do the layers outside the VLM and the action expert."""
        is_gemma_norm = "norm." in name and ".vision_tower." not in name
        return is_gemma_norm or not name.startswith("network.model.")

    def stored_name(self, name: str) -> str:
        return self._tensor_names(name.removeprefix("network."))

    def blocks(self) -> list[nn.Module]:
        # The VLM's last layer is left out. The actions depend on its keys and values but not on its output, so FSDP,
        # which watches a block's output, would not gather its weights for the backward pass.
        vlm = self.network.model.vlm
        return [*vlm.vision_tower.encoder.layers, *vlm.language_model.layers[:-1], *self.network.model.dit.layers]


class Pi05Policy(Pi0Policy):
    """pi0.5, whose network reads the state as digits in the prompt, or not at all."""

    family = "pi05"
    has_state_token = False


POLICY_CLASSES = {policy_class.family: policy_class for policy_class in (Pi0Policy, Pi05Policy)}
