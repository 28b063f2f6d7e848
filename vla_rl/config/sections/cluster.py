"""Where the processes run, and what happens when one fails."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from vla_rl.config.parsing import Section


def _address(given: str) -> str:
    """Refuse the other words that Ray takes: `local` would start an instance with its defaults."""
    found = re.fullmatch(r"auto|[\w.-]+:(\d{1,5})", given)
    if not found or int(found[1] or 0) > 65535:
        raise ValueError(f"'{given}' should be `auto`, or the head node's HOST:PORT.")
    return given


class Cluster(Section):
    address: Annotated[str, AfterValidator(_address)] | None = Field(
        None, description="A running Ray cluster: `HOST:PORT`, or `auto`. Default: a private one, on loopback."
    )
    strategy: Literal["pack", "spread"] = Field("pack", description="Put ranks and actors on few nodes, or on many.")
    simulators: Literal["beside", "cpu_nodes"] = Field(
        "beside", description="On the node that they serve, or on the nodes that have no GPU."
    )
    placement_timeout_s: float = Field(
        60.0, gt=0, le=1e9, description="The wait for busy resources, or for a lost node."
    )


class Faults(Section):
    simulator_timeout_s: float = Field(300.0, gt=0, le=1e6, description="A silent simulator is restarted after this.")
    simulator_restarts: int = Field(3, ge=0, description="In a row, for one worker, before the run stops.")
    heartbeat_timeout_s: float = Field(120.0, gt=0, le=1e6, description="A silent rank or actor is lost after this.")
    timeout_s: float = Field(7200.0, gt=0, le=1e6, description="Other waits: collectives, rollouts, remote copies.")
    rank_restarts: int = Field(5, ge=0, description="Restarts of all ranks in one command, before the run stops.")
