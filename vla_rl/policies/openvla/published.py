"""OpenVLA and OFT at their published size, without any file. They can be measured, but cannot read an instruction."""

import numpy as np
from accelerate import init_empty_weights

from vla_rl.config import schema
from vla_rl.policies.base import Policy
from vla_rl.policies.distributions import Laplace
from vla_rl.policies.images import Resize
from vla_rl.policies.openvla.policy import (
    AutoregressivePolicy,
    LearnedScale,
    OftContinuousPolicy,
    OftTokenPolicy,
    Settings,
)
from vla_rl.policies.scaling import Scaling
from vla_rl.policies.source import leave_unread
from vla_rl.sim.protocol import ACTION_SIZE, CAMERAS, STATE_SIZE, View


def outline(options: schema.Policy, depths: tuple[int, int] | None = None) -> Policy:
    """`depths` replaces those of the language model and of the towers."""
    config = {
        "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
        "timm_model_kwargs": depths and [{"depth": depths[1] + 1}] * 2,  # the last block is never run
        "image_sizes": [224, 224],
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "text_config": {"vocab_size": 32064, "num_hidden_layers": depths[0] if depths else 32},
    }
    oft, continuous = options.family == "openvla-oft", options.head == "l1"
    actions, state = (Scaling(np.zeros(size), np.ones(size)) for size in (ACTION_SIZE, STATE_SIZE))
    view = View(options.cameras or CAMERAS[: 1 + continuous], 256, Resize(224))
    pixels, chunk = [{"mean": [0.5] * 3, "std": [0.5] * 3}] * 2, (options.chunk or 8) if oft else 1
    settings = Settings(config, pixels, None, view, actions, state if continuous else None, chunk)  # type: ignore[arg-type]
    with init_empty_weights(include_buffers=False):
        if continuous:
            policy: Policy = OftContinuousPolicy(settings, Laplace)
        else:
            policy = (OftTokenPolicy if oft else AutoregressivePolicy)(settings)
    leave_unread(policy, options.dtype)
    if continuous:
        policy.exploration = LearnedScale(ACTION_SIZE, options.initial_scale)
    return policy
