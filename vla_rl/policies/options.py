"""`policy.*` keys that several families share. A family's own `options.py` inherits those that it takes."""

from typing import Annotated, Literal

from pydantic import Field

from vla_rl.config.fields import Names
from vla_rl.config.options import Options, Trait

MAX_HORIZON = 1024
MAX_VALUES = 1024  # of an action or a state
MAX_FLOW_STEPS = 1000


class StatisticsOptions(Options):
    stats_key: str | None = Field(None, description="Which action statistics. Default: those of `env.suite`.")
    normalization: Literal["zscore", "quantile", "bounds"] | None = Field(
        None, description="Which statistics scale states and actions. Default: quantiles, or the preset's."
    )


class AttentionOptions(Options):
    attention: Annotated[Literal["sdpa", "eager", "flash"], Trait.LOCAL, Trait.MAY_CHANGE] = Field(
        "sdpa", description="`flash` is for OpenVLA and OFT."
    )


class CameraOptions(Options):
    cameras: Annotated[Names, Field(min_length=1)] | None = Field(
        None, description="The cameras that it reads, in order, by the robot's names. Default: as published."
    )


class CameraAndChunkOptions(CameraOptions):
    chunk: int | None = Field(
        None, ge=1, le=MAX_HORIZON, description="OFT: actions predicted. pi0: how many of them are executed."
    )


class FlowOptions(Options):
    flow: Literal["sde", "noise"] = Field("sde", description="pi0: explore by flow-SDE or by flow-noise.")
    flow_steps: int | None = Field(
        None, ge=1, le=MAX_FLOW_STEPS, description="pi0: denoising steps, in evaluation too. Default: 10."
    )
    noise_level: float = Field(0.5, gt=0, description="pi0: flow-SDE's eta.")
