"""The `policy.*` keys of SmolVLA."""

from typing import Annotated

from pydantic import Field

from vla_rl.config.fields import Location
from vla_rl.config.options import BareModelOptions, Trait
from vla_rl.policies.options import (
    MAX_LAYERS,
    CameraAndChunkOptions,
    FlowOptions,
    HorizonOptions,
    ImageSizeOptions,
    StatsKeyOptions,
)


class SmolVlaOptions(
    ImageSizeOptions, HorizonOptions, FlowOptions, CameraAndChunkOptions, StatsKeyOptions, BareModelOptions
):
    family_name = "smolvla"

    vlm: Annotated[Location | None, Trait.LOCAL] = Field(
        None, description="SmolVLA: the SmolVLM2 whose config and tokenizer it reads. Default: its `vlm_model_name`."
    )
    language_layers: int | None = Field(
        None, ge=1, le=MAX_LAYERS, description="A new SmolVLA: the text layers that it keeps. Default: 16."
    )
