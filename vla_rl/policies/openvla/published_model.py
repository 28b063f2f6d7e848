"""OpenVLA and OFT at their published size, without any file. They can be measured, but cannot read an instruction."""

from typing import Any

import numpy as np
from accelerate import init_empty_weights

from vla_rl.policies.base import Policy
from vla_rl.policies.distributions import Laplace, LearnedScale
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openvla.base import LIBERO_CHUNK, OpenVlaSettings
from vla_rl.policies.openvla.options import OftOptions
from vla_rl.policies.openvla.policy import build_policy
from vla_rl.policies.source import leave_unread
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT


def published_model(options: OftOptions, oft: bool, dtype: str, depths: tuple[int, int] | None) -> Policy:
    """Build the policy on the meta device. `depths` replaces those of the language model and of the towers."""
    l1_head = options.head == "l1"
    # The published checkpoints with the L1 head also read the wrist camera and the state.
    default_cameras = LIBERO_ROBOT.cameras if l1_head else LIBERO_ROBOT.cameras[:1]
    action_normalizer = Normalizer(np.zeros(LIBERO_ROBOT.action_size), np.ones(LIBERO_ROBOT.action_size))
    state_normalizer = Normalizer(np.zeros(LIBERO_ROBOT.state_size), np.ones(LIBERO_ROBOT.state_size))
    settings = OpenVlaSettings(
        config=_published_config(depths),
        pixel_statistics=[{"mean": [0.5] * 3, "std": [0.5] * 3}] * 2,
        tokenizer=None,  # type: ignore[arg-type]
        view=View(options.cameras or default_cameras, 256, Resize(224)),
        action_normalizer=action_normalizer,
        state_normalizer=state_normalizer if l1_head else None,
        chunk=(options.chunk or LIBERO_CHUNK) if oft else 1,
    )

    with init_empty_weights(include_buffers=False):
        policy = build_policy(settings, oft, l1_head, Laplace)
    leave_unread(policy, dtype)
    if l1_head:
        policy.exploration = LearnedScale(LIBERO_ROBOT.action_size, options.initial_scale)
    return policy


def _published_config(depths: tuple[int, int] | None) -> dict[str, Any]:
    """Return the keys of openvla-7b's config.json that shape the network."""
    config: dict[str, Any] = {
        "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
        "image_sizes": [224, 224],
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "text_config": {"vocab_size": 32064, "num_hidden_layers": 32},
    }
    if depths:
        language_depth, vision_depth = depths
        config["text_config"]["num_hidden_layers"] = language_depth
        config["timm_model_kwargs"] = [{"depth": vision_depth + 1}] * 2  # a tower's last block never runs
    return config
