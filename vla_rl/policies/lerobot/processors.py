"""LeRobot's processors: the steps before and after the network, in two JSON files. No step's code is ever imported."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import ConfigDict, Field, NonNegativeFloat

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.policies.lerobot.config import FeatureType, NormalizationMode
from vla_rl.policies.options import MAX_VALUES
from vla_rl.policies.unknown_keys import warn_of_unknown_keys

PREPROCESSOR_FILE = "policy_preprocessor.json"
POSTPROCESSOR_FILE = "policy_postprocessor.json"
PROCESSOR_PATTERNS = ("policy_preprocessor*", "policy_postprocessor*")  # which match their statistics too


class Step(Section):
    """The settings of one step. `names` are those under which LeRobot registers it."""

    model_config = ConfigDict(extra="ignore")
    names: ClassVar[tuple[str, ...]]
    keys_without_effect: ClassVar[tuple[str, ...]] = ()


class Rename(Step):
    names = ("rename_observations_processor",)

    rename_map: dict[str, str] = {}  # noqa: RUF012  (from the dataset's keys to the config's)


class Normalize(Step):
    names = ("normalizer_processor",)
    keys_without_effect = ("device", "dtype")

    state_file: str | None = None
    eps: NonNegativeFloat = 1e-8
    norm_map: dict[FeatureType, NormalizationMode] | None = None  # None: the config's
    features: dict[str, Any] | None = None  # the observations that it applies to; None: all
    normalize_observation_keys: list[str] | None = None  # the same


class Unnormalize(Normalize):
    names = ("unnormalizer_processor",)


class RelativeActions(Step):
    names = ("relative_actions_processor", "delta_actions_processor")

    enabled: bool = False
    exclude_joints: list[str] | None = None
    action_names: list[str] | None = None

    def columns(self, action_size: int) -> tuple[int, ...]:
        """Return the relative columns: all but those whose name contains one of `exclude_joints`, in any case."""
        excluded_words = [word.lower() for word in self.exclude_joints or () if word]
        absolute_columns = set()
        for column, name in enumerate(self.action_names or ()):
            if any(word in name.lower() for word in excluded_words):
                absolute_columns.add(column)
        return tuple(column for column in range(action_size) if column not in absolute_columns)


class AbsoluteActions(Step):
    names = ("absolute_actions_processor",)

    enabled: bool = False


class NewLine(Step):
    names = ("pi0_new_line_processor", "smolvla_new_line_processor")


class StatePrompt(Step):
    names = ("pi05_prepare_state_tokenizer_processor_step",)
    keys_without_effect = ("task_key",)

    # LeRobot does not save this, so it loads the default whatever config.json says.
    max_state_dim: int = Field(32, ge=1, le=MAX_VALUES)
    include_state_in_prompt: bool = True


class Tokenize(Step):
    names = ("tokenizer_processor",)
    keys_without_effect = ("task_key", "padding", "padding_side")  # padding is masked, and takes no positions

    tokenizer_name: str | None = None
    max_length: int | None = Field(None, ge=2)  # None: the config's
    truncation: bool = True
    artifacts: dict[str, str] = {}  # noqa: RUF012  (the folder in which the tokenizer was saved, if it was)


class StepKinds(NamedTuple):
    """The steps that a family's two processors may have."""

    before: tuple[type[Step], ...]
    after: tuple[type[Step], ...]


# In each pair, the first step changes what the second reads.
_ORDERED_PAIRS = (
    (RelativeActions, Normalize),
    (Normalize, StatePrompt),
    (StatePrompt, Tokenize),
    (NewLine, Tokenize),
    (Unnormalize, AbsoluteActions),
)
_STEPS_WITHOUT_EFFECT = (
    "device_processor",
    "to_batch_processor",
    "to_batch_processor_action",
    "to_batch_processor_observation",
    "to_batch_processor_complementary_data",
    "lerobot.processor.pipeline.IdentityProcessorStep",
)

StepT = TypeVar("StepT", bound=Step)


class _Entry(Section):
    """A step as the file lists it."""

    model_config = ConfigDict(extra="ignore")

    registry_name: str | None = None
    class_path: str | None = Field(None, alias="class")
    config: dict[str, Any] | None = None
    state_file: str | None = None
    artifacts: dict[str, str] = {}  # noqa: RUF012


class _ProcessorFile(Section):
    model_config = ConfigDict(extra="ignore")

    steps: list[_Entry]


@dataclass(frozen=True)
class Processor:
    path: Path
    steps: dict[type[Step], Step]  # in order, without those that have no effect

    def step(self, kind: type[StepT]) -> StepT:
        """Return the step of this kind. If there is none, return one with the default settings."""
        step = self.steps.get(kind) or kind()
        assert isinstance(step, kind)
        return step


def read_preprocessor(path: Path, kinds: tuple[type[Step], ...], legacy: bool) -> Processor:
    processor = _read_processor(path, kinds, Normalize, legacy)
    prompt_step = NewLine if NewLine in kinds else StatePrompt
    if Tokenize in processor.steps and prompt_step not in processor.steps:
        warnings.warn(f"{path} lacks the step {prompt_step.names[0]}. It is applied all the same.", stacklevel=1)
    if not processor.step(StatePrompt).include_state_in_prompt:
        raise UserError(f"{path} turns include_state_in_prompt off, which is not supported.")
    return processor


def read_postprocessor(path: Path, kinds: tuple[type[Step], ...], legacy: bool) -> Processor:
    return _read_processor(path, kinds, Unnormalize, legacy)


def _read_processor(path: Path, kinds: tuple[type[Step], ...], normalizer: type[Step], legacy: bool) -> Processor:
    """A step that has statistics and no name is the `normalizer`. vla-rl 0.1.0 read nothing but the statistics."""
    entries = validate(_ProcessorFile, read_json(path), str(path)).steps
    if legacy:
        entries = [_Entry.model_validate({"state_file": entry.state_file}) for entry in entries if entry.state_file]

    kinds_by_name = {name: kind for kind in kinds for name in kind.names}
    steps: dict[type[Step], Step] = {}
    for entry in entries:
        name = entry.registry_name or entry.class_path
        if name is None and entry.state_file:
            name = normalizer.names[0]
        if name in _STEPS_WITHOUT_EFFECT:
            continue
        if name not in kinds_by_name:
            raise UserError(
                f"{path} has the step {name}, which is not supported. If it does not change what the policy reads or "
                "returns, remove it from that file."
            )
        kind = kinds_by_name[name]
        if kind in steps:
            raise UserError(f"{path} has the step {name} twice, which is not supported.")
        steps[kind] = _read_step(kind, entry, f"The step {name} of {path}")

    _check_order(list(steps), path)
    return Processor(path, steps)


def _read_step(kind: type[Step], entry: _Entry, where: str) -> Step:
    settings = entry.config or {}
    warn_of_unknown_keys(settings.keys() - {*kind.model_fields, *kind.keys_without_effect}, where)
    return validate(kind, settings | {"state_file": entry.state_file, "artifacts": entry.artifacts}, where)


def _check_order(kinds: list[type[Step]], path: Path) -> None:
    for earlier, later in _ORDERED_PAIRS:
        if earlier in kinds and later in kinds and kinds.index(earlier) > kinds.index(later):
            raise UserError(f"{path} has the step {earlier.names[0]} after {later.names[0]}, which is not supported.")
