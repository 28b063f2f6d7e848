"""SmolVLA's two kinds of Llama layer. Their attributes are the names in checkpoints.

Queries, keys and values are [B, tokens, heads, head size], where B is the batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

_ROPE_BASE = 10_000  # LeRobot's, whatever the VLM's config says


class KeyValues(NamedTuple):
    keys: Tensor  # already rotated
    values: Tensor

    def followed_by(self, later: "KeyValues") -> "KeyValues":
        return KeyValues(torch.cat([self.keys, later.keys], dim=1), torch.cat([self.values, later.values], dim=1))


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Apply the rotary position embedding (RoPE) for positions [B, tokens], in float32."""
    half = x.shape[-1] // 2
    periods = _ROPE_BASE ** (torch.arange(half, device=x.device, dtype=torch.float32) / half)
    angles = positions[:, :, None, None] / periods
    cos = angles.cos()
    sin = angles.sin()
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class _Attention(nn.Module):
    def __init__(self, config: Any, source_width: int, has_queries: bool = True) -> None:
        """The keys and values are projected from `source_width` features."""
        super().__init__()
        self.head_size = config.head_dim
        self.k_proj = nn.Linear(source_width, config.num_key_value_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(source_width, config.num_key_value_heads * config.head_dim, bias=False)
        if has_queries:
            self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * config.head_dim, bias=False)
            self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=False)

    def key_values(self, hidden: Tensor, positions: Tensor) -> KeyValues:
        keys = rotate(self._split_heads(self.k_proj(hidden)), positions)
        values = self._split_heads(self.v_proj(hidden))
        return KeyValues(keys, values.clone())  # FSDP needs an output that is not a view

    def project_again(self, cached: KeyValues) -> KeyValues:
        """Project another network's keys and values. They are not rotated again."""
        keys = self.k_proj(cached.keys.flatten(2))
        values = self.v_proj(cached.values.flatten(2))
        return KeyValues(self._split_heads(keys), self._split_heads(values))

    def forward(self, hidden: Tensor, positions: Tensor, seen: KeyValues, attends: Tensor) -> Tensor:
        """`attends` is [B, queries or 1, keys]."""
        queries = rotate(self._split_heads(self.q_proj(hidden)), positions)
        group_size = queries.shape[2] // seen.keys.shape[2]
        keys = seen.keys.repeat_interleave(group_size, dim=2)
        values = seen.values.repeat_interleave(group_size, dim=2)
        output = scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), attends[:, None]
        )
        return self.o_proj(output.transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))


class _Layer(nn.Module):
    def __init__(self, config: Any, source_width: int) -> None:
        super().__init__()
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(config, source_width)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def _add_mlp(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class SelfAttentionLayer(_Layer):
    def __init__(self, config: Any) -> None:
        super().__init__(config, config.hidden_size)

    def forward(
        self, hidden: Tensor, positions: Tensor, earlier: KeyValues | None, attends: Tensor
    ) -> tuple[Tensor, KeyValues]:
        """Return the output, and the keys and values of the `earlier` tokens and of these."""
        normed = self.input_layernorm(hidden)
        seen = _with_earlier(self.self_attn.key_values(normed, positions), earlier)
        hidden = hidden + self.self_attn(normed, positions, seen, attends)
        return self._add_mlp(hidden), seen


class LastTextLayer(nn.Module):
    """The expert reads this layer's keys and values, and nothing reads its output. So it has only what gives those."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(config, config.hidden_size, has_queries=False)

    def forward(self, hidden: Tensor, positions: Tensor, earlier: KeyValues | None) -> KeyValues:
        return _with_earlier(self.self_attn.key_values(self.input_layernorm(hidden), positions), earlier)


class CrossAttentionLayer(_Layer):
    def __init__(self, config: Any) -> None:
        super().__init__(config, config.num_key_value_heads * config.head_dim)

    def forward(self, hidden: Tensor, positions: Tensor, prefix: KeyValues, attends: Tensor) -> Tensor:
        seen = self.self_attn.project_again(prefix)
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), positions, seen, attends)
        return self._add_mlp(hidden)


def _with_earlier(own: KeyValues, earlier: KeyValues | None) -> KeyValues:
    return own if earlier is None else earlier.followed_by(own)
