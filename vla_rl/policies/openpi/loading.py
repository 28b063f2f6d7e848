"""Reading pi0 and pi0.5 checkpoints in openpi's, RLinf's, LeRobot's and transformers' layouts."""

from typing import Any

import torch
from accelerate import init_empty_weights

from vla_rl.errors import UserError
from vla_rl.model_files.weights import Weights
from vla_rl.policies.base import Policy
from vla_rl.policies.flow import NoiseHead
from vla_rl.policies.openpi.images import ResizeWithPad
from vla_rl.policies.openpi.network import build, spare_tensors
from vla_rl.policies.openpi.norm_stats import read_norm_stats
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.policy import POLICY_CLASSES
from vla_rl.policies.openpi.settings import is_lerobot, read_settings, uses_libero_preset
from vla_rl.policies.openpi.tensor_names import TensorNames
from vla_rl.policies.openpi.tokenizer import PromptTokenizer, find_tokenizer_file, load_tokenizer
from vla_rl.policies.source import STATISTICS_FILE, TOKENIZER_FILE, Source
from vla_rl.sim.protocol import View

# Upstream renders at 256 pixels for a tower that reads 224. A tower of another size keeps that ratio.
_RENDER_SIZE = 256
_PUBLISHED_IMAGE_SIZE = 224
_RLINF_HEADS = ("value_head.", "noise_head.")  # which a checkpoint that RLinf trained holds besides the network
# The linear layers of a `NoiseHead`, and what RLinf calls them.
_RLINF_NOISE_LAYERS = {
    "0": "noise_head.mlp_logvar.moduleList.0.linear_1",
    "2": "noise_head.mlp_logvar.moduleList.1.linear_1",
    "4": "noise_head.mlp_logvar.moduleList.2.linear_1",
}


def load(source: Source, options: Pi0Options, family: str) -> Policy:
    """Load a checkpoint of `family`, which is `pi0` or `pi05`."""
    if options.attention == "flash":
        raise UserError(f"Flash attention cannot express {family}'s attention pattern. Use policy.attention=sdpa.")
    try:
        settings = read_settings(source, options, family)
        norm_stats = read_norm_stats(source, options, settings)
    except KeyError as error:
        raise UserError(
            f"The JSON files of {source.folder} lack the key {error}. Copy or download them again."
        ) from None

    tensor_names = TensorNames(source.weights.specs)
    network = _build_on_meta(source, tensor_names, family, settings.horizon, options.attention)
    vlm_config = network.config.vlm_config

    lerobot = is_lerobot(source)
    tokenizer_file = find_tokenizer_file(source, options.tokenizer)
    tokenizer = load_tokenizer(tokenizer_file, vlm_config.text_config.vocab_size)
    prompt_tokenizer = PromptTokenizer(tokenizer, settings.max_tokens, settings.state_in_prompt, lerobot)

    image_size = vlm_config.vision_config.image_size
    render_size = _RENDER_SIZE * image_size // _PUBLISHED_IMAGE_SIZE
    view = View(settings.cameras, render_size, ResizeWithPad(image_size, antialias=not lerobot), keep_aspect=True)

    policy_class = POLICY_CLASSES[family]
    policy = policy_class(network, tensor_names, view, prompt_tokenizer, settings, norm_stats, options.noise_level)
    policy.action_units = "unit_range" if uses_libero_preset(options) else "robot"
    source.fill(policy, ignored=[*_RLINF_HEADS, *spare_tensors(tensor_names)])

    if tokenizer_file.parent != source.folder:
        policy.borrowed_files[TOKENIZER_FILE] = tokenizer_file
    if norm_stats.external_file:
        policy.borrowed_files[STATISTICS_FILE] = norm_stats.external_file
    if options.bf16_rope:
        _round_rope_to_bfloat16(network)
    if options.flow == "noise":
        noise_head = _load_noise_head(source.weights, network.config.dit_config.hidden_size, policy.width)
        source.explore_with(policy, noise_head)
    return policy


def _build_on_meta(source: Source, tensor_names: TensorNames, family: str, horizon: int, attention: str) -> Any:
    shapes = {name: spec.shape for name, spec in source.weights.specs.items()}
    try:
        with init_empty_weights(include_buffers=False):
            return build(shapes, tensor_names, pi05=family == "pi05", horizon=horizon, attention=attention)
    except KeyError as error:
        raise UserError(f"{source.folder} is missing the tensor {error}. It is incomplete, or not {family}.") from None


def _round_rope_to_bfloat16(network: Any) -> None:
    """Round the frequencies of the rotary position embeddings, as openpi's cast of the whole model does."""
    for gemma in (network.model.vlm.language_model, network.model.dit):
        frequencies = gemma.rotary_emb.inv_freq
        frequencies.copy_(frequencies.bfloat16())


def _load_noise_head(weights: Weights, expert_width: int, action_width: int) -> NoiseHead:
    """Return the head that RLinf trained, if the checkpoint has it, or else a new one. Every rank gets the same."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        head = NoiseHead(expert_width, action_width)

    stored_names = {}
    for layer, stored_layer in _RLINF_NOISE_LAYERS.items():
        stored_names[f"{layer}.weight"] = f"{stored_layer}.weight"
        stored_names[f"{layer}.bias"] = f"{stored_layer}.bias"
    if all(stored_name in weights.specs for stored_name in stored_names.values()):
        head.load_state_dict({name: weights.read(stored_name) for name, stored_name in stored_names.items()})
    return head
