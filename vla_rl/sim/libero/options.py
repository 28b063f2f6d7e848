"""The `env.*` keys of LIBERO's and robosuite's suites."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from vla_rl.config.fields import Location, Names, one_or_several
from vla_rl.config.options import Trait
from vla_rl.sim.perturbation.options import PerturbOptions

BaseSuite = Literal["libero_spatial", "libero_object", "libero_goal", "libero_10"]
BASE_SUITES: tuple[str, ...] = get_args(BaseSuite)  # those that both robustness benchmarks vary


def _full_suite_names(given: Any) -> Any:
    """Accept `goal` and `long`, as the papers' tables have them."""
    names = one_or_several(given)
    if not isinstance(names, list | tuple):
        return names
    short_names = [str(name).lower().replace("-", "_").removeprefix("libero_") for name in names]
    return ["libero_10" if name == "long" else f"libero_{name}" for name in short_names]


def _count_or_share(sample: float) -> float:
    if sample > 1 and not sample.is_integer():
        raise ValueError("it should be a whole number of variants, or a share below 1.")
    return sample


_Some = Field(min_length=1)
_BaseSuites = Annotated[tuple[BaseSuite, ...], _Some, BeforeValidator(_full_suite_names)]
_BaseTasks = Annotated[tuple[Annotated[int, Field(ge=0, le=9)], ...], _Some, BeforeValidator(one_or_several)]
_Levels = Annotated[tuple[Annotated[int, Field(ge=1, le=5)], ...], _Some, BeforeValidator(one_or_several)]
_Sample = Annotated[float, Field(gt=0), AfterValidator(_count_or_share)]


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


class VariantOptions(LiberoOptions):
    base_suites: Annotated[_BaseSuites | None, Trait.SELECTS] = Field(
        None, description="Plus, PRO: only the variants of these stock suites."
    )
    base_tasks: Annotated[_BaseTasks | None, Trait.SELECTS] = Field(
        None, description="Plus, PRO: only the variants of the stock tasks with these numbers."
    )
    kinds: Annotated[Annotated[Names, _Some] | None, Trait.SELECTS] = Field(
        None, description="Plus, PRO: only these kinds of variant."
    )
    sample: Annotated[_Sample | None, Trait.SELECTS] = Field(
        None, description="Plus, PRO: a stratified sample of so many variants or, below 1, of this share."
    )
    sample_seed: Annotated[int, Trait.SELECTS] = Field(0, ge=0, lt=2**32, description="Decides that sample.")
    prompts: Literal["corrected", "published"] = Field(
        "corrected", description="Plus, PRO: `published` keeps the faults of the benchmarks' own prompts."
    )


class PlusOptions(VariantOptions):
    plus_dir: Annotated[Location | None, Trait.MAY_CHANGE] = Field(
        None, description="Your copy of LIBERO-Plus. Default: `VLA_RL_LIBERO_PLUS`."
    )
    levels: Annotated[_Levels | None, Trait.SELECTS] = Field(
        None, description="Plus: only these levels of difficulty, from 1 to 5."
    )


class ProOptions(VariantOptions):
    pro_dir: Annotated[Location | None, Trait.MAY_CHANGE] = Field(
        None, description="Your copy of LIBERO-PRO. Default: `VLA_RL_LIBERO_PRO`."
    )
