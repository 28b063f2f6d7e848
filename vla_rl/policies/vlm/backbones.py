"""The pretrained part of a policy, in the two ways that a head can read it. B is the batch.

Each returns tensors by name, which can be stored while the backbone is frozen.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.errors import UserError
from vla_rl.policies.base import PAD, Inputs
from vla_rl.policies.vlm.model import find_vision_tower
from vla_rl.policies.vlm.processing import ObservationProcessor

_MAX_COMPONENTS = 32  # with more, a head learns a few demonstrations by heart
_VARIANCE_FLOOR = 1e-4  # as a share of the largest: a direction in which the frames hardly vary is not magnified
# The state is written into a prompt in tenths of its deviation, and cut off at two digits.
_STATE_RESOLUTION = 10
_LARGEST_STATE_NUMBER = 99


class LanguageBackbone(nn.Module):
    """The whole model but its output layer. It reads the frames, the instruction and optionally the state."""

    def __init__(self, model: Any, processor: ObservationProcessor, state_in_prompt: bool) -> None:
        super().__init__()
        self.model = model.base_model
        if self.model is model:
            raise UserError(f"'{model.config.model_type}' does not give its hidden states as other models do.")
        self.width = model.get_output_embeddings().weight.shape[1]
        self._processor = processor
        self._state_in_prompt = state_in_prompt

    def forward(self, inputs: Inputs, state: Tensor) -> dict[str, Tensor]:
        """Return `hidden` [B, 2, width]: the last token's output, and the mean of all. `state` is normalised."""
        texts = self._processor.decode_instructions(inputs.prompt)
        if self._state_in_prompt:
            texts = [f"{text}\nState: {words}" for text, words in zip(texts, _spell(state), strict=True)]
        # A batch is as long as if it had the longest instruction, since its shape decides how a row is rounded.
        unused_width = int((inputs.prompt == PAD).all(0).sum())
        model_inputs = self._processor.model_inputs(inputs.images, texts, more_padding=unused_width)
        hidden = self.model(**model_inputs, use_cache=False).last_hidden_state.float()

        mask = model_inputs["attention_mask"].bool()
        lengths = mask.sum(1)
        last = hidden[torch.arange(len(hidden)), lengths - 1]
        mean = hidden.masked_fill(~mask[..., None], 0).sum(1) / lengths[:, None]
        return {"hidden": torch.stack([last, mean], dim=1)}


def _spell(state: Tensor) -> list[str]:
    numbers = (_STATE_RESOLUTION * state).round().clamp(-_LARGEST_STATE_NUMBER, _LARGEST_STATE_NUMBER)
    return [" ".join(f"{number:+03d}" for number in row) for row in numbers.long().tolist()]


class Whitening(nn.Module):
    """Projects features on their principal components, each with a variance of 1. It is fitted, and never trained."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.components = min(width, _MAX_COMPONENTS)
        self.mean = nn.Parameter(torch.zeros(width))
        self.projection = nn.Parameter(torch.eye(width, self.components))

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return (features.float() - self.mean) @ self.projection

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Fit it to features [samples, width]."""
        variances, directions = torch.linalg.eigh(features.double().T.cov())  # in ascending order
        variances = variances[-self.components :]
        floor = _VARIANCE_FLOOR * variances[-1] + torch.finfo(torch.float32).eps
        self.mean.copy_(features.mean(0))
        self.projection.copy_(directions[:, -self.components :] / (variances + floor).sqrt())


class PatchBackbone(nn.Module):
    """The vision tower's first layers and the word embeddings. Early layers still tell where things are."""

    def __init__(self, model: Any, processor: ObservationProcessor, vision_layers: int) -> None:
        super().__init__()
        self.tower = _first_layers(model, vision_layers)
        self.words = model.get_input_embeddings()
        self.whitening = Whitening(self.tower.config.hidden_size)
        self._processor = processor

    def forward(self, inputs: Inputs, state: Tensor) -> dict[str, Tensor]:
        """Return `patches` [B, cameras, patches, components], and `words` [B, length, width] with zeros as padding."""
        is_word = inputs.prompt != PAD
        words = self.words(inputs.prompt.clamp(min=0)).float() * is_word[..., None]
        return {"patches": self.whitening(self.patch_features(inputs.images)), "words": words}

    def patch_features(self, images: Tensor) -> Tensor:
        """Return the tower's output [B, cameras, patches, width], row by row."""
        pixel_values = self._processor.pixel_values(images)
        hidden = self.tower(pixel_values=pixel_values).last_hidden_state
        patches = math.prod(side // self.tower.config.patch_size for side in pixel_values.shape[-2:])
        return hidden[:, -patches:].unflatten(0, images.shape[:2])  # a class token would come first


def _first_layers(model: Any, count: int) -> Any:
    """Cut the vision tower short. It must be a plain vision transformer, as SigLIP and CLIP are."""
    tower: Any = find_vision_tower(model)
    layers = getattr(getattr(tower, "encoder", None), "layers", None)
    patch_embedding = getattr(getattr(tower, "embeddings", None), "patch_embedding", None)
    if layers is None or not isinstance(patch_embedding, nn.Conv2d):
        raise UserError(
            f"policy.readout=keypoints needs a vision tower like SigLIP or CLIP, which '{model.config.model_type}' "
            "does not have. Set policy.readout=language."
        )
    if count > len(layers):
        raise UserError(f"policy.vision_layers is {count}, and this model's vision tower has {len(layers)}.")
    tower.encoder.layers = layers[:count]
    return tower
