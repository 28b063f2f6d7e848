"""How a policy family plugs in. A built-in one is a folder of `policies/` whose `family.py` has a `Family`.

Every family is asked about every checkpoint, so a `family.py` imports its network only inside the methods that need it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vla_rl.config import schema
from vla_rl.config.options import Options
from vla_rl.model_files.tensor_files import TensorFile
from vla_rl.policies.base import Policy
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import EvalProtocol, View
from vla_rl.sim.robot import RobotSpec


class TrainingData(NamedTuple):
    """The numbers of a dataset. Each list has an array [steps, size] for each episode."""

    robot: RobotSpec  # with its bounds in the units of the actions
    states: list[np.ndarray]
    actions: list[np.ndarray]
    # Returns up to so many steps' images from all over the dataset, as uint8 [steps, cameras, height, width, 3].
    sample_images: Callable[[View, int], np.ndarray] | None = None


class Prepared(NamedTuple):
    """What a family says of the checkpoint that it prepared for a dataset."""

    options: dict[str, Any]  # the `policy.*` keys that it must be loaded with, such as `stats_key`
    dropped_files: tuple[str, ...] = ()  # names of the base's files that it must not have


class Family(ABC):
    """Recognises and loads one kind of checkpoint. Each `options` argument is an instance of its `options` model."""

    name: ClassVar[str]  # the value of `policy.family`, and of its policies' `family`
    options: ClassVar[type[Options]] = Options  # its own `policy.*` keys
    default_protocol: ClassVar[str | None] = None  # of evaluation, on the suites that offer it

    @abstractmethod
    def matches(self, source: Source) -> bool:
        """Whether the checkpoint's files could be this family's."""

    @abstractmethod
    def load(self, source: Source, options: Any) -> Policy:
        """Build the policy on the meta device, and pass it to `source.fill`."""

    def check_config(self, config: dict[str, Any], name: str) -> None:  # noqa: B027  (optional)
        """Refuse the model called `name` by its config.json alone, before its weights are downloaded or opened."""

    def bare_view(self, source: Source, options: Any) -> View | None:
        """For a bare model, which has nothing yet that gives actions, return what a policy made of it would see."""
        return None

    def explain_unsupported(self, source: Source) -> str | None:
        """Say what to do with a checkpoint that no family matches, if it is this one's in another layout."""
        return None

    def extra_weight_files(self, folder: Path) -> list[TensorFile]:
        """Open the files in which this family keeps weights besides the usual shards."""
        return []

    def companion_patterns(self, folder: Path) -> list[str]:
        """Return patterns of the files that were trained with the adapter in `folder`.

        In a merge, those that match a pattern replace the base's that match it, as the adapter's own `config.json`
        always does. When loading, `source.find` and `source.config` prefer the adapter's files in the same way.
        """
        return []

    def mark_merged(self, folder: Path) -> None:  # noqa: B027  (most families have nothing to change)
        """Remove from a newly merged model's files whatever tells this family's own tools to look for an adapter."""

    def other_spellings(self, name: str) -> list[str]:
        """Return other names under which this family's files may store a tensor that an adapter calls `name`."""
        return []

    def unused_adapter_prefixes(self, folder: Path, names: Collection[str]) -> list[str]:
        """Return how those of an adapter's tensor `names` begin that the companion files in `folder` already hold."""
        return []

    def recorded_options(self, folder: Path) -> dict[str, Any]:
        """Return the `policy.*` keys that another trainer's files record of the checkpoint in `folder`."""
        return {}

    def adapt_protocol(self, protocol: EvalProtocol, suite: str, policy: Policy) -> EvalProtocol:
        """Add what the protocol's authors do when they evaluate this family."""
        return protocol


class TunableFamily(Family):
    """A family that scales states and actions by a dataset's statistics, and so can be prepared for another."""

    statistics_files: ClassVar[tuple[str, ...]] = ()  # of a base, which must not be kept beside new statistics

    @abstractmethod
    def prepare(self, source: Source, options: Any, out: Path, data: TrainingData) -> Prepared:
        """Write a dataset's statistics and the missing parts into `out`."""

    def missing_parts(self, source: Source, options: Any, robot: RobotSpec) -> tuple[str, ...]:
        """Return the names of the modules that the checkpoint lacks for these options, or has for another robot."""
        return ()


class PretrainedFamily(TunableFamily):
    """A family of published policies, whose size is known."""

    @abstractmethod
    def published_model(self, options: Any, dtype: str, depths: tuple[int, int] | None = None) -> Policy:
        """Build the network at its published size on the meta device, without any file, for measuring.

        `depths` replaces the numbers of language layers and of vision layers.
        """


class FromScratchFamily(Family):
    """A family that can start from random weights, for a run that has no `policy.path`."""

    is_default: ClassVar[bool] = False  # whether such a run uses it when `policy.family` is not set

    @abstractmethod
    def create(
        self,
        settings: schema.Compact,
        options: Any,
        robot: RobotSpec,
        instructions: Sequence[str],
        data: TrainingData | None,
    ) -> Policy:
        """Build a new policy, whose actions are in the units of the robot's bounds. There may be no `data` yet."""

    @abstractmethod
    def save(self, policy: Any, folder: Path) -> None:
        """Write a policy that `create` built as a whole checkpoint."""
