"""The `policy.*` keys of `vlm`. Those that shape the head are stored with it, so only a new head needs them."""

from typing import Literal

from pydantic import Field

from vla_rl.config.fields import Names
from vla_rl.config.options import BareModelOptions
from vla_rl.policies.options import (
    MAX_LAYERS,
    AttentionOptions,
    ChunkOptions,
    FlowOptions,
    HeadOptions,
    ImageSizeOptions,
    RegressionOptions,
    StateInPromptOptions,
)

MAX_BINS = 1024

Readout = Literal["language", "keypoints"]


class VlmOptions(
    StateInPromptOptions,
    ImageSizeOptions,
    RegressionOptions,
    FlowOptions,
    HeadOptions,
    ChunkOptions,
    AttentionOptions,
    BareModelOptions,
):
    family_name = "vlm"

    cameras: Names | None = Field(None, description="As for other families, but it may be empty.")
    readout: Readout | None = Field(
        None, description="vlm: the head reads the language model (default), or `keypoints` in the vision tower."
    )
    vision_layers: int | None = Field(
        None, ge=1, le=MAX_LAYERS, description="vlm: the tower's layers that `keypoints` runs. Default: 3."
    )
    bins: int | None = Field(None, ge=2, le=MAX_BINS, description="vlm: the tokens for an action value. Default: 64.")
