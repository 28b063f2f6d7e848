"""transformers' pi0 and pi0.5, sized from a checkpoint's shapes and run as one prefix pass and any number of steps."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PI0Config, PI0ForConditionalGeneration, PI05Config, PI05ForConditionalGeneration

from vla_rl.policies.base import is_image_features

_SIGLIP_HEADS = 16  # the one size that no shape reveals
_VLM, _EXPERT = "paligemma_with_expert.paligemma.", "paligemma_with_expert.gemma_expert."
# Tied, so either name may be stored.
EMBEDDING = (f"{_VLM}lm_head.weight", f"{_VLM}model.language_model.embed_tokens.weight")
UNUSED = (f"{_EXPERT}lm_head.", f"{_EXPERT}model.embed_tokens.")
# How transformers' names begin, and how openpi's do.
_RENAMED = {
    "model.vlm.vision_tower.": f"{_VLM}model.vision_tower.vision_model.",
    "model.vlm.": f"{_VLM}model.",
    "model.dit.": f"{_EXPERT}model.",
    "embed_action_time.": "",
}


class TensorNames:
    """Translates transformers' names to those of one checkpoint, whose layout may vary in several small ways."""

    def __init__(self, stored: Mapping[str, object]) -> None:
        self.prefix = "model." if any(name.startswith("model.paligemma") for name in stored) else ""
        self._stems = {stem for name in stored for stem in (name, name.rpartition(".")[0])}

    def __call__(self, name: str) -> str:
        start = next((start for start in _RENAMED if name.startswith(start)), "")
        usual = _RENAMED.get(start, "") + name.removeprefix(start)
        spellings = [
            *(EMBEDDING if usual == EMBEDDING[1] else [usual]),
            usual.replace(".vision_model.", "."),  # as transformers 5 names SigLIP's parts
            re.sub("^time_mlp", "action_time_mlp", usual),
            re.sub("^action_time_mlp", "time_mlp", usual),
        ]
        return self.prefix + next((one for one in spellings if self.prefix + one in self._stems), spellings[0])


def build(
    shapes: Mapping[str, tuple[int, ...]], naming: TensorNames, adaptive: bool, horizon: int, attention: str
) -> Any:
    """`adaptive` is pi0.5. The variant names in openpi's config.json are not to be trusted, and are not used."""

    def shape(name: str) -> tuple[int, ...]:
        return shapes[naming(name)]

    def depth(layers: str, part: str) -> int:
        start = naming(f"{layers}.0.{part}").removesuffix(f"0.{part}")
        return 1 + max(int(name.removeprefix(start).partition(".")[0]) for name in shapes if name.startswith(start))

    def gemma(root: str) -> dict[str, Any]:
        hidden, width = shape(f"{root}.layers.0.mlp.up_proj.weight")
        head = shape(f"{root}.layers.0.self_attn.k_proj.weight")[0]
        return {
            "model_type": "gemma",
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": hidden,
            "num_hidden_layers": depth(f"{root}.layers", "mlp.up_proj.weight"),
            "head_dim": head,
            "num_attention_heads": shape(f"{root}.layers.0.self_attn.q_proj.weight")[0] // head,
            "num_key_value_heads": 1,
        }

    vocabulary, width = shape("model.vlm.language_model.embed_tokens.weight")
    tower = "model.vlm.vision_tower"
    vision_width, _, patch, _ = shape(f"{tower}.embeddings.patch_embedding.weight")
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": vision_width,
        "intermediate_size": shape(f"{tower}.encoder.layers.0.mlp.fc1.weight")[0],
        "num_hidden_layers": depth(f"{tower}.encoder.layers", "mlp.fc1.weight"),
        "num_attention_heads": _SIGLIP_HEADS,
        "patch_size": patch,
        "image_size": patch * round(shape(f"{tower}.embeddings.position_embedding.weight")[0] ** 0.5),
        "vision_use_head": False,
    }
    vlm = {"model_type": "paligemma", "text_config": gemma("model.vlm.language_model"), "vision_config": vision}
    settings: dict[str, Any] = {
        "vlm_config": vlm | {"projection_dim": width, "image_token_index": vocabulary},
        "dit_config": gemma("model.dit"),
        "chunk_size": horizon,
        "max_action_dim": shape("action_out_proj.weight")[0],
        "attn_implementation": attention,
    }
    if adaptive:
        return PI05ForConditionalGeneration(PI05Config(**settings))
    network: Any = PI0ForConditionalGeneration(PI0Config(**settings, max_state_dim=shape("state_proj.weight")[1]))
    network.model.dit.embed_tokens = None  # 263M values that nothing reads
    return network


