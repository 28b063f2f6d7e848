"""LeRobot's statistics: in the files that its processors name, or, before its release 0.4, among the weights."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import MissingStatistics, UserError, suggest
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.model_files.weights import Weights
from vla_rl.policies.lerobot.config import ACTION, STATE, LeRobotConfig
from vla_rl.policies.lerobot.processors import Normalize, Processor, Unnormalize
from vla_rl.policies.normalizer import MODES, PADDED_SIZE, Normalizer

# How the names of the statistics among the weights begin.
BUFFER_PREFIXES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")

_BUFFERS = {
    STATE: re.compile(r"normalize_inputs\.((?P<robot>.+)[._])?buffer_observation_state"),
    ACTION: re.compile(r"unnormalize_outputs\.((?P<robot>.+)[._])?buffer_action"),
}
_ROBOT_SEPARATOR = ".buffer."  # a model that several robots trained has features such as `so100.buffer.action`
_MODES = {"MEAN_STD": "zscore", "QUANTILES": "quantile", "QUANTILE10": "decile", "MIN_MAX": "bounds"}
_SMALLEST_SCALE = 1e-8  # of a constant column, so that normalising it never divides by zero

FeatureStatistics = dict[str, dict[str, Any]]  # by feature, such as `action`, and then by name, such as `mean`


class StoredStatistics:
    """A checkpoint's statistics, and how its processors apply them."""

    def __init__(
        self, config: LeRobotConfig, preprocessor: Processor, postprocessor: Processor, weights: Weights, legacy: bool
    ) -> None:
        self._config = config
        self._preprocessor = preprocessor
        self._postprocessor = postprocessor
        self._normalize = preprocessor.step(Normalize)
        self._unnormalize = postprocessor.step(Unnormalize)
        self._legacy = legacy
        self._skips_state = False
        self.inputs = _read_state_file(preprocessor.path, self._normalize.state_file) or _read_buffers(weights)
        self.outputs = _read_state_file(postprocessor.path, self._unnormalize.state_file) or _read_buffers(weights)

    def choose_robot(self, robot: str | None) -> None:
        """Use the statistics that are stored under a robot's name, which is `policy.stats_key`."""
        folder = self._postprocessor.path.parent
        suffix = _ROBOT_SEPARATOR + ACTION
        robots = sorted(feature.removesuffix(suffix) for feature in self.outputs if feature.endswith(suffix))
        if robot is None and robots and ACTION not in self.outputs:
            raise MissingStatistics(
                f"{folder} has statistics only under the names of robots, which LeRobot skips. Fine-tune it with "
                f"`vla-rl sft`, or set policy.stats_key to one of: {', '.join(robots)}."
            )
        if robot is None:
            return
        if robot not in robots:
            choices = suggest(robot, robots) if robots else "It has a single set, so remove policy.stats_key."
            raise UserError(f"{folder} has no statistics under the name '{robot}'. {choices}")

        self.outputs[ACTION] = self.outputs[robot + suffix]
        state = self.inputs.get(robot + _ROBOT_SEPARATOR + STATE) or self.inputs.get(STATE)
        if state:
            self.inputs[STATE] = state
        elif self.input_mode("STATE") != "IDENTITY":
            self._skips_state = True
            warnings.warn(
                f"{folder} has no statistics for the state of '{robot}', which the network gets as it is. "
                "`vla-rl sft` computes them from demonstrations.",
                stacklevel=1,
            )

    def input_mode(self, feature_type: str) -> str:
        return self._mode(self._normalize, feature_type)

    def state_normalizer(self, given_size: int | None) -> Normalizer:
        """`given_size` is `policy.state_size`."""
        step = self._normalize
        mode = self._mode(step, "STATE")
        stored = self.inputs.get(STATE)
        size = self._state_size() if given_size is None else given_size
        if mode == "IDENTITY" or size == 0 or self._skips_state:
            return _identity(size)
        if not stored:
            raise _missing(self._preprocessor, STATE)
        if any(keys is not None and STATE not in keys for keys in (step.features, step.normalize_observation_keys)):
            return _identity(size)

        where = f"{STATE} in {self._preprocessor.path.parent}"
        return _normalizer(stored, mode, step.eps, where).first(size, where)

    def action_normalizer(self, given_size: int | None) -> Normalizer:
        """`given_size` is `policy.action_size`."""
        step = self._unnormalize
        mode = self._mode(step, "ACTION")
        stored = self.outputs.get(ACTION)
        feature = self._config.output_features.get(ACTION)
        listed_size = feature.shape[0] if feature else PADDED_SIZE
        if mode == "IDENTITY":
            return _identity(given_size or listed_size)
        if not stored:
            raise _missing(self._postprocessor, ACTION)

        where = f"{ACTION} in {self._postprocessor.path.parent}"
        epsilon = 0.0 if mode == "MEAN_STD" else step.eps  # LeRobot adds nothing to a deviation that it multiplies by
        normalizer = _normalizer(stored, mode, epsilon, where)
        if given_size:
            return normalizer.first(given_size, where)
        sizes = (len(normalizer), listed_size)
        if len(normalizer) != listed_size and PADDED_SIZE not in sizes and not self._legacy:
            raise UserError(
                f"The statistics of {where} have {len(normalizer)} values, and its output_features {listed_size}. "
                "Correct config.json or, for pi0, set policy.action_size."
            )
        return normalizer.first(min(sizes), where)

    def _mode(self, step: Normalize, feature_type: str) -> str:
        """A processor's own modes count, whatever config.json says."""
        modes = step.norm_map or self._config.normalization_mapping
        return modes.get(feature_type, "IDENTITY")

    def _state_size(self) -> int:
        """A fine-tune may keep its base's shape of the state in config.json, so the statistics tell the size."""
        feature = self._config.input_features.get(STATE)
        listed_size = feature.shape[0] if feature else self._config.max_state_dim
        stored = self.inputs.get(STATE, {})
        columns = [np.ravel(stored[name]) for names in MODES.values() for name in names if name in stored]
        if not columns or (self._legacy and self.input_mode("STATE") == "IDENTITY"):
            return listed_size
        stored_size = len(columns[0])
        is_padded = stored_size == PADDED_SIZE and not any(values[listed_size:].any() for values in columns)
        return min(stored_size, listed_size) if is_padded or self._legacy else stored_size


