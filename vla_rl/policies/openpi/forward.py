"""Running transformers' pi0 and pi0.5 as one pass over the prefix, and then any number of denoising steps.

The prefix is the images and the prompt, which the vision-language model (VLM) reads. The suffix is the noisy actions,
which the action expert reads while it attends to the prefix's keys and values. B is the batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from vla_rl.policies.padded_resize import BAR_MARKER, BELOW_BLACK, Bars


class _WriteOnceCache(DynamicCache):
    """Keeps each layer's first keys and values, so that recomputing a layer for the backward pass changes nothing."""

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if layer == len(self.layers):
            super().update(keys, values, layer)
        return keys, values


class _ReadOnlyCache(DynamicCache):
    """Puts the prefix's keys and values in front of a step's. The stock cache would also keep the step's."""

    def __init__(self, prefix_cache: _WriteOnceCache) -> None:
        super().__init__()
        self.layers = prefix_cache.layers

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        cached: Any = self.layers[layer]
        all_keys = torch.cat([cached.keys, keys], dim=-2)
        all_values = torch.cat([cached.values, values], dim=-2)
        return all_keys, all_values


class Prefix(NamedTuple):
    """What the VLM made of the images and the prompt."""

    cache: _ReadOnlyCache
    mask: Tensor  # [B, tokens]: false for padding
    mean: Tensor  # float32 [B, VLM width]: the VLM's output, averaged over the tokens that are not padding

    def to_tensors(self) -> dict[str, Tensor]:
        """Keys and values become [B, tokens, layers, heads, head size], so that a longer prompt only adds tokens."""
        layers: list[Any] = self.cache.layers
        keys = torch.stack([layer.keys.transpose(1, 2) for layer in layers], dim=2)
        values = torch.stack([layer.values.transpose(1, 2) for layer in layers], dim=2)
        return {"keys": keys, "values": values, "mask": self.mask, "mean": self.mean}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Prefix":
        cache = _WriteOnceCache()
        for layer in range(tensors["keys"].shape[2]):
            keys = tensors["keys"][:, :, layer].transpose(1, 2)
            values = tensors["values"][:, :, layer].transpose(1, 2)
            cache.update(keys, values, layer)
        return cls(_ReadOnlyCache(cache), tensors["mask"], tensors["mean"])


def run_vision_tower(network: Any, images: Tensor, bars: Bars) -> Tensor:
    """Turn uint8 images [B, cameras, height, width, 3] into features [B, cameras * patches, tower width]."""
    frames = images.flatten(0, 1)
    pixel_values = frames.permute(0, 3, 1, 2).float() / 255 * 2 - 1
    if bars == "below_black":
        is_bar = (frames == frames.new_tensor(BAR_MARKER)).all(-1)
        pixel_values = pixel_values.masked_fill(is_bar[:, None], BELOW_BLACK)
    features = network.model.vlm.vision_tower(pixel_values).last_hidden_state
    return features.unflatten(0, images.shape[:2]).flatten(1, 2)


def run_prefix(network: Any, image_features: Tensor, prompt: Tensor) -> Prefix:
    """Run the VLM over the vision tower's features and the prompt, whose tokens all attend to each other.

    A camera that is absent is left out, which gives the same result as masking it.
    """
    vlm = network.model.vlm
    image_embeddings = vlm.multi_modal_projector(image_features)
    prompt_embeddings = vlm.language_model.embed_tokens(prompt.clamp(min=0))
    embeddings = torch.cat([image_embeddings, prompt_embeddings], dim=1)

    mask = pad(prompt >= 0, (image_embeddings.shape[1], 0), value=True)
    attends = mask[:, None].expand(-1, mask.shape[1], -1)
    cache = _WriteOnceCache()
    output = vlm.language_model(
        inputs_embeds=embeddings,
        attention_mask=_additive_mask(attends, embeddings),
        position_ids=mask.cumsum(1) - 1,
        cache=cache,
        use_cache=True,
    )

    hidden_sum = (output.last_hidden_state.float() * mask[..., None]).sum(1)
    return Prefix(_ReadOnlyCache(cache), mask, hidden_sum / mask.sum(1, keepdim=True))


def run_action_expert(
    network: Any, prefix: Prefix, state: Tensor | None, noisy_actions: Tensor, time: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the velocity at `noisy_actions` [B, horizon, action width], and the hidden states that it was read from.

    Both are float32. Only pi0 takes `state`, as a token that attends to the prefix and to itself. The action tokens
    attend to everything.
    """
    device = noisy_actions.device
    with torch.autocast(device.type, enabled=False):
        if state is None:
            # pi0.5 gives the time to the expert's adaptive norms.
            embeddings, time_embedding = network.embed_action_time(noisy_actions, time)
            conditioning = {"timestep_embeds": time_embedding}
        else:
            embeddings = network.embed_action_time(state, noisy_actions, time)
            conditioning = {}

    horizon = noisy_actions.shape[1]
    suffix_length = embeddings.shape[1]
    num_state_tokens = suffix_length - horizon
    key_mask = pad(prefix.mask, (0, suffix_length), value=True)
    attends = key_mask[:, None].repeat(1, suffix_length, 1)
    attends[:, :num_state_tokens, -horizon:] = False
    positions = prefix.mask.sum(1, keepdim=True) + torch.arange(suffix_length, device=device)

    output = network.model.dit(
        inputs_embeds=embeddings,
        attention_mask=_additive_mask(attends, embeddings),
        position_ids=positions,
        cache=prefix.cache,
        **conditioning,
    )
    hidden = output.last_hidden_state[:, -horizon:].float()
    with torch.autocast(device.type, enabled=False):
        velocity = network.action_out_proj(hidden)
    return velocity, hidden


def _additive_mask(attends: Tensor, embeddings: Tensor) -> Tensor:
    """Turn flags [B, queries, keys] into a mask [B, 1, queries, keys] of 0 and -inf, in the embeddings' dtype.

    transformers passes a mask of this form on to the attention unchanged.
    """
    return embeddings.new_zeros(attends.shape).masked_fill(~attends, -torch.inf)[:, None]
