"""The keys that LeRobot's config.json has for SmolVLA. The defaults are LeRobot's."""

from typing import Any, Literal

from pydantic import Field

from vla_rl.errors import UserError
from vla_rl.policies.lerobot.config import LeRobotConfig, validate_config
from vla_rl.policies.options import MAX_IMAGE_SIZE, MAX_LAYERS, MAX_VALUES

PUBLISHED_VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
PUBLISHED_IMAGE_SIZE = 512
PUBLISHED_LAYERS = 16
PUBLISHED_HORIZON = 50
MAX_TOKENS = 48
MODES = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}

# Padding is masked, and the weights of the VLM are in the checkpoint.
_KEYS_WITHOUT_EFFECT = ("prefix_length", "pad_language_to", "load_vlm_weights")
_UNSUPPORTED_KEYS = (
    "add_image_special_tokens",
    "adapt_to_pi_aloha",
    "use_delta_joint_actions_aloha",
    "use_relative_actions",
)


class SmolVlaConfig(LeRobotConfig):
    vlm_model_name: str = Field(PUBLISHED_VLM, min_length=1)
    attention_mode: Literal["cross_attn"] = "cross_attn"
    num_vlm_layers: int = Field(PUBLISHED_LAYERS, le=MAX_LAYERS)  # 0 or less: all
    num_expert_layers: int = -1  # 0 or less: as many
    self_attn_every_n_layers: int = 2  # 0 or less: never
    expert_width_multiplier: float = Field(0.75, gt=0, le=16)
    max_action_dim: int = Field(32, ge=1, le=MAX_VALUES)

    @property
    def image_size(self) -> int:
        return self.image_resolution[0] if self.image_resolution else PUBLISHED_IMAGE_SIZE


def read_config(content: dict[str, Any], where: str) -> SmolVlaConfig:
    unsupported = [key for key in _UNSUPPORTED_KEYS if content.get(key)]
    if unsupported:
        raise UserError(f"{where} sets {', '.join(unsupported)}, which is not supported.")
    config = validate_config(SmolVlaConfig, content, where, _KEYS_WITHOUT_EFFECT + _UNSUPPORTED_KEYS)

    square = (config.image_size, config.image_size)
    resolution = content.get("resize_imgs_with_padding", square)
    if resolution is None or (config.image_resolution or square) != square or config.image_size > MAX_IMAGE_SIZE:
        raise UserError(
            f"{where} has resize_imgs_with_padding={resolution}. Only squares of up to {MAX_IMAGE_SIZE} are supported."
        )
    return config


def new_config(vlm_name: str, layers: int, image_size: int, horizon: int, chunk: int) -> dict[str, Any]:
    """Return the config.json of a new SmolVLA, which has no robot yet."""
    return {
        "type": "smolvla",
        "input_features": {},
        "output_features": {},
        "normalization_mapping": MODES,
        "chunk_size": horizon,
        "n_action_steps": chunk,
        "resize_imgs_with_padding": [image_size, image_size],
        "tokenizer_max_length": MAX_TOKENS,
        "vlm_model_name": vlm_name,
        "num_vlm_layers": layers,
        "load_vlm_weights": False,  # LeRobot would fetch them, only to replace them with the checkpoint's
    }
