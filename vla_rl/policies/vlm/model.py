"""Building a model of transformers from its config, without weights. No code is ever taken from a checkpoint."""

from copy import deepcopy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from vla_rl.errors import UserError

_ATTENTION = {"sdpa": "sdpa", "eager": "eager", "flash": "flash_attention_2"}
# transformers' plan for an MLP whose width can be split among ranks.
_SPLIT_MLP = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}


def read_model_config(content: dict[str, Any], where: str) -> Any:
    """Return transformers' config for the content of a config.json, and refuse a model that cannot be a policy."""
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        cause = "needs its own code, which is never run" if content.get("auto_map") else "transformers does not know"
        raise UserError(f"{where} is a model of the type '{model_type}', which {cause}. Choose another model.")
    if content.get("quantization_config"):
        raise UserError(f"{where} is a quantised '{model_type}'. Take the full model, and set policy.quantization.")
    try:
        config = CONFIG_MAPPING[model_type].from_dict(deepcopy(content))
    except Exception as error:  # each model checks its values in its own way
        raise UserError(f"The config.json of {where} does not describe a '{model_type}': {error}") from None

    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if config.is_encoder_decoder or not (is_causal or reads_images(config)):
        raise UserError(
            f"{where} is a model of the type '{model_type}'. policy.family=vlm takes an image-text model or a causal "
            "language model, without a separate encoder and decoder."
        )
    return config


def reads_images(config: Any) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if reads_images(config) else AutoModelForCausalLM


def build_model(config: Any, attention: str, where: str) -> Any:
    """Build the model with its parameters on the meta device.

    The implementations are named here, since a config may name kernels that transformers would fetch from the hub.
    """
    try:
        with init_empty_weights(include_buffers=False):
            return auto_class(config).from_config(
                deepcopy(config),
                dtype=torch.float32,
                attn_implementation=_ATTENTION[attention],
                experts_implementation="eager",
                trust_remote_code=False,
            )
    except (ImportError, ValueError) as error:
        advice = "" if attention == "eager" else f" with policy.attention={attention}. Try eager"
        raise UserError(
            f"The '{config.model_type}' in {where} cannot be built{advice}. transformers says: {error}"
        ) from None


def find_vision_tower(model: Any) -> nn.Module | None:
    tower = model.get_encoder(modality="image")
    return None if tower is model else tower


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost repeated layers, as transformers marks them."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [block for child in module.children() for block in find_blocks(child)]


def find_split_mlps(model: Any) -> list[nn.Module]:
    """Return the language model's MLPs that tensor parallelism may split, by transformers' own plan."""
    plan = model.config.get_text_config().base_model_tp_plan or {}
    if any(plan.get(f"layers.*.mlp.{layer}") != style for layer, style in _SPLIT_MLP.items()):
        return []
    mlps = [getattr(block, "mlp", None) for block in find_blocks(model.get_decoder())]
    return [mlp for mlp in mlps if mlp and all(isinstance(getattr(mlp, name, None), nn.Linear) for name in _SPLIT_MLP)]
