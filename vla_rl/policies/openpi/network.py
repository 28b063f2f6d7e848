"""Building transformers' pi0 and pi0.5, with sizes that are inferred from the shapes of a checkpoint's tensors.

The network is a vision-language model (VLM), PaliGemma, beside an action expert, a smaller Gemma that transformers
calls `dit`. The variant names in openpi's config.json cannot be trusted, so they are not used.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PI0Config, PI0ForConditionalGeneration, PI05Config, PI05ForConditionalGeneration

from vla_rl.policies.flow_config import FlowConfig
from vla_rl.policies.openpi.tensor_names import EMBEDDING, OLDER_EMBEDDING, UNUSED, TensorNames

# transformers' names for the three stacks of layers.
VISION_TOWER = "model.vlm.vision_tower"
LANGUAGE_MODEL = "model.vlm.language_model"
ACTION_EXPERT = "model.dit"

_SIGLIP_HEADS = 16  # the one size that no shape reveals


def build(
    shapes: Mapping[str, tuple[int, ...]],
    tensor_names: TensorNames,
    pi05: bool,
    horizon: int,
    attention: str,
    periods: tuple[float, float] = FlowConfig().periods,
) -> Any:
    """Build the network that fits `shapes`, whose keys are the checkpoint's names. Raise KeyError if one is missing."""
    stored = _StoredShapes(shapes, tensor_names)
    vocab_size, vlm_width = stored.shape(f"{LANGUAGE_MODEL}.embed_tokens.weight")
    vlm_config = {
        "model_type": "paligemma",
        "vision_config": _siglip_config(stored),
        "text_config": _gemma_config(stored, LANGUAGE_MODEL, vocab_size),
        "projection_dim": vlm_width,
        "image_token_index": vocab_size,
    }
    config_values: dict[str, Any] = {
        "vlm_config": vlm_config,
        "dit_config": _gemma_config(stored, ACTION_EXPERT, vocab_size),
        "chunk_size": horizon,
        "max_action_dim": stored.shape("action_out_proj.weight")[0],
        "min_period": periods[0],
        "max_period": periods[1],
        "attn_implementation": attention,
    }
    if pi05:
        return PI05ForConditionalGeneration(PI05Config(**config_values))

    state_width = stored.shape("state_proj.weight")[1]
    network: Any = PI0ForConditionalGeneration(PI0Config(**config_values, max_state_dim=state_width))
    network.model.dit.embed_tokens = None  # it has 263M values that nothing reads
    return network


def spare_tensors(stored: Iterable[str], tensor_names: TensorNames, pi05: bool) -> list[str]:
    """Return how the names begin of tensors that a checkpoint may hold and the network has no parameter for."""
    spare = [tensor_names.prefix + name for name in (*UNUSED, *EMBEDDING, *OLDER_EMBEDDING)]
    if pi05:  # LeRobot skips pi0's state projection, and the plain norms of its action expert
        spare.append(f"{tensor_names.prefix}state_proj.")
        spare += [name for name in stored if ".gemma_expert." in name and name.endswith("norm.weight")]
    return spare


@dataclass(frozen=True)
class _StoredShapes:
    """Looks up the shapes in a checkpoint by transformers' names."""

    shapes: Mapping[str, tuple[int, ...]]
    tensor_names: TensorNames

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shapes[self.tensor_names(name)]

    def count_layers(self, layers: str, tensor: str) -> int:
        """Return the length of the list of modules `layers`. `tensor` names any tensor within its first layer."""
        prefix = self.tensor_names(f"{layers}.0.{tensor}").removesuffix(f"0.{tensor}")
        layer_indices = []
        for name in self.shapes:
            if name.startswith(prefix):
                index = name.removeprefix(prefix).partition(".")[0]
                layer_indices.append(int(index))
        return max(layer_indices) + 1


def _siglip_config(stored: _StoredShapes) -> dict[str, Any]:
    width, _, patch_size, _ = stored.shape(f"{VISION_TOWER}.embeddings.patch_embedding.weight")
    mlp_width = stored.shape(f"{VISION_TOWER}.encoder.layers.0.mlp.fc1.weight")[0]
    num_patches = stored.shape(f"{VISION_TOWER}.embeddings.position_embedding.weight")[0]
    return {
        "model_type": "siglip_vision_model",
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": stored.count_layers(f"{VISION_TOWER}.encoder.layers", "mlp.fc1.weight"),
        "num_attention_heads": _SIGLIP_HEADS,
        "patch_size": patch_size,
        "image_size": patch_size * round(num_patches**0.5),
        "vision_use_head": False,
    }


def _gemma_config(stored: _StoredShapes, model: str, vocab_size: int) -> dict[str, Any]:
    mlp_width, width = stored.shape(f"{model}.layers.0.mlp.up_proj.weight")
    head_dim = stored.shape(f"{model}.layers.0.self_attn.k_proj.weight")[0]  # there is one key head
    query_width = stored.shape(f"{model}.layers.0.self_attn.q_proj.weight")[0]
    return {
        "model_type": "gemma",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": stored.count_layers(f"{model}.layers", "mlp.up_proj.weight"),
        "head_dim": head_dim,
        "num_attention_heads": query_width // head_dim,
        "num_key_value_heads": 1,
    }
