"""Which simulator and tasks are run."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from vla_rl.config.extensions import SIMULATORS, ExtensionPoint
from vla_rl.config.fields import Location, one_or_several
from vla_rl.config.limits import MAX_BATCH, MAX_EPISODE_STEPS, MAX_WORKERS, check_product
from vla_rl.config.options import OpenSection


def _task_list(given: Any) -> Any:
    """Accept `all`, `3`, `0,2`, `[0, 2]` and names."""
    if given is None or given == "all":
        return None
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    words = [str(item).strip() for item in items]
    return [int(word) if word.isdecimal() else word for word in words]


def _joined(given: Any) -> Any:
    """Accept several suites, as `a,b` or `[a, b]`."""
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else given


Tasks = Annotated[Annotated[tuple[int | str, ...], Field(min_length=1)] | None, BeforeValidator(_task_list)]


Weights = Annotated[
    tuple[Annotated[float, Field(ge=1e-6, le=1e6)], ...], Field(min_length=1), BeforeValidator(one_or_several)
]


class Env(OpenSection):
    """The other `env.*` keys belong to the simulators, each in its `options.py`."""

    extension_point: ClassVar[ExtensionPoint] = SIMULATORS

    suite: Annotated[Location, BeforeValidator(_joined)] = Field(
        "tabletop", description="A built-in suite, your scene or BDDL files, or `gym:...`. Several: `a,b`."
    )
    tasks: Tasks = Field(None, description="Numbers or names. Default: `all`.")
    weights: Weights | None = Field(
        None, description="With several suites, each one's part of the training episodes. Default: its number of tasks."
    )
    workers: int = Field(
        2, ge=1, le=MAX_WORKERS, description="Simulator processes for each rank, or each rollout actor."
    )
    episodes_per_worker: int = Field(16, ge=1, le=256, description="Episodes that a worker hosts at once.")
    max_steps: int | None = Field(
        None, ge=1, le=MAX_EPISODE_STEPS, description="Replaces each task's step limit, in evaluation too."
    )

    @model_validator(mode="after")
    def _slots_within_limit(self) -> Self:
        slots = {"workers": self.workers, "episodes_per_worker": self.episodes_per_worker}
        check_product(slots, MAX_BATCH, "episodes at once")
        return self
