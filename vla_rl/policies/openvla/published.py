"""OpenVLA and OFT at their published size, without any file. They can be measured, but cannot read an instruction."""

import numpy as np
from accelerate import init_empty_weights

from vla_rl.policies.base import Policy
from vla_rl.policies.distributions import Laplace
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openvla.options import OftOptions
from vla_rl.policies.openvla.policy import (
    AutoregressivePolicy,
    LearnedScale,
    OftContinuousPolicy,
    OftTokenPolicy,
    OpenVlaSettings,
)
from vla_rl.policies.source import leave_unread
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT


def published_model(options: OftOptions, oft: bool, dtype: str, depths: tuple[int, int] | None) -> Policy:
    """`depths` replaces those of the language model and of the towers."""
    config = {
        "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
        "timm_model_kwargs": depths and [{"depth": depths[1] + 1}] * 2,  # the last block is never run
        "image_sizes": [224, 224],
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "text_config": {"vocab_size": 32064, "num_hidden_layers": depths[0] if depths else 32},
    }
    continuous = options.head == "l1"
    actions, state = (
        Normalizer(np.zeros(size), np.ones(size)) for size in (LIBERO_ROBOT.action_size, LIBERO_ROBOT.state_size)
    )
    view = View(options.cameras or LIBERO_ROBOT.cameras[: 1 + continuous], 256, Resize(224))
    pixels, chunk = [{"mean": [0.5] * 3, "std": [0.5] * 3}] * 2, (options.chunk or 8) if oft else 1
    settings = OpenVlaSettings(config, pixels, None, view, actions, state if continuous else None, chunk)  # type: ignore[arg-type]
    with init_empty_weights(include_buffers=False):
        if continuous:
            policy: Policy = OftContinuousPolicy(settings, Laplace)
        else:
            policy = (OftTokenPolicy if oft else AutoregressivePolicy)(settings)
    leave_unread(policy, dtype)
    if continuous:
        policy.exploration = LearnedScale(LIBERO_ROBOT.action_size, options.initial_scale)
    return policy
