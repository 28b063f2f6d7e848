"""SmolVLA's network. B is the batch.

The text layers read the prefix: the images and the prompt, and then the state as one token. The action expert reads the
noisy actions, and each of its layers attends to the keys and values of one text layer.

The images and the prompt never see the state. So they run first and alone, and their result can be stored even while
the state's projection trains.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, silu
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from vla_rl.errors import UserError
from vla_rl.policies.smolvla.config import SmolVlaConfig
from vla_rl.policies.smolvla.layers import CrossAttentionLayer, KeyValues, LastTextLayer, SelfAttentionLayer

_MLP_MULTIPLE = 256


class Prefix(NamedTuple):
    layers: list[KeyValues]
    mask: Tensor  # [B, tokens]: false for padding
    mean: Tensor  # float32 [B, text width]: of what the last layer read of the images and the prompt

    def to_tensors(self) -> dict[str, Tensor]:
        """Keys and values become [B, tokens, layers, heads, head size], so that a longer prompt only adds tokens."""
        keys = torch.stack([layer.keys for layer in self.layers], dim=2)
        values = torch.stack([layer.values for layer in self.layers], dim=2)
        return {"keys": keys, "values": values, "mask": self.mask, "mean": self.mean}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Prefix":
        layers = list(map(KeyValues, tensors["keys"].unbind(2), tensors["values"].unbind(2)))
        return cls(layers, tensors["mask"], tensors["mean"])


class TextModel(nn.Module):
    def __init__(self, config: Any, depth: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList([*(SelfAttentionLayer(config) for _ in range(depth - 1)), LastTextLayer(config)])

    def forward(
        self, hidden: Tensor, positions: Tensor, mask: Tensor, earlier: list[KeyValues] | None = None
    ) -> tuple[Tensor, list[KeyValues]]:
        """Every token attends to all that `mask` keeps. Return the last layer's input, and all keys and values."""
        *layers, last_layer = self.layers
        cached: Sequence[KeyValues | None] = earlier or [None] * len(self.layers)
        seen = []
        for index, layer in enumerate(layers):
            hidden, key_values = layer(hidden, positions, cached[index], mask[:, None])
            seen.append(key_values)
        seen.append(last_layer(hidden, positions, cached[-1]))
        return hidden, seen


class ActionExpert(nn.Module):
    def __init__(self, config: Any, depth: int, self_attention_period: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for index in range(depth):
            attends_to_actions = self_attention_period > 0 and index % self_attention_period == 0
            self.layers.append(SelfAttentionLayer(config) if attends_to_actions else CrossAttentionLayer(config))
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, prefix: Prefix) -> Tensor:
        """An action sees only those before it, and it counts its position from 0 where it sees none."""
        batch_size, horizon, _ = hidden.shape
        own_positions = torch.arange(horizon, device=hidden.device).expand(batch_size, -1)
        later_positions = prefix.mask.sum(1, keepdim=True) + own_positions
        to_prefix = prefix.mask[:, None]
        to_actions = own_positions[:, :, None] >= own_positions[:, None, :]
        to_both = torch.cat([to_prefix.expand(-1, horizon, -1), to_actions], dim=2)

        for layer, cached in zip(self.layers, prefix.layers, strict=True):
            if isinstance(layer, SelfAttentionLayer):
                hidden, _ = layer(hidden, later_positions, cached, to_both)
            else:
                hidden = layer(hidden, own_positions, cached, to_prefix)
        return self.norm(hidden)