class _Recording(DynamicCache):
    """Keeps each layer's first keys and values. Recomputing a layer for the backward pass changes nothing."""

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if layer == len(self.layers):
            super().update(keys, values, layer)
        return keys, values


class _Replaying(DynamicCache):
    """Puts the prefix in front of a step's keys and values. The stock cache would also keep the step's."""

    def __init__(self, recording: _Recording) -> None:
        super().__init__()
        self.layers = recording.layers

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        kept: Any = self.layers[layer]
        return torch.cat([kept.keys, keys], dim=-2), torch.cat([kept.values, values], dim=-2)


class Prefix(NamedTuple):
    cache: _Replaying
    mask: Tensor  # [B, tokens]: which are real
    mean: Tensor  # float32 [B, width]: the VLM's output, averaged over those


def run_tower(network: Any, images: Tensor) -> Tensor:
    """uint8 [B, cameras, height, width, 3] to [B, cameras * patches, width]."""
    pixels = images.flatten(0, 1).permute(0, 3, 1, 2).float() / 255 * 2 - 1
    return network.model.vlm.vision_tower(pixels).last_hidden_state.unflatten(0, images.shape[:2]).flatten(1, 2)


def run_prefix(network: Any, images: Tensor, prompt: Tensor) -> Prefix:
    """Images and prompt all see each other. A camera that is absent is left out, which equals masking it."""
    vlm = network.model.vlm
    seen = vlm.multi_modal_projector(images if is_image_features(images) else run_tower(network, images))
    embeddings = torch.cat([seen, vlm.language_model.embed_tokens(prompt.clamp(min=0))], dim=1)
    mask, cache = pad(prompt >= 0, (seen.shape[1], 0), value=True), _Recording()
    hidden = vlm.language_model(
        inputs_embeds=embeddings,
        attention_mask=_additive(mask[:, None].expand(-1, mask.shape[1], -1), embeddings),
        position_ids=mask.cumsum(1) - 1,
        cache=cache,
        use_cache=True,
    ).last_hidden_state
    return Prefix(_Replaying(cache), mask, (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def run_expert(network: Any, prefix: Prefix, state: Tensor | None, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity at x [B, horizon, width] and the hidden states that it was read from, in float32.

    Only pi0 takes `state`, as a token that sees the prefix and itself. The action tokens see everything.
    """
    with torch.autocast(x.device.type, enabled=False):
        if state is None:
            embeddings, condition = network.embed_action_time(x, time)
            extra = {"timestep_embeds": condition}
        else:
            embeddings, extra = network.embed_action_time(state, x, time), {}
    count = embeddings.shape[1]
    sees = pad(prefix.mask, (0, count), value=True)[:, None].repeat(1, count, 1)
    sees[:, : count - x.shape[1], -x.shape[1] :] = False
    output = network.model.dit(
        inputs_embeds=embeddings,
        attention_mask=_additive(sees, embeddings),
        position_ids=prefix.mask.sum(1, keepdim=True) + torch.arange(count, device=x.device),
        cache=prefix.cache,
        **extra,
    )
    hidden = output.last_hidden_state[:, -x.shape[1] :].float()
    with torch.autocast(x.device.type, enabled=False):
        return network.action_out_proj(hidden), hidden


def _additive(sees: Tensor, like: Tensor) -> Tensor:
    """[B, queries, keys] of flags, to the form that transformers passes on untouched."""
    return like.new_zeros(sees.shape).masked_fill(~sees, -torch.inf)[:, None]
