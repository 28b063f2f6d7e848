"""The `policy.*` keys of OpenVLA and OpenVLA-OFT."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from vla_rl.config.fields import Location
from vla_rl.config.options import Trait
from vla_rl.policies.options import (
    AttentionOptions,
    CameraAndChunkOptions,
    CameraOptions,
    HeadOptions,
    RegressionOptions,
    StatisticsOptions,
)


class OpenVlaOptions(HeadOptions, CameraOptions, AttentionOptions, StatisticsOptions):
    eval_transform: bool = Field(True, description="OpenVLA, OFT: apply the JPEG round trip and the centre crop.")
    gripper: Literal["openvla", "none"] | None = Field(
        None,
        description="OpenVLA, OFT: whether the last action value is OpenVLA's gripper. Default: by the statistics.",
    )
    config_from: Annotated[Location | None, Trait.LOCAL] = Field(
        None, description="OpenVLA, OFT: the checkpoint that has the JSON files that another trainer's save lacks."
    )

    @field_validator("head")
    @classmethod
    def _is_ofts(cls, head: str | None) -> str | None:
        if head not in (None, "tokens", "l1"):
            raise ValueError(f"OpenVLA and OFT have the heads `tokens` and `l1`, not `{head}`.")
        return head


class OftTokenOptions(CameraAndChunkOptions, OpenVlaOptions):
    stop_token: bool = Field(True, description="OFT: false for checkpoints that RLinf's own variant tuned.")


class OftOptions(RegressionOptions, OftTokenOptions):
    """Adds the keys that only the L1 head takes."""
