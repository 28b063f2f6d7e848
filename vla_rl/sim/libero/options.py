"""The `env.*` keys of LIBERO's and robosuite's suites."""

from typing import Annotated, Literal

from pydantic import Field

from vla_rl.config.fields import Location
from vla_rl.config.options import Trait
from vla_rl.sim.perturbation.options import PerturbOptions


class LiberoOptions(PerturbOptions):
    assets: Annotated[Location | None, Trait.MAY_CHANGE] = Field(
        None, description="LIBERO's asset folder. Default: download it."
    )
    stepping: Annotated[Literal["compiled", "stock"], Trait.MAY_CHANGE] = Field(
        "compiled", description="LIBERO's control loop. The results are equal."
    )
    tasks_per_worker: Annotated[int, Trait.MAY_CHANGE] = Field(
        2, ge=1, le=256, description="LIBERO: scenes that a worker keeps built. Each takes about 1 GiB."
    )
