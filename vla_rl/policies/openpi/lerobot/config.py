"""The keys that LeRobot's config.json has for pi0 and pi0.5 alone."""

from typing import Any

from vla_rl.errors import UserError
from vla_rl.policies.lerobot.config import LeRobotConfig, validate_config

_KEYS_WITHOUT_EFFECT = (
    # The tensors' shapes tell these.
    "paligemma_variant", "action_expert_variant", "proj_width", "max_action_dim",
    # The processors' steps hold the values that count.
    "relative_exclude_joints", "action_feature_names",
    # These need a memory, which is refused.
    "memory_frames", "memory_stride", "memory_temporal_attention_every",
    # A network that learned to continue a chunk also learned to start one.
    "rtc_training_max_delay",
)  # fmt: skip
_UNSUPPORTED_KEYS = ("use_visual_memory", "use_proprioceptive_memory", "use_delta_joint_actions_aloha")
# All that vla-rl 0.1.0 refused, and all that it read.
_LEGACY_UNSUPPORTED_KEYS = ("use_relative_actions", "use_visual_memory", "use_proprioceptive_memory")
_LEGACY_KEYS = (
    "type", "input_features", "output_features", "normalization_mapping",
    "chunk_size", "n_action_steps", "tokenizer_max_length", "num_inference_steps",
)  # fmt: skip


def read_config(content: dict[str, Any], where: str, legacy: bool) -> LeRobotConfig:
    """Validate the content of config.json, and refuse what is not supported."""
    refused_keys = _LEGACY_UNSUPPORTED_KEYS if legacy else _UNSUPPORTED_KEYS
    unsupported = [key for key in refused_keys if content.get(key)]
    if unsupported:
        condition = " with policy.lerobot_version=legacy" if legacy else ""
        raise UserError(f"{where} sets {', '.join(unsupported)}, which is not supported{condition}.")
    if legacy:
        content = {key: value for key, value in content.items() if key in _LEGACY_KEYS}
    return validate_config(LeRobotConfig, content, where, _KEYS_WITHOUT_EFFECT + _UNSUPPORTED_KEYS)
