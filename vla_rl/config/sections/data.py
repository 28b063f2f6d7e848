"""Demonstrations, and supervised training on them."""

from typing import Literal

from pydantic import Field

from vla_rl.config.fields import Names
from vla_rl.config.parsing import Section


class Demos(Section):
    episodes: int = Field(20, ge=1, description="Episodes to record for each task.")
    source: Literal["expert", "policy"] = Field("expert", description="The scripted expert, or `policy.path`.")
    keep: Literal["successes", "all"] = Field("successes", description="`all` gives a reward model its failures.")
    format: Literal["hdf5", "lerobot"] = Field("hdf5", description="Write LIBERO's HDF5, or LeRobot v3.0.")
    image_size: int | None = Field(None, ge=16, le=2048, description="Default: the policy's, or `compact.image_size`.")
    noise: float = Field(0.2, ge=0, description="Deviation of the noise on the expert's executed motion.")
    orientation: Literal["upright", "rotate", "flip", "mirror"] | None = Field(
        None, description="Reading: what the stored images need. Default: by the format."
    )
    image_keys: tuple[str, ...] | None = Field(
        None, description="Reading LeRobot: the feature for each of the policy's cameras. Default: by their names."
    )
    state_keys: Names | None = Field(
        None, description="Reading LeRobot: the features that make the state. Default: `observation.state`."
    )
    gripper: Literal["signed", "one_opens", "one_closes", "none"] | None = Field(
        None, description="Reading: -1 opens and +1 closes, or it runs from 0 to 1, or `none`. Default: from the data."
    )
    action_units: Literal["robot", "unit_range"] | None = Field(
        None, description="Reading: whether -1 and 1 stand for the robot's bounds. Default: by the files."
    )
    control_hz: float | None = Field(None, gt=0, description="Reading: the true rate, where `fps` is wrong or missing.")


class Sft(Section):
    steps: int = Field(1000, ge=1, description="Optimizer steps, also of `vla-rl train-reward`.")
    batch_size: int = Field(64, ge=1, description="Examples per step, rounded up to a multiple of the ranks.")
    lr: float = Field(2e-3, gt=0, description="The peak of a warmup and cosine schedule.")
    window_gib: float = Field(4.0, gt=0, description="Decoded frames that a rank holds, and samples from, at a time.")
    statistics: Literal["checkpoint", "dataset"] | None = Field(
        None, description="Which scale states and actions. Default: the checkpoint's, if it has any for `env.suite`."
    )
