"""Reading the statistics that normalise a checkpoint's states and actions, in openpi's layout or in LeRobot's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import MissingStatistics, UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.presets import LIBERO_ASSET_ID, Pi0Settings
from vla_rl.policies.openpi.settings import is_lerobot, uses_libero_preset
from vla_rl.policies.source import STATISTICS_FILE, Source
from vla_rl.sim.robot import LIBERO_ROBOT

_PADDED_SIZE = 32  # openpi may pad statistics with zeros to the width of its network
_OPENPI_EPSILON = 1e-6
_LEROBOT_EPSILON = 1e-8
_LEROBOT_MODES = {"MEAN_STD": "zscore", "QUANTILES": "quantile", "QUANTILE10": "decile", "MIN_MAX": "bounds"}


@dataclass(frozen=True)
class NormStats:
    state: Normalizer
    actions: Normalizer
    asset_id: str | None = None  # openpi's name for the dataset, which is the value of `policy.stats_key`
    external_file: Path | None = None  # the file that they were read from, if `policy.stats_path` named it


def read_norm_stats(source: Source, options: Pi0Options, settings: Pi0Settings) -> NormStats:
    if is_lerobot(source):
        return _read_lerobot_norm_stats(source, settings)
    return _read_openpi_norm_stats(source, options, settings)


def _read_openpi_norm_stats(source: Source, options: Pi0Options, settings: Pi0Settings) -> NormStats:
    external_file = Path(options.stats_path) if options.stats_path else None
    path = external_file or source.find(STATISTICS_FILE)
    if path and options.stats_key:
        raise UserError(f"The statistics come from {path}, which has no keys. Remove policy.stats_key.")

    asset_id = None
    if path is None:
        assets = _find_assets(source.folder)
        asset_id = _choose_asset_id(source, options, settings, sorted(assets))
        path = assets[asset_id]

    norm_stats = read_json(path)["norm_stats"]
    state_size = _state_size(norm_stats["state"], settings)
    state = Normalizer.of(norm_stats["state"], settings.normalization, _OPENPI_EPSILON, str(path), state_size)
    action_size = settings.action_size or _unpadded_size(norm_stats["actions"])
    actions = Normalizer.of(norm_stats["actions"], settings.normalization, _OPENPI_EPSILON, str(path), action_size)
    if settings.asset_id and (len(actions), len(state)) != (action_size, state_size):
        raise UserError(
            f"{path} has statistics for {len(actions)} action and {len(state)} state values, but {options.preset} has "
            f"{action_size} and {state_size}. Set policy.stats_key or policy.stats_path, or another preset."
        )
    return NormStats(state, actions, asset_id, external_file)


def _find_assets(folder: Path) -> dict[str, Path]:
    """Return the files of statistics by asset id. openpi keeps each in assets/<id>/, and RLinf in <id>/."""
    assets = {}
    for path in folder.rglob(STATISTICS_FILE):
        asset_id = str(path.parent.relative_to(folder)).removeprefix("assets/")
        assets[asset_id] = path
    return assets


def _choose_asset_id(source: Source, options: Pi0Options, settings: Pi0Settings, asset_ids: list[str]) -> str:
    if not asset_ids:
        raise MissingStatistics(
            f"{source.folder} has no {STATISTICS_FILE}. Name the one that it was trained with in policy.stats_path."
        )
    may_run_on_libero = not source.suite or source.suite.startswith("libero")
    shared = [LIBERO_ASSET_ID] if uses_libero_preset(options) and may_run_on_libero else []
    if settings.asset_id:
        shared = [settings.asset_id]
    return source.choose_statistics(asset_ids, asset_ids, shared)


def _state_size(statistics: dict[str, Any], settings: Pi0Settings) -> int:
    """Return the size of the state. With LIBERO's actions it is at least LIBERO's, even if its last values are 0."""
    if settings.state_size is not None:
        return settings.state_size
    size = _unpadded_size(statistics)
    if settings.action_size == LIBERO_ROBOT.action_size:
        return max(size, LIBERO_ROBOT.state_size)
    return size


def _unpadded_size(statistics: dict[str, Any]) -> int:
    """Return the length of the statistics, without the zeros that may pad them to the network's width."""
    magnitudes = np.abs(statistics["mean"]) + np.abs(statistics["std"])
    if len(magnitudes) < _PADDED_SIZE:  # its last columns may be zero in the dataset
        return len(magnitudes)
    return len(np.trim_zeros(magnitudes, "b"))


def _read_lerobot_norm_stats(source: Source, settings: Pi0Settings) -> NormStats:
    modes = source.config["normalization_mapping"]
    preprocessor = source.folder / "policy_preprocessor.json"
    postprocessor = source.folder / "policy_postprocessor.json"
    return NormStats(
        state=_read_lerobot_normalizer(preprocessor, "observation.state", modes["STATE"], settings.state_size),
        actions=_read_lerobot_normalizer(postprocessor, "action", modes["ACTION"], settings.action_size),
    )


def _read_lerobot_normalizer(processor: Path, feature: str, mode: str, size: int | None) -> Normalizer:
    """Read one feature's statistics from the files that the steps of a processor's JSON file name."""
    if mode == "IDENTITY" or size == 0:
        return Normalizer(np.zeros(size or 0), np.ones(size or 0))

    statistics = {}
    for step in read_json(processor)["steps"]:
        if not step.get("state_file"):
            continue
        state_file = SafetensorsFile(processor.parent / Path(step["state_file"]).name)
        for key in state_file.specs:
            key_feature, _, statistic = key.rpartition(".")  # as in `action.mean`
            if key_feature == feature:
                statistics[statistic] = state_file.read(key).tolist()

    if not statistics:
        raise MissingStatistics(
            f"{processor} has no statistics for {feature}. A base model needs fine-tuning before it can act."
        )
    return Normalizer.of(statistics, _LEROBOT_MODES[mode], _LEROBOT_EPSILON, str(processor), size)
