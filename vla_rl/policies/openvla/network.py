"""OpenVLA's parts, under the names that its checkpoints use."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, pad, relu
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class FilmBlock(nn.Module):
    """A ViT block whose features the instruction scales and shifts, between the attention and the MLP."""

    def __init__(self, block: nn.Module, width: int, language_width: int) -> None:
        super().__init__()
        for name, child in block.named_children():
            self.add_module(name, child)
        self.scale, self.shift = nn.Linear(language_width, width), nn.Linear(language_width, width)

    def forward(self: Any, x: Tensor, language: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        x = (x * (1 + self.scale(language)[:, None]) + self.shift(language)[:, None]).to(x.dtype)
        return x + self.ls2(self.mlp(self.norm2(x)))


class VisionBackbone(nn.Module):
    """`featurizer` is DINOv2 and `fused_featurizer` is SigLIP. Their last blocks and norms are stored but not used."""

    def __init__(self, config: dict[str, Any], normalisation: list[dict[str, Any]], film_width: int | None) -> None:
        super().__init__()
        shapes = config.get("timm_model_kwargs") or [{}, {}]  # only tiny test checkpoints have this key
        self.towers: list[Any] = [
            timm.create_model(name, num_classes=0, img_size=size, **shape)
            for name, size, shape in zip(config["timm_model_ids"], config["image_sizes"], shapes, strict=True)
        ]
        self.featurizer, self.fused_featurizer = self.towers
        self.width: int = sum(tower.embed_dim for tower in self.towers)
        self._statistics = [[entry["mean"], entry["std"]] for entry in normalisation]
        for tower in self.towers if film_width else []:
            tower.blocks = nn.Sequential(
                *(FilmBlock(block, tower.embed_dim, film_width or 0) for block in tower.blocks)
            )

    def pixels(self, images: Tensor) -> list[Tensor]:
        """uint8 [N, height, width, 3] to each tower's input."""
        unit = images.permute(0, 3, 1, 2).float() / 255
        return [(unit - mean) / std for mean, std in unit.new_tensor(self._statistics)[..., None, None]]

    def forward(self, images: Tensor, language: Tensor | None) -> Tensor:
        """[B, cameras, height, width, 3] to [B, cameras * patches, width]. `language` is for FiLM."""
        film = [] if language is None else [language.repeat_interleave(images.shape[1], dim=0)]
        features = []
        for tower, pixels in zip(self.towers, self.pixels(images.flatten(0, 1)), strict=True):
            x = tower.norm_pre(tower._pos_embed(tower.patch_embed(pixels)))
            for block in tower.blocks[:-1]:
                x = block(x, *film)
            features.append(x[:, tower.num_prefix_tokens :])
        return torch.cat(features, dim=-1).reshape(len(images), -1, self.width)


class Projector(nn.Module):
    """Linear layers fc1, fc2, ... with GELU between them."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        for index in range(1, len(widths)):
            self.add_module(f"fc{index}", nn.Linear(widths[index - 1], widths[index]))

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.children()
        for layer in inner:
            x = gelu(layer(x))
        return last(x)


class L1Head(nn.Module):
    """From the hidden states of an action's slots, side by side, to that action."""

    def __init__(self, width: int, action_size: int) -> None:
        super().__init__()
        self.layer_norm1, self.fc1 = nn.LayerNorm(action_size * width), nn.Linear(action_size * width, width)
        self.mlp_resnet_blocks = nn.ModuleList(
            nn.ModuleDict({"ffn": nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())})
            for _ in range(2)
        )
        self.layer_norm2, self.fc2 = nn.LayerNorm(width), nn.Linear(width, action_size)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.fc1(self.layer_norm1(x)))
        for block in self.mlp_resnet_blocks:
            x = x + block.get_submodule("ffn")(x)
        return self.fc2(self.layer_norm2(x))


class TailMlp(LlamaMLP):
    """Computes the last `positions` alone, and gives zeros for the rest."""

    def __init__(self, config: LlamaConfig, positions: int) -> None:
        super().__init__(config)
        self._positions = positions

    def forward(self, x: Tensor) -> Tensor:
        tail = super().forward(x[:, -self._positions :])
        return pad(tail, (0, 0, x.shape[1] - tail.shape[1], 0))


def language_model(text_config: dict[str, Any], causal: bool) -> LlamaForCausalLM:
    """What the config leaves out takes Llama's defaults here, as upstream: an RMSNorm epsilon of 1e-6 among them."""
    config = LlamaConfig(
        **{key: value for key, value in text_config.items() if key not in ("model_type", "torch_dtype", "dtype")}
    )
    # OFT was trained on a fork of transformers in which every token sees every other. Run causally, it fails silently.
    config.is_causal = causal
    return LlamaForCausalLM(config)


def output_rows(layer: Any, hidden: Tensor, rows: slice) -> Tensor:
    """Some of a linear layer's outputs, with its LoRA if it has one. Actions need 256 of the 32,064."""
    result = linear(hidden, layer.weight[rows].to(hidden.dtype))
    for name in getattr(layer, "active_adapters", ()):
        result = result + layer.scaling[name] * linear(layer.lora_A[name](hidden), layer.lora_B[name].weight[rows])
    return result
