"""Reading pi0 and pi0.5 checkpoints in openpi's, RLinf's, LeRobot's and transformers' layouts."""

import math
from typing import Any

from accelerate import init_empty_weights

from vla_rl.errors import UserError
from vla_rl.policies.base import Policy
from vla_rl.policies.flow import NoiseHead, seeded_noise_head
from vla_rl.policies.lerobot.statistics import BUFFER_PREFIXES
from vla_rl.policies.openpi.lerobot.checkpoint import Pi0LeRobotCheckpoint, is_lerobot
from vla_rl.policies.openpi.network import build, spare_tensors
from vla_rl.policies.openpi.norm_stats import NormStats, read_norm_stats
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.policy import POLICY_CLASSES
from vla_rl.policies.openpi.presets import Pi0Settings
from vla_rl.policies.openpi.recorded import check_architecture
from vla_rl.policies.openpi.settings import read_settings, uses_libero_preset
from vla_rl.policies.openpi.tensor_names import TensorNames
from vla_rl.policies.openpi.tokenizer import PromptTokenizer, find_tokenizer_file, load_tokenizer
from vla_rl.policies.padded_resize import ResizeWithPad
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
_RLINF_NOISE_RANGE = ("noise_head.logvar_min", "noise_head.logvar_max")  # logarithms of variances


def load(source: Source, options: Pi0Options, family: str) -> Policy:
    """Load a checkpoint of `family`, which is `pi0` or `pi05`."""
    if options.attention == "flash":
        raise UserError(f"Flash attention cannot express {family}'s attention pattern. Use policy.attention=sdpa.")
    lerobot = is_lerobot(source.config)
    settings, norm_stats = _read_conventions(source, options, family)

    tensor_names = TensorNames(source.weights.specs, prefers_lm_head=options.lerobot_version == "legacy")
    network = _build_on_meta(source, tensor_names, family, settings, options.attention)
    check_architecture(source, network.config)
    vlm_config = network.config.vlm_config

    tokenizer_file = find_tokenizer_file(source, options.tokenizer)
    tokenizer = load_tokenizer(tokenizer_file, vlm_config.text_config.vocab_size)
    prompt_tokenizer = PromptTokenizer(
        tokenizer, settings.max_tokens, settings.state_in_prompt, lerobot, settings.prompt_state_size
    )

    image_size = vlm_config.vision_config.image_size
    if settings.image_size not in (None, (image_size, image_size)):
        raise UserError(
            f"The config.json of {source.folder} resizes images to {settings.image_size} (image_resolution or "
            f"resize_imgs_with_padding), but its vision tower reads {image_size} by {image_size}."
        )
    render_size = _RENDER_SIZE * image_size // _PUBLISHED_IMAGE_SIZE
    resize = ResizeWithPad(image_size, antialias=not lerobot, bars=settings.bars)
    view = View(settings.cameras, render_size, resize, keep_aspect=True)

    policy_class = POLICY_CLASSES[family]
    policy = policy_class(network, tensor_names, view, prompt_tokenizer, settings, norm_stats, options.noise_level)
    policy.action_units = "unit_range" if uses_libero_preset(options) else "robot"
    spare_prefixes = spare_tensors(source.weights.specs, tensor_names, pi05=family == "pi05")
    source.fill(policy, ignored=[*_RLINF_HEADS, *spare_prefixes, *(BUFFER_PREFIXES if lerobot else ())])

    if tokenizer_file.parent != source.folder:
        policy.borrowed_files[TOKENIZER_FILE] = tokenizer_file
    if norm_stats.external_file:
        policy.borrowed_files[STATISTICS_FILE] = norm_stats.external_file
    if options.bf16_rope:
        _round_rope_to_bfloat16(network)
    if options.flow == "noise":
        noise_head = _load_noise_head(source, network.config.dit_config.hidden_size, policy.width)
        source.explore_with(policy, noise_head)
    return policy


def _read_conventions(source: Source, options: Pi0Options, family: str) -> tuple[Pi0Settings, NormStats]:
    if is_lerobot(source.config):
        checkpoint = Pi0LeRobotCheckpoint(source, options, family)
        return checkpoint.settings(), checkpoint.norm_stats()
    settings = read_settings(source, options, family)
    return settings, read_norm_stats(source, options, settings)


def _build_on_meta(
    source: Source, tensor_names: TensorNames, family: str, settings: Pi0Settings, attention: str
) -> Any:
    shapes = {name: spec.shape for name, spec in source.weights.specs.items()}
    try:
        with init_empty_weights(include_buffers=False):
            return build(shapes, tensor_names, family == "pi05", settings.horizon, attention, settings.periods)
    except KeyError as error:
        raise UserError(f"{source.folder} is missing the tensor {error}. It is incomplete, or not {family}.") from None


def _round_rope_to_bfloat16(network: Any) -> None:
    """Round the frequencies of the rotary position embeddings, as openpi's cast of the whole model does."""
    for gemma in (network.model.vlm.language_model, network.model.dit):
        frequencies = gemma.rotary_emb.inv_freq
        frequencies.copy_(frequencies.bfloat16())


def _load_noise_head(source: Source, expert_width: int, action_width: int) -> NoiseHead:
    """Return the head that RLinf trained, if the checkpoint has it, or else a new one."""
    head = seeded_noise_head(expert_width, action_width)
    weights = source.weights
    if not any(name.startswith("noise_head.") for name in weights.specs):
        return head

    state = {}
    for name, parameter in head.state_dict().items():
        layer, _, kind = name.partition(".")
        stored_name = f"{_RLINF_NOISE_LAYERS[layer]}.{kind}"
        if stored_name not in weights.specs or weights.specs[stored_name].shape != parameter.shape:
            raise UserError(
                f"The noise head in {source.folder} has no {stored_name} of the shape {list(parameter.shape)}. "
                "Set policy.flow=sde, which does not use it."
            )
        state[name] = weights.read(stored_name)
    head.load_state_dict(state)

    if all(name in weights.specs for name in _RLINF_NOISE_RANGE):
        lowest, highest = (weights.read(name).double().mean().item() for name in _RLINF_NOISE_RANGE)
        head.min_deviation = math.exp(lowest / 2)
        head.max_deviation = math.exp(highest / 2)
    return head
