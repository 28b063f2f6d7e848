"""The `env.*` keys of robots on other machines."""

from typing import Annotated

from pydantic import Field

from vla_rl.config.options import Trait
from vla_rl.sim.gymnasium.options import RobotOptions


class RemoteOptions(RobotOptions):
    host: Annotated[str, Trait.LOCAL, Trait.MAY_CHANGE] = Field(
        "127.0.0.1", min_length=1, description="remote: where to listen. Off loopback, set `VLA_RL_API_KEY`."
    )
    port: Annotated[int, Trait.LOCAL, Trait.MAY_CHANGE] = Field(
        8100, ge=0, lt=2**16, description="remote: the port that robots connect to. 0 takes a free one."
    )
    max_message_mib: Annotated[float, Trait.LOCAL, Trait.MAY_CHANGE] = Field(
        16.0, gt=0, lt=2**20, description="remote: the largest message that a robot may send."
    )
    connect_timeout_s: Annotated[float | None, Trait.LOCAL, Trait.MAY_CHANGE] = Field(
        None, gt=0, le=1e6, description="remote: stop after waiting so long for a robot. Default: no limit."
    )
