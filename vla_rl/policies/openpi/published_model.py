"""pi0 and pi0.5 at their published size, without any file. They can be measured, but cannot read an instruction."""

import numpy as np
from accelerate import init_empty_weights

from vla_rl.policies.base import Policy
from vla_rl.policies.flow import NoiseHead
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openpi.network import ACTION_EXPERT, LANGUAGE_MODEL, VISION_TOWER, build
from vla_rl.policies.openpi.norm_stats import NormStats
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.policy import POLICY_CLASSES
from vla_rl.policies.openpi.presets import PRESETS
from vla_rl.policies.openpi.settings import apply_overrides
from vla_rl.policies.openpi.tensor_names import TensorNames
from vla_rl.policies.openpi.tokenizer import PromptTokenizer
from vla_rl.policies.padded_resize import ResizeWithPad
from vla_rl.policies.source import leave_unread
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT

_GEMMA_DEPTH = 18
_SIGLIP_DEPTH = 27
_SIGLIP_WIDTH = 1152
_VLM_WIDTH = 2048
_EXPERT_WIDTH = 1024
_ACTION_WIDTH = 32  # of the padded actions, and of the padded state
_NUM_HEADS = 8
_HEAD_DIM = 256

_Shapes = dict[str, tuple[int, ...]]


def published_model(options: Pi0Options, family: str, dtype: str, depths: tuple[int, int] | None) -> Policy:
    """Build the policy on the meta device. `depths` replaces those of the two Gemmas and of the vision tower."""
    presets = PRESETS[family]
    preset_name = options.preset if options.preset in presets else f"{family}_libero"
    settings = apply_overrides(presets[preset_name], options)

    gemma_depth, siglip_depth = depths or (_GEMMA_DEPTH, _SIGLIP_DEPTH)
    tensor_names = TensorNames({})
    shapes = {tensor_names(name): shape for name, shape in _published_shapes(gemma_depth, siglip_depth).items()}
    pi05 = family == "pi05"
    with init_empty_weights(include_buffers=False):
        network = build(shapes, tensor_names, pi05, settings.horizon, options.attention)

    state_size = LIBERO_ROBOT.state_size if settings.state_size is None else settings.state_size
    action_size = settings.action_size or LIBERO_ROBOT.action_size
    norm_stats = NormStats(
        state=Normalizer(np.zeros(state_size), np.ones(state_size)),
        actions=Normalizer(np.zeros(action_size), np.ones(action_size)),
    )
    view = View(settings.cameras, 256, ResizeWithPad(224, antialias=True))
    prompt_tokenizer = PromptTokenizer(None, settings.max_tokens, state_in_prompt=False, lerobot=False)
    policy_class = POLICY_CLASSES[family]
    policy = policy_class(network, tensor_names, view, prompt_tokenizer, settings, norm_stats, options.noise_level)
    leave_unread(policy, dtype)
    if options.flow == "noise":
        policy.exploration = NoiseHead(_EXPERT_WIDTH, policy.width)
    return policy


def _published_shapes(gemma_depth: int, siglip_depth: int) -> _Shapes:
    """Return the shapes that the network's sizes are inferred from, by transformers' names."""
    shapes: _Shapes = {
        f"{LANGUAGE_MODEL}.embed_tokens.weight": (257152, _VLM_WIDTH),
        f"{VISION_TOWER}.embeddings.patch_embedding.weight": (_SIGLIP_WIDTH, 3, 14, 14),
        f"{VISION_TOWER}.embeddings.position_embedding.weight": (256, _SIGLIP_WIDTH),
        "action_out_proj.weight": (_ACTION_WIDTH, _EXPERT_WIDTH),
        "state_proj.weight": (_EXPERT_WIDTH, _ACTION_WIDTH),
    }
    for layer in range(siglip_depth):
        shapes[f"{VISION_TOWER}.encoder.layers.{layer}.mlp.fc1.weight"] = (4304, _SIGLIP_WIDTH)
    shapes |= _gemma_shapes(LANGUAGE_MODEL, gemma_depth, _VLM_WIDTH, mlp_width=16384)
    shapes |= _gemma_shapes(ACTION_EXPERT, gemma_depth, _EXPERT_WIDTH, mlp_width=4096)
    return shapes


def _gemma_shapes(model: str, depth: int, width: int, mlp_width: int) -> _Shapes:
    shapes: _Shapes = {
        f"{model}.layers.0.self_attn.k_proj.weight": (_HEAD_DIM, width),
        f"{model}.layers.0.self_attn.q_proj.weight": (_NUM_HEADS * _HEAD_DIM, width),
    }
    for layer in range(depth):
        shapes[f"{model}.layers.{layer}.mlp.up_proj.weight"] = (mlp_width, width)
    return shapes
