"""The `env.*` keys of LIBERO's and robosuite's suites."""

from typing import Annotated, Literal

from pydantic import Field

from vla_rl.config.fields import Location
from vla_rl.config.options import Options, Trait


class LiberoOptions(Options):
    assets: Annotated[Location | None, Trait.MAY_CHANGE] = Field(
        None, description="LIBERO's asset folder. Default: download it."
    )
    stepping: Annotated[Literal["compiled", "stock"], Trait.MAY_CHANGE] = Field(
        "compiled", description="LIBERO's control loop. The results are equal."
    )