class SmolVlaNetwork(nn.Module):
    def __init__(self, config: SmolVlaConfig, vlm_config: Any) -> None:
        super().__init__()
        text_config = vlm_config.text_config
        depth = count_layers(config, vlm_config)
        expert_config = _expert_config(text_config, config.expert_width_multiplier)
        self.text_width = text_config.hidden_size
        self.expert_width = expert_config.hidden_size
        self._periods = config.periods
        _check_image_size(config.image_size, vlm_config)

        self.vision_model = SmolVLMVisionTransformer(vlm_config.vision_config)
        self.connector = SmolVLMConnector(vlm_config)
        self.text_model = TextModel(text_config, depth)
        self.lm_expert = ActionExpert(expert_config, depth, config.self_attn_every_n_layers)
        self.state_proj = nn.Linear(config.max_state_dim, self.text_width)
        self.action_in_proj = nn.Linear(config.max_action_dim, self.expert_width)
        self.action_time_mlp_in = nn.Linear(2 * self.expert_width, self.expert_width)
        self.action_time_mlp_out = nn.Linear(self.expert_width, self.expert_width)
        self.action_out_proj = nn.Linear(self.expert_width, config.max_action_dim)

    def embed_images(self, images: Tensor) -> Tensor:
        """Turn frames [B, cameras, size, size, 3] from 0 to 255 into tokens [B, tokens, text width].

        A camera that is absent is left out, which gives the same result as masking it.
        """
        pixel_values = images.flatten(0, 1).permute(0, 3, 1, 2).float() / 255 * 2 - 1
        tokens = self.connector(self.vision_model(pixel_values).last_hidden_state)
        return tokens.unflatten(0, images.shape[:2]).flatten(1, 2)

    def read_images_and_prompt(self, image_tokens: Tensor, prompt: Tensor) -> Prefix:
        words = self.text_model.embed_tokens(prompt.clamp(min=0))
        embeddings = torch.cat([image_tokens, words], dim=1) * math.sqrt(self.text_width)
        mask = pad(prompt >= 0, (image_tokens.shape[1], 0), value=True)
        hidden, layers = self.text_model(embeddings, mask.cumsum(1) - 1, mask)

        normed = layer_norm(hidden.float(), hidden.shape[-1:])
        mean = (normed * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return Prefix(layers, mask, mean)

    def append_state(self, prefix: Prefix, state: Tensor) -> Prefix:
        """`state` is normalised and padded, [B, max_state_dim]."""
        with torch.autocast(state.device.type, enabled=False):
            token = self.state_proj(state)[:, None]
        position = prefix.mask.sum(1, keepdim=True)
        mask = pad(prefix.mask, (0, 1), value=True)
        _, layers = self.text_model(token, position, mask, prefix.layers)
        return Prefix(layers, mask, prefix.mean)

    def velocity(self, prefix: Prefix, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Return the velocity at x [B, horizon, max_action_dim], and the hidden states that it was read from."""
        with torch.autocast(x.device.type, enabled=False):
            actions = self.action_in_proj(x)
            times = self._embed_time(time)[:, None].expand_as(actions)
            tokens = self.action_time_mlp_out(silu(self.action_time_mlp_in(torch.cat([actions, times], dim=-1))))
        hidden = self.lm_expert(tokens, prefix).float()
        with torch.autocast(x.device.type, enabled=False):
            return self.action_out_proj(hidden), hidden

    def _embed_time(self, time: Tensor) -> Tensor:
        """The shortest period turns 250 times, so the angles need float64."""
        shortest, longest = self._periods
        fractions = torch.linspace(0, 1, self.expert_width // 2, dtype=torch.float64, device=time.device)
        periods = shortest * (longest / shortest) ** fractions
        angles = 2 * math.pi * time.double()[:, None] / periods
        return torch.cat([angles.sin(), angles.cos()], dim=1).float()


def count_layers(config: SmolVlaConfig, vlm_config: Any) -> int:
    """Return the depth of the text model, which is also the expert's."""
    depth = vlm_config.text_config.num_hidden_layers
    if config.num_vlm_layers > 0:
        depth = min(depth, config.num_vlm_layers)
    if config.num_expert_layers > 0 and config.num_expert_layers != depth:
        raise UserError(
            f"num_expert_layers is {config.num_expert_layers}, for {depth} text layers. "
            "Only an expert with a layer for each of those is supported."
        )
    return depth


def _expert_config(text_config: Any, width_multiplier: float) -> Any:
    """The expert keeps the text model's heads and their size."""
    config = deepcopy(text_config)
    config.hidden_size = int(width_multiplier * text_config.hidden_size)
    if config.hidden_size == 0 or config.hidden_size % 2:
        raise UserError(f"expert_width_multiplier gives the width {config.hidden_size}, which should be even.")
    mlp_width = 4 * int(2 * config.hidden_size / 3)
    config.intermediate_size = _MLP_MULTIPLE * math.ceil(mlp_width / _MLP_MULTIPLE)
    return config


def _check_image_size(size: int, vlm_config: Any) -> None:
    token_size = vlm_config.vision_config.patch_size * vlm_config.scale_factor
    if size % token_size:
        raise UserError(
            f"The images are {size} pixels wide (resize_imgs_with_padding, policy.image_size), "
            f"which should be a multiple of {token_size}."
        )
