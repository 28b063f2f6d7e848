"""OpenVLA's modules. Their attributes have the names that its checkpoints use. B is the batch."""

from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, pad, relu
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class FilmBlock(nn.Module):
    """A vision transformer's block with FiLM (feature-wise linear modulation).

    The instruction scales and shifts the features between the attention and the MLP.
    """

    def __init__(self, block: nn.Module, width: int, language_width: int) -> None:
        super().__init__()
        for name, child in block.named_children():
            self.add_module(name, child)
        self.scale = nn.Linear(language_width, width)
        self.shift = nn.Linear(language_width, width)

    def forward(self: Any, x: Tensor, language_embedding: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        scaled = x * (1 + self.scale(language_embedding)[:, None])
        shifted = scaled + self.shift(language_embedding)[:, None]
        x = shifted.to(x.dtype)
        return x + self.ls2(self.mlp(self.norm2(x)))


class VisionBackbone(nn.Module):
    """Two vision towers, whose features are concatenated. `featurizer` is DINOv2 and `fused_featurizer` is SigLIP.

    Each tower's last block and final norm are stored but not used.
    """

    def __init__(self, config: dict[str, Any], pixel_statistics: list[dict[str, Any]], film_width: int | None) -> None:
        """`film_width` is that of the language embedding, or None for a backbone without FiLM."""
        super().__init__()
        model_kwargs = config.get("timm_model_kwargs") or [{}, {}]  # published checkpoints lack this key
        self.towers: list[Any] = []
        for model_id, size, kwargs in zip(config["timm_model_ids"], config["image_sizes"], model_kwargs, strict=True):
            self.towers.append(timm.create_model(model_id, num_classes=0, img_size=size, **kwargs))
        self.featurizer, self.fused_featurizer = self.towers
        self.width: int = sum(tower.embed_dim for tower in self.towers)
        self._pixel_statistics = [[entry["mean"], entry["std"]] for entry in pixel_statistics]

        if film_width:
            for tower in self.towers:
                film_blocks = [FilmBlock(block, tower.embed_dim, film_width) for block in tower.blocks]
                tower.blocks = nn.Sequential(*film_blocks)

    def pixels(self, images: Tensor) -> list[Tensor]:
        """Normalise uint8 images [N, height, width, 3] for each tower, to [N, 3, height, width]."""
        scaled = images.permute(0, 3, 1, 2).float() / 255
        statistics = scaled.new_tensor(self._pixel_statistics)[..., None, None]  # [towers, 2, 3, 1, 1]
        return [(scaled - mean) / std for mean, std in statistics]

    def forward(self, images: Tensor, language_embedding: Tensor | None) -> Tensor:
        """Turn images [B, cameras, height, width, 3] into patch features [B, cameras * patches, self.width].

        `language_embedding` [B, language width] is for FiLM, and None without it.
        """
        batch_size, num_cameras = images.shape[:2]
        film_inputs = []
        if language_embedding is not None:
            film_inputs = [language_embedding.repeat_interleave(num_cameras, dim=0)]

        features = []
        for tower, pixel_values in zip(self.towers, self.pixels(images.flatten(0, 1)), strict=True):
            x = tower.patch_embed(pixel_values)
            x = tower._pos_embed(x)
            x = tower.norm_pre(x)
            for block in tower.blocks[:-1]:
                x = block(x, *film_inputs)
            features.append(x[:, tower.num_prefix_tokens :])
        return torch.cat(features, dim=-1).reshape(batch_size, -1, self.width)


class Projector(nn.Module):
    """Linear layers named fc1, fc2 and so on, with GELU between them. `widths` starts with that of the input."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        for number, (input_width, output_width) in enumerate(pairwise(widths), start=1):
            self.add_module(f"fc{number}", nn.Linear(input_width, output_width))

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.children()
        for layer in hidden_layers:
            x = gelu(layer(x))
        return output_layer(x)


class MlpResNetBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.ffn(x)


class L1Head(nn.Module):
    """OFT's regression head. It reads an action from the concatenated hidden states of that action's slots."""

    def __init__(self, width: int, action_size: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(action_size * width)
        self.fc1 = nn.Linear(action_size * width, width)
        self.mlp_resnet_blocks = nn.ModuleList(MlpResNetBlock(width) for _ in range(2))
        self.layer_norm2 = nn.LayerNorm(width)
        self.fc2 = nn.Linear(width, action_size)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.fc1(self.layer_norm1(x)))
        for block in self.mlp_resnet_blocks:
            x = block(x)
        return self.fc2(self.layer_norm2(x))


class TailMlp(LlamaMLP):
    """Llama's MLP, which computes only the last `num_positions` of the sequence and gives zeros for the rest."""

    def __init__(self, config: LlamaConfig, num_positions: int) -> None:
        super().__init__(config)
        self._num_positions = num_positions

    def forward(self, x: Tensor) -> Tensor:
        tail = super().forward(x[:, -self._num_positions :])
        num_skipped = x.shape[1] - tail.shape[1]
        return pad(tail, (0, 0, num_skipped, 0))


def build_action_head(width: int, action_size: int) -> nn.ModuleDict:
    """Build the L1 head under the key `model`, where OFT's checkpoints keep it."""
    return nn.ModuleDict({"model": L1Head(width, action_size)})


def build_proprio_projector(state_size: int, width: int) -> Projector:
    """Build the module that turns the robot's state into one embedding."""
    return Projector(state_size, width, width)


def language_model(text_config: dict[str, Any], causal: bool) -> LlamaForCausalLM:
    """Build Llama. As upstream, what the config leaves out takes its default, such as an RMSNorm epsilon of 1e-6."""
    ignored = ("model_type", "torch_dtype", "dtype")
    config_values = {key: value for key, value in text_config.items() if key not in ignored}
    config = LlamaConfig(**config_values)
    # OFT was trained on a fork of transformers in which every token sees every other. Run causally, it fails silently.
    config.is_causal = causal
    return LlamaForCausalLM(config)


def compute_logits(lm_head: Any, hidden: Tensor, token_ids: slice) -> Tensor:
    """Compute the logits of some tokens only, with the head's LoRA if it has one. Actions need 256 of the 32,064."""
    logits = linear(hidden, lm_head.weight[token_ids].to(hidden.dtype))
    for adapter in getattr(lm_head, "active_adapters", ()):
        low_rank = lm_head.lora_A[adapter](hidden)
        delta = linear(low_rank, lm_head.lora_B[adapter].weight[token_ids])
        logits = logits + lm_head.scaling[adapter] * delta
    return logits
