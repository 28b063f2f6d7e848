"""Reading the statistics that normalise a checkpoint's states and actions, in openpi's layout."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import MissingStatistics, UserError
from vla_rl.files import read_json
from vla_rl.model_files import card
from vla_rl.model_files.rlinf import find_run_config
from vla_rl.model_files.tensor_files import is_present
from vla_rl.policies.normalizer import MODES, PADDED_SIZE, Normalizer, read_columns
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.presets import LIBERO_ASSET_ID, Pi0Settings
from vla_rl.policies.openpi.settings import uses_libero_preset
from vla_rl.policies.source import STATISTICS_FILE, Source
from vla_rl.sim.robot import LIBERO_ROBOT

_EPSILON = 1e-6

_TOP_LEVEL = "."  # the asset id of a file that lies in the folder itself, and so is the only choice


@dataclass(frozen=True)
class NormStats:
    state: Normalizer
    actions: Normalizer
    asset_id: str | None = None  # openpi's name for the dataset, which is the value of `policy.stats_key`
    external_file: Path | None = None  # the file that they were read from, if `policy.stats_path` named it


def read_norm_stats(source: Source, options: Pi0Options, settings: Pi0Settings) -> NormStats:
    external_file = Path(options.stats_path) if options.stats_path else None
    assets = _find_assets(source.adapter_folder) if source.adapter_folder else {}
    assets = assets or _find_assets(source.folder)  # an adapter's own replace all of its base's
    path = external_file or assets.get(_TOP_LEVEL)
    if path and options.stats_key:
        raise UserError(f"The statistics come from {path}, which has no keys. Remove policy.stats_key.")
    if path and not external_file and len(assets) > 1:
        warnings.warn(f"The statistics come from {path}, and not from those in the folders beside it.", stacklevel=1)

    asset_id = None
    if path is None:
        asset_id = _choose_asset_id(source, options, settings, sorted(assets))
        path = assets[asset_id]

    state_statistics, action_statistics = _read_parts(path)
    where = str(path)
    state_size = _state_size(state_statistics, settings, where)
    state = Normalizer.of(state_statistics, settings.normalization, _EPSILON, where, state_size)
    action_size = settings.action_size or _unpadded_size(action_statistics, where)
    actions = Normalizer.of(action_statistics, settings.normalization, _EPSILON, where, action_size)
    if settings.asset_id and (len(actions), len(state)) != (action_size, state_size):
        raise UserError(
            f"{path} has statistics for {len(actions)} action and {len(state)} state values, but {options.preset} has "
            f"{action_size} and {state_size}. Set policy.stats_key or policy.stats_path, or another preset."
        )
    if options.state_size:
        state = state.first(options.state_size, f"the state in {path}")
    if options.action_size:
        actions = actions.first(options.action_size, f"the actions in {path}")
    return NormStats(state, actions, asset_id, external_file)


def _find_assets(folder: Path) -> dict[str, Path]:
    """Return the files of statistics by asset id. openpi keeps each in assets/<id>/, and RLinf in <id>/."""
    assets = {}
    is_present(folder / STATISTICS_FILE)  # refuses a broken link
    for path in folder.rglob(STATISTICS_FILE):
        subfolder = path.parent.relative_to(folder)
        if not _is_inside_other_model(folder, subfolder):
            assets[str(subfolder).removeprefix("assets/")] = path
    return assets


def _is_inside_other_model(folder: Path, subfolder: Path) -> bool:
    """Return whether it belongs to a merged model or a run that vla-rl wrote into `folder`."""
    steps = (subfolder, *subfolder.parents)[:-1]
    return any((folder / step / card.FILE).exists() for step in steps)


def _choose_asset_id(source: Source, options: Pi0Options, settings: Pi0Settings, asset_ids: list[str]) -> str:
    if not asset_ids:
        run = find_run_config(source.folder)
        hint = f" RLinf's run took it from {run.model_path}." if run and run.model_path else ""
        raise MissingStatistics(
            f"{source.folder} has no {STATISTICS_FILE}. Name the one that it was trained with in policy.stats_path."
            f"{hint}"
        )
    may_run_on_libero = not source.suite or source.suite.startswith("libero")
    shared = [LIBERO_ASSET_ID] if uses_libero_preset(options) and may_run_on_libero else []
    if settings.asset_id:
        shared = [settings.asset_id]
    return source.choose_statistics(asset_ids, asset_ids, shared)


def _read_parts(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the statistics of the state and of the actions."""
    norm_stats = read_json(path).get("norm_stats")
    for part in ("state", "actions"):
        if not isinstance(norm_stats, dict) or not isinstance(norm_stats.get(part), dict):
            raise UserError(f"{path} lacks the key norm_stats.{part}. Copy or download it again.")
    assert norm_stats is not None
    return norm_stats["state"], norm_stats["actions"]


def _state_size(statistics: dict[str, Any], settings: Pi0Settings, where: str) -> int:
    """Return the size of the state. With LIBERO's actions it is at least LIBERO's, even if its last values are 0."""
    if settings.state_size is not None:
        return settings.state_size
    size = _unpadded_size(statistics, where)
    if settings.action_size == LIBERO_ROBOT.action_size:
        return max(size, LIBERO_ROBOT.state_size)
    return size


def _unpadded_size(statistics: dict[str, Any], where: str) -> int:
    """Return the length of the statistics, without the zeros that may pad them to the network's width."""
    magnitudes = np.abs(read_columns(statistics, MODES["zscore"], where)).sum(0)
    if len(magnitudes) < PADDED_SIZE:  # its last columns may be zero in the dataset
        return len(magnitudes)
    return len(np.trim_zeros(magnitudes, "b"))
