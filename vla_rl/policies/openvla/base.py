"""What all policies on OpenVLA's network share: its modules, and how an observation becomes hidden states.

B is the batch, and the width is that of the language model.
"""

import re
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache

from vla_rl.errors import UserError
from vla_rl.policies.base import IMAGE_FEATURES, PAD, FrozenPrefix, Inputs, Part, Policy, is_image_features
from vla_rl.policies.normalizer import Normalizer, describe_out_of_range
from vla_rl.policies.openvla.gripper import gripper_from_simulator, gripper_to_simulator, is_gripper_command
from vla_rl.policies.openvla.network import Projector, TailMlp, VisionBackbone, build_proprio_projector, language_model
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec

LIBERO_CHUNK = 8  # the actions that OFT's LIBERO checkpoints predict at once
BOS_TOKEN_ID = 1
STOP_TOKEN_ID = 2
_SPACE_TOKEN_ID = 29871  # the bare space piece, which ended every prompt in training


@dataclass(frozen=True)
class OpenVlaSettings:
    """All that a policy is built from, apart from its weights."""

    config: dict[str, Any]  # config.json
    pixel_statistics: list[dict[str, Any]]  # each tower's `mean` and `std`
    tokenizer: Tokenizer
    view: View
    action_normalizer: Normalizer
    state_normalizer: Normalizer | None = None  # None if the policy does not read the state
    chunk: int = 1
    use_film: bool = False
    use_stop_token: bool = True
    converts_gripper: bool = True  # whether the last action value is in `gripper.py`'s convention


class Prefix(NamedTuple):
    """The sequence up to the end of the prompt."""

    embeddings: Tensor  # [B, tokens, width]
    mask: Tensor  # [B, tokens]: false for padding


