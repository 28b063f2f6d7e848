"""The `policy.*` keys of OpenVLA and OpenVLA-OFT."""

from typing import Annotated, Literal

from pydantic import Field

from vla_rl.config.fields import Location
from vla_rl.config.options import Trait
from vla_rl.policies.options import AttentionOptions, CameraAndChunkOptions, CameraOptions, StatisticsOptions


class OpenVlaOptions(CameraOptions, AttentionOptions, StatisticsOptions):
    eval_transform: bool = Field(True, description="OpenVLA, OFT: apply the JPEG round trip and the centre crop.")
    head: Literal["tokens", "l1"] | None = Field(None, description="OFT: the head that you expect the files to hold.")
    gripper: Literal["openvla", "none"] | None = Field(
        None,
        description="OpenVLA, OFT: whether the last action value is OpenVLA's gripper. Default: by the statistics.",
    )
    config_from: Annotated[Location | None, Trait.LOCAL] = Field(
        None, description="OpenVLA, OFT: the checkpoint that has the JSON files that another trainer's save lacks."
    )


class OftTokenOptions(CameraAndChunkOptions, OpenVlaOptions):
    stop_token: bool = Field(True, description="OFT: false for checkpoints that RLinf's own variant tuned.")


class OftOptions(OftTokenOptions):
    """Adds the keys that only the L1 head takes."""

    distribution: Literal["laplace", "gaussian"] = Field("laplace", description="OFT's L1 head: the noise for RL.")
    initial_scale: float = Field(0.1, gt=0, description="OFT's L1 head: where that noise's learned scale starts.")
