"""`vlm_policy.json`: what makes a policy of the model beside it. The head's weights are in `vlm_head.safetensors`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from vla_rl.config.parsing import Section, validate
from vla_rl.files import check_format, read_json
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.options import MAX_HORIZON, MAX_IMAGE_SIZE, MAX_LAYERS, MAX_VALUES, MIN_IMAGE_SIZE
from vla_rl.policies.vlm.options import MAX_BINS, Readout, VlmOptions

SETTINGS_FILE = "vlm_policy.json"
HEAD_FILE = "vlm_head.safetensors"
FORMAT = 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SMALLEST_SCALE = 1e-6  # of a constant action column, which the policy then gives back whatever its head says

_Number = Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
_Scale = Annotated[float, Field(gt=0, le=_FLOAT32_MAX)]


class Architecture(Section):
    """Each field is set by the `policy.*` key of its name."""

    head: Literal["tokens", "regression", "flow"] = "tokens"
    readout: Readout = "language"
    cameras: tuple[str, ...]
    image_size: int = Field(ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)
    chunk: int = Field(8, ge=1, le=MAX_HORIZON)
    bins: int = Field(64, ge=2, le=MAX_BINS)
    vision_layers: int = Field(3, ge=1, le=MAX_LAYERS)
    state_in_prompt: bool

    def conflicts(self, options: VlmOptions) -> list[str]:
        """Return the keys that ask for another head than this. Cameras may change their names, but not their number."""
        asked = chosen_fields(options)
        if len(asked.get("cameras", self.cameras)) == len(self.cameras):
            asked.pop("cameras", None)
        return [key for key, value in asked.items() if value != getattr(self, key)]


def chosen_fields(options: VlmOptions) -> dict[str, Any]:
    """Return the fields of `Architecture` that the user has set."""
    return options.model_dump(include=set(Architecture.model_fields), exclude_none=True)


class Statistics(Section):
    state_mean: tuple[_Number, ...] = Field(max_length=MAX_VALUES)
    state_scale: tuple[_Scale, ...]
    action_low: tuple[_Number, ...] = Field(min_length=1, max_length=MAX_VALUES)
    action_high: tuple[_Number, ...]

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if len(self.state_mean) != len(self.state_scale):
            raise ValueError("state_mean and state_scale should have one length.")
        if len(self.action_low) != len(self.action_high) or np.greater(self.action_low, self.action_high).any():
            raise ValueError("action_low should have a value for each of action_high, and none above it.")
        return self

    def state_normalizer(self) -> Normalizer:
        return Normalizer(np.array(self.state_mean), np.array(self.state_scale))

    def action_normalizer(self) -> Normalizer:
        """It maps each column's range onto [-1, 1]."""
        low = np.array(self.action_low)
        high = np.array(self.action_high)
        return Normalizer((low + high) / 2, np.maximum((high - low) / 2, _SMALLEST_SCALE))


class VlmSettings(Section):
    format: int = FORMAT
    architecture: Architecture
    statistics: Statistics


def read_settings(path: Path) -> VlmSettings:
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    return validate(VlmSettings, content, str(path))