class OpenVlaPolicy(Policy):
    """A policy on two vision towers, a projector and Llama.

    The sequence is BOS, the patches, the state, padding, the prompt, and then a suffix that depends on the subclass.
    With the padding in the middle, every row is read at the same positions from the end.
    """

    causal: bool  # whether a token attends only to those before it
    autocasts_blocks = True
    split_layers = (r"language_model\..*\.([qkv]|gate|up)_proj", r"language_model\..*\.(o|down)_proj")

    def __init__(self, settings: OpenVlaSettings) -> None:
        super().__init__()
        self.settings = settings
        self.view = settings.view
        self.horizon = settings.chunk
        self.chunk = settings.chunk
        self.action_size = len(settings.action_normalizer)
        self.state_size = 0 if settings.state_normalizer is None else len(settings.state_normalizer)
        self.raw_state_normalizer = settings.state_normalizer
        self.perceives = not settings.use_film

        self.language_model: Any = language_model(settings.config["text_config"], self.causal)
        # The last layer's output is read only from the prompt's last token, over the actions, to the stop token.
        last_layer = self.language_model.model.layers[-1]
        last_layer.mlp = TailMlp(self.language_model.config, self.chunk * self.action_size + 2)
        width = self.language_model.config.hidden_size
        self.feature_size = width

        film_width = width if settings.use_film else None
        self.vision_backbone = VisionBackbone(settings.config, settings.pixel_statistics, film_width)
        vision_width = self.vision_backbone.width
        self.projector = Projector(vision_width, 4 * vision_width, width, width)
        self.proprio_projector = build_proprio_projector(self.state_size, width) if self.state_size else None

    def tokenize(self, instruction: str) -> list[int]:
        prompt = f"In: What action should the robot take to {instruction.lower()}?\nOut:"
        text_ids = self.settings.tokenizer.encode(prompt, add_special_tokens=False).ids
        return [BOS_TOKEN_ID, *text_ids, _SPACE_TOKEN_ID]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.language_model.model.embed_tokens(token_ids)

    def perceive(self, images: Tensor) -> Tensor:
        with self.autocast():
            return self.vision_backbone(images, None).to(self.dtype)

    def find_frozen_prefix(self) -> FrozenPrefix | None:
        # A causal model's hidden states depend on the tokens that it drew, and its keys and values take 145 MiB a row.
        if not self.causal and not self.trains("vision", "language"):
            return "backbone"
        film_input_trains = self.settings.use_film and self.language_model.model.embed_tokens.weight.requires_grad
        return None if self.trains("vision") or film_input_trains else "towers"

    def run_frozen_prefix(self, inputs: Inputs, prefix: FrozenPrefix) -> dict[str, Tensor]:
        if prefix == "backbone":
            return {"hidden": self.read_slots(inputs)}
        language_embedding = self._film_input(*self._embed_prompt(inputs.prompt))
        with self.autocast():
            return {IMAGE_FEATURES: self.vision_backbone(inputs.images, language_embedding).to(self.dtype)}

    def prefix(self, inputs: Inputs) -> Prefix:
        """Embed the sequence up to the end of the prompt."""
        bos, text, text_mask = self._embed_prompt(inputs.prompt)
        observation = self._embed_observation(inputs, self._film_input(bos, text, text_mask))

        embeddings = torch.cat([bos, *observation, text], dim=1)
        num_before_text = embeddings.shape[1] - text.shape[1]
        return Prefix(embeddings, pad(text_mask, (num_before_text, 0), value=True))

    def _embed_prompt(self, prompt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of BOS and of the text, and the text's mask."""
        bos_ids = prompt[:, :1]
        text_ids = prompt[:, 1:]
        # A stable sort of the mask moves the padding from behind the text to before it.
        text_mask, order = (text_ids != PAD).sort(dim=1, stable=True)
        bos = self.embed(bos_ids)
        text = self.embed(text_ids.gather(1, order).clamp(min=0))
        return bos, text, text_mask

    def _film_input(self, bos: Tensor, text: Tensor, text_mask: Tensor) -> Tensor | None:
        """Return what FiLM reads: the mean embedding [B, width] of BOS, the prompt's text and the stop token."""
        if not self.settings.use_film:
            return None
        total = bos[:, 0] + (text * text_mask[..., None]).sum(1)
        total = total + self.embed(torch.tensor(STOP_TOKEN_ID, device=text.device))
        num_tokens = text_mask.sum(1, keepdim=True) + 2
        return total / num_tokens

    def _embed_observation(self, inputs: Inputs, language_embedding: Tensor | None) -> list[Tensor]:
        """Return the embeddings [B, tokens, width] of the patches, and then of the state if the policy reads it."""
        state_normalizer = self.settings.state_normalizer
        with self.autocast():
            if is_image_features(inputs.images):
                patch_features = inputs.images
            else:
                patch_features = self.vision_backbone(inputs.images, language_embedding)
            embeddings = [self.projector(patch_features)]

            if self.proprio_projector is not None and state_normalizer is not None:
                state = state_normalizer.normalize(inputs.state).clamp(-1, 1)
                embeddings.append(self.proprio_projector(state)[:, None])
        return embeddings

    def run_language_model(self, embeddings: Tensor, mask: Tensor, cache: DynamicCache | None = None) -> Tensor:
        """Return the final hidden states, which are valid only from the prompt's last token on.

        `mask` covers the tokens in the cache too.
        """
        all_positions = mask.cumsum(1) - 1
        positions = all_positions[:, -embeddings.shape[1] :]
        with self.autocast():
            output = self.language_model.model(
                inputs_embeds=embeddings,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=cache is not None,
            )
        return output.last_hidden_state

    def action_hidden_states(self, inputs: Inputs, suffix: Tensor) -> Tensor:
        """Run the prefix followed by the embeddings `suffix`, and return a hidden state for each value of the chunk.

        Each position predicts the token after it, so they start at the prompt's last token. The result is float32
        [B, chunk * action size, width].
        """
        prefix = self.prefix(inputs)
        embeddings = torch.cat([prefix.embeddings, suffix], dim=1)
        mask = pad(prefix.mask, (0, suffix.shape[1]), value=True)
        hidden = self.run_language_model(embeddings, mask)
        start = prefix.embeddings.shape[1] - 1
        return hidden[:, start : start + self.chunk * self.action_size].float()

    def read_slots(self, inputs: Inputs) -> Tensor:
        """Return the action hidden states of OFT's parallel decoding, which takes one pass.

        Its suffix is a slot with an all-zero embedding for each value of the chunk, and then the stop token.
        """
        if inputs.backbone_output is not None:
            return inputs.backbone_output["hidden"]
        num_stop_tokens = 1 if self.settings.use_stop_token else 0
        stop_ids = inputs.prompt.new_full((len(inputs.prompt), num_stop_tokens), STOP_TOKEN_ID)
        num_slots = self.chunk * self.action_size
        suffix = pad(self.embed(stop_ids), (0, 0, num_slots, 0))
        return self.action_hidden_states(inputs, suffix)

    def features(self, inputs: Inputs) -> Tensor:
        return self.read_slots(inputs)[:, 0]

    def check_robot(self, name: str, robot: RobotSpec) -> None:
        super().check_robot(name, robot)
        if self.settings.converts_gripper and robot.gripper_columns not in ((), (self.action_size - 1,)):
            raise UserError(
                f"This checkpoint takes the last action value for the only gripper, and the gripper_columns of {name} "
                f"are {list(robot.gripper_columns)}. Fine-tune it on that robot with sft.statistics=dataset."
            )

    def check_demonstrations(self, name: str, actions: np.ndarray) -> None:
        if self.settings.converts_gripper and not is_gripper_command(actions[:, -1]):
            raise UserError(
                f"This checkpoint's last action value opens or closes a gripper fully, and that of {name} is not -1 or "
                "1 (gripper_columns). Set sft.statistics=dataset."
            )
        if self.settings.converts_gripper:
            actions = gripper_from_simulator(actions)
        normalizer = self.settings.action_normalizer
        low = normalizer.centre - normalizer.scale
        high = normalizer.centre + normalizer.scale
        problem = describe_out_of_range(name, actions, low, high)
        if problem and self.robot and not self.robot.clips_actions:
            raise UserError(f"{problem} Set sft.statistics=dataset.")
        if problem:  # published checkpoints may imitate any dataset of their kind of arm
            warnings.warn(f"{problem} They are clipped, unless you set sft.statistics=dataset.", stacklevel=1)

    def to_simulator(self, actions: np.ndarray) -> np.ndarray:
        return gripper_to_simulator(actions) if self.settings.converts_gripper else actions

    def targets(self, actions: np.ndarray) -> Tensor:
        """Convert the simulator's actions to the policy's, normalised as in training."""
        if self.settings.converts_gripper:
            actions = gripper_from_simulator(actions)
        normalized = self.settings.action_normalizer.normalize(torch.from_numpy(actions).to(self.device))
        return normalized.nan_to_num().clamp(-1, 1)  # a value that is constant in the dataset gives 0/0

    def part(self, name: str) -> Part | None:
        in_tower = re.match(r"vision_backbone\.(?P<tower>\w+)\.(?P<rest>.+)", name)
        if in_tower:
            tower = getattr(self.vision_backbone, in_tower["tower"])
            unused = (f"blocks.{len(tower.blocks) - 1}.", "norm.", "attn_pool.")
            return None if in_tower["rest"].startswith(unused) else "vision"
        if name.startswith(("language_model.lm_head", "action_head.")):
            return "head"
        if name.startswith(("language_model.model.", "projector.", "proprio_projector.")):
            return "language"
        return None

    def stored_name(self, name: str) -> str:
        """The checkpoints call LayerScale's parameter `scale_factor`, and timm calls it `gamma`."""
        return re.sub(r"(\.ls[12])\.gamma$", r"\1.scale_factor", name)

    def split_units(self) -> list[int]:
        return [self.language_model.config.num_key_value_heads]

    def blocks(self) -> list[nn.Module]:
        blocks: list[nn.Module] = []
        for tower in self.vision_backbone.towers:
            blocks.extend(tower.blocks[:-1])  # the last one never runs
        blocks.extend(self.language_model.model.layers)
        return blocks
