"""pi0 and pi0.5 at their published size, without any file. They can be measured, but cannot read an instruction."""

import numpy as np
from accelerate import init_empty_weights

from vla_rl.policies.base import Policy
from vla_rl.policies.flow import NoiseHead
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openpi import network
from vla_rl.policies.openpi.conventions import PRESETS, Statistics, overridden
from vla_rl.policies.openpi.images import ResizeWithPad
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.policy import Pi0Policy, Pi05Policy
from vla_rl.policies.openpi.prompts import PromptTokenizer
from vla_rl.policies.source import leave_unread
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT


def published_model(options: Pi0Options, family: str, dtype: str, depths: tuple[int, int] | None) -> Policy:
    """`depths` replaces those of the two Gemmas and of the tower."""
    (layers, tower_layers), tower, adaptive = depths or (18, 27), "model.vlm.vision_tower", family == "pi05"
    shapes = {
        "model.vlm.language_model.embed_tokens.weight": (257152, 2048),
        f"{tower}.embeddings.patch_embedding.weight": (1152, 3, 14, 14),
        f"{tower}.embeddings.position_embedding.weight": (256, 1152),
        **{f"{tower}.encoder.layers.{layer}.mlp.fc1.weight": (4304, 1152) for layer in range(tower_layers)},
        "action_out_proj.weight": (32, 1024),
        "state_proj.weight": (1024, 32),
    }
    for root, width, hidden in (("model.vlm.language_model", 2048, 16384), ("model.dit", 1024, 4096)):
        shapes[f"{root}.layers.0.self_attn.k_proj.weight"] = (256, width)
        shapes[f"{root}.layers.0.self_attn.q_proj.weight"] = (2048, width)
        shapes |= {f"{root}.layers.{layer}.mlp.up_proj.weight": (hidden, width) for layer in range(layers)}
    presets, naming = PRESETS[family], network.TensorNames({})
    conventions = overridden(presets.get(str(options.preset)) or presets[f"{family}_libero"], options)
    with init_empty_weights(include_buffers=False):
        stored = {naming(name): shape for name, shape in shapes.items()}
        built = network.build(stored, naming, adaptive, conventions.horizon, options.attention)
    state, actions = (
        Normalizer(np.zeros(size), np.ones(size)) for size in (LIBERO_ROBOT.state_size, LIBERO_ROBOT.action_size)
    )
    view = View(conventions.cameras, 256, ResizeWithPad(224, True))
    prompt_tokenizer = PromptTokenizer(None, conventions.max_tokens, False, False)
    policy = (Pi05Policy if adaptive else Pi0Policy)(
        built, naming, view, prompt_tokenizer, conventions, Statistics(state, actions), options.noise_level
    )
    leave_unread(policy, dtype)
    if options.flow == "noise":
        policy.exploration = NoiseHead(1024, policy.width)
    return policy
