"""The `env.*` keys of ManiSkill's suites."""

from typing import Literal

from pydantic import Field

from vla_rl.config.options import Options


class ManiSkillOptions(Options):
    sim_backend: Literal["cpu", "gpu"] = Field(
        "cpu", description="ManiSkill's physics. `gpu` runs `workers` x `episodes_per_worker` episodes as one batch."
    )
    wrist_camera: bool = Field(
        False, description="`maniskill`: give every task the Panda that has a `hand_camera`. It starts turned by 90°."
    )
