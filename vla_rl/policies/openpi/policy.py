"""pi0 and pi0.5 as policies."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vla_rl.errors import UserError
from vla_rl.policies.base import Inputs, Part
from vla_rl.policies.flow import FlowPolicy
from vla_rl.policies.openpi.conventions import Conventions, Statistics
from vla_rl.policies.openpi.network import Prefix, TensorNames, run_expert, run_prefix, run_tower
from vla_rl.policies.openpi.prompts import PromptTokenizer
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec, assumed_robot


class Context(NamedTuple):
    """What every denoising step of a batch shares."""

    prefix: Prefix
    state: Tensor  # normalised, and padded to the network's width

    @property
    def features(self) -> Tensor:
        return torch.cat([self.prefix.mean, self.state], dim=1)


class Pi0Policy(FlowPolicy[Context]):
    family = "pi0"
    has_state_token = perceives = True
    split_layers = (r".*\.mlp\.(gate_proj|up_proj|fc1)", r".*\.mlp\.(down_proj|fc2)")  # Gemma has one key head

    def __init__(
        self,
        network: Any,
        naming: TensorNames,
        view: View,
        prompt_tokenizer: PromptTokenizer,
        conventions: Conventions,
        statistics: Statistics,
        noise_level: float,
    ) -> None:
        width = network.config.max_action_dim
        super().__init__(
            conventions.horizon, conventions.chunk, width, conventions.flow_steps, noise_level, statistics.actions
        )
        self.network = network
        self.view = view
        self.prompt_tokenizer = prompt_tokenizer
        self.stats_key = statistics.key
        self._naming = naming
        self._statistics = statistics
        robot = assumed_robot(self.action_size, len(statistics.state))
        self._delta_columns = list(robot.delta_columns) if conventions.delta_actions else []
        reads_state = self.has_state_token or prompt_tokenizer.with_state or conventions.delta_actions
        self.state_size = robot.state_size if reads_state else 0
        self.feature_size = network.config.vlm_config.text_config.hidden_size + self.width

    def tokenize(self, instruction: str) -> list[int]:
        return self.prompt_tokenizer.start(instruction)

    def perceive(self, images: Tensor) -> Tensor:
        with self.autocast():
            return run_tower(self.network, images).to(self.dtype)

    def context(self, inputs: Inputs) -> Context:
        state = self._statistics.state.normalize(inputs.state) if self.state_size else inputs.state[:, :0]
        with self.autocast():
            prefix = run_prefix(self.network, inputs.images, self.prompt_tokenizer.finish(inputs.prompt, state))
        return Context(prefix, pad(state, (0, self.width - state.shape[1])))

    def velocity(self, context: Context, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast():
            return run_expert(self.network, context.prefix, context.state if self.has_state_token else None, x, time)

    def action_offset(self, state: np.ndarray) -> np.ndarray:
        offset = super().action_offset(state)
        if self._delta_columns:
            offset[:, 0, self._delta_columns] = state[:, self._delta_columns]
        return offset

    def check_robot(self, name: str, robot: RobotSpec) -> None:
        super().check_robot(name, robot)
        if self._delta_columns and self._delta_columns != list(robot.delta_columns):
            raise UserError(
                f"policy.delta_actions adds the state to the action columns {self._delta_columns}, "
                f"and those of {name} are {list(robot.delta_columns)}."
            )

    def part(self, name: str) -> Part | None:
        if not name.startswith("network.") or ".embed_tokens" in name:  # the embedding is stored under two names
            return None
        if name.startswith("network.model.vlm."):
            return "vision" if ".vision_tower." in name else "language"
        return "head"

    def keeps_float32(self, name: str) -> bool:
        gemma_norm = "norm." in name and ".vision_tower." not in name
        return gemma_norm or not name.startswith("network.model.")

    def stored_name(self, name: str) -> str:
        return self._naming(name.removeprefix("network."))

    def blocks(self) -> list[nn.Module]:
        # Not the VLM's last layer: the actions depend on its keys and values but not on its output, so FSDP, which
        # watches a block's output, would not gather its weights for the backward pass.
        vlm = self.network.model.vlm
        return [*vlm.vision_tower.encoder.layers, *vlm.language_model.layers[:-1], *self.network.model.dit.layers]


class Pi05Policy(Pi0Policy):
    family = "pi05"
    has_state_token = False