def _read_state_file(processor: Path, state_file: str | None) -> FeatureStatistics:
    """Read the statistics of a step of the processor whose JSON file is `processor`."""
    if not state_file:
        return {}
    file = SafetensorsFile(processor.parent / Path(state_file).name)
    statistics: FeatureStatistics = defaultdict(dict)
    for key in file.specs:
        feature, _, name = key.rpartition(".")  # as in `action.mean`
        statistics[feature][name] = file.read(key).tolist()
    return dict(statistics)


def _read_buffers(weights: Weights) -> FeatureStatistics:
    """Read the statistics among the weights. A model that was given none has infinities there, which are left out."""
    statistics: FeatureStatistics = defaultdict(dict)
    for file in weights.files:  # `Weights.read` would take the infinities for damage
        for key in file.specs:
            buffer, _, name = key.rpartition(".")
            feature = _feature_of_buffer(buffer)
            if feature is None:
                continue
            values = file.read(key)
            if not values.isinf().all():
                statistics[feature][name] = values.tolist()
    return dict(statistics)


def _feature_of_buffer(buffer: str) -> str | None:
    for feature, pattern in _BUFFERS.items():
        match = pattern.fullmatch(buffer)
        if match:
            return f"{match['robot']}{_ROBOT_SEPARATOR}{feature}" if match["robot"] else feature
    return None


def _normalizer(statistics: dict[str, Any], mode: str, epsilon: float, where: str) -> Normalizer:
    """LeRobot adds `epsilon` to every deviation that it divides by, but only to a range that is empty."""
    if mode == "MEAN_STD":
        normalizer = Normalizer.of(statistics, _MODES[mode], epsilon, where)
        return Normalizer(normalizer.centre, _without_zeros(normalizer.scale))
    normalizer = Normalizer.of(statistics, _MODES[mode], 0.0, where)
    added_scale = np.where(normalizer.scale == 0, epsilon / 2, 0.0)
    return Normalizer(normalizer.centre + added_scale, _without_zeros(normalizer.scale + added_scale))


def _identity(size: int) -> Normalizer:
    return Normalizer(np.zeros(size), np.ones(size))


def _missing(processor: Processor, feature: str) -> MissingStatistics:
    path = processor.path
    if path.exists():
        problem = f"{path} has no statistics for {feature}."
    else:
        problem = f"{path.parent} has no {path.name}, and no statistics for {feature} among its weights."
    return MissingStatistics(f"{problem} A base model needs fine-tuning before it can act.")


def _without_zeros(scale: np.ndarray) -> np.ndarray:
    return np.where(scale == 0, _SMALLEST_SCALE, scale)
