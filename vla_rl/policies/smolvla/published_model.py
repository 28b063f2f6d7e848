"""SmolVLA at the size of `lerobot/smolvla_base`, for LIBERO's robot. It can be measured, but reads no instruction."""

import numpy as np
from accelerate import init_empty_weights

from vla_rl.policies.flow import NoiseHead
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.smolvla.config import (
    MAX_TOKENS,
    PUBLISHED_HORIZON,
    PUBLISHED_IMAGE_SIZE,
    PUBLISHED_LAYERS,
    PUBLISHED_VLM,
    new_config,
    read_config,
)
from vla_rl.policies.smolvla.network import SmolVlaNetwork
from vla_rl.policies.smolvla.options import SmolVlaOptions
from vla_rl.policies.smolvla.policy import FRAME_SIZE, Conventions, SmolVlaPolicy, make_view
from vla_rl.policies.smolvla.vlm_files import read_vlm_config
from vla_rl.policies.source import leave_unread
from vla_rl.sim.robot import LIBERO_ROBOT

_VISION_LAYERS = 12
_VISION_SIZES = {
    "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "image_size": 512, "patch_size": 16,
}  # fmt: skip
_TEXT_SIZES = {
    "hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64,
    "num_hidden_layers": 32, "vocab_size": 49280, "rms_norm_eps": 1e-5,
}  # fmt: skip


def published_model(options: SmolVlaOptions, dtype: str, depths: tuple[int, int] | None) -> SmolVlaPolicy:
    """Build the policy on the meta device. `depths` replaces that of the text model and the expert, and the tower's."""
    text_depth, vision_depth = depths or (options.language_layers or PUBLISHED_LAYERS, _VISION_LAYERS)
    vlm_content = {
        "model_type": "smolvlm",
        "scale_factor": 4,
        "vision_config": _VISION_SIZES | {"num_hidden_layers": vision_depth},
        "text_config": _TEXT_SIZES,
    }
    image_size = options.image_size or PUBLISHED_IMAGE_SIZE
    content = new_config(PUBLISHED_VLM, text_depth, image_size, PUBLISHED_HORIZON, PUBLISHED_HORIZON)
    config = read_config(content, "The published SmolVLA")
    with init_empty_weights(include_buffers=False):
        network = SmolVlaNetwork(config, read_vlm_config(vlm_content, PUBLISHED_VLM))

    conventions = Conventions(
        view=make_view(options.cameras or LIBERO_ROBOT.cameras, FRAME_SIZE, image_size),
        state=Normalizer(np.zeros(LIBERO_ROBOT.state_size), np.ones(LIBERO_ROBOT.state_size)),
        actions=Normalizer(np.zeros(LIBERO_ROBOT.action_size), np.ones(LIBERO_ROBOT.action_size)),
        tokenizer=None,
        max_tokens=MAX_TOKENS,
    )
    policy = SmolVlaPolicy(network, config, conventions, options)
    leave_unread(policy, dtype)
    if options.flow == "noise":
        policy.exploration = NoiseHead(network.expert_width, policy.width)
    return policy
