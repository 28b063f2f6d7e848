"""Writing the statistics that a pi0 checkpoint needs before it can imitate a new dataset, in its own layout."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from vla_rl.errors import UserError
from vla_rl.files import read_json, safe_name, write_json
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.policies.openpi.norm_stats import LIBERO_ASSET_ID
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.settings import is_lerobot, read_settings, uses_libero_preset
from vla_rl.policies.source import STATISTICS_FILE, Source
from vla_rl.sim.robot import assumed_robot

_MAX_CHUNKS = 20_000  # the statistics of delta actions are taken over about this many chunks at most
_OPENPI_STATISTICS = ("mean", "std", "q01", "q99", "min", "max")

_Statistics = dict[str, list[float]]  # by name, such as `mean`, with a value for each column


def prepare(
    source: Source, options: Pi0Options, family: str, out: Path, states: list[np.ndarray], actions: list[np.ndarray]
) -> str | None:
    """Write the dataset's statistics into `out`. Return their asset id, or None in LeRobot's layout, which has none.

    `states` and `actions` hold one array [steps, size] for each episode.
    """
    if options.stats_path:
        raise UserError("policy.stats_path and sft.statistics=dataset both give statistics. Remove one.")
    settings = read_settings(source, options, family)
    if settings.delta_actions:
        actions = _sample_delta_actions(states, actions, settings.horizon)
    state_statistics = compute_statistics(np.concatenate(states))
    action_statistics = compute_statistics(np.concatenate(actions))

    if is_lerobot(source):
        _write_lerobot_processors(source.folder, out, state_statistics, action_statistics)
        _write_lerobot_config(source.folder, out, len(state_statistics["mean"]), len(action_statistics["mean"]))
        return None
    asset_id = _asset_id(source.suite, options)
    _write_openpi_asset(out / "assets" / asset_id, state_statistics, action_statistics)
    return asset_id


def _sample_delta_actions(states: list[np.ndarray], actions: list[np.ndarray], horizon: int) -> list[np.ndarray]:
    """Return, for each episode, the actions of evenly spaced chunks, relative to the state at their chunk's start."""
    num_steps = sum(map(len, states))
    stride = 1 + num_steps // _MAX_CHUNKS
    delta_actions = []
    for episode_states, episode_actions in zip(states, actions, strict=True):
        length, action_size = episode_actions.shape
        starts = np.arange(0, length, stride)
        chunk_steps = starts[:, None] + np.arange(horizon)
        chunks = episode_actions.take(chunk_steps, axis=0, mode="clip")  # the last action repeats past the end

        columns = list(assumed_robot(action_size, episode_states.shape[1]).delta_columns)
        start_states = episode_states[starts, None]
        chunks[..., columns] -= start_states[..., columns]
        delta_actions.append(chunks.reshape(-1, action_size))
    return delta_actions


def _asset_id(suite: str | None, options: Pi0Options) -> str:
    if suite and suite.startswith("libero") and uses_libero_preset(options):
        return LIBERO_ASSET_ID
    return safe_name(Path(suite or "dataset").name)


def _write_openpi_asset(folder: Path, state_statistics: _Statistics, action_statistics: _Statistics) -> None:
    norm_stats = {
        "state": {name: state_statistics[name] for name in _OPENPI_STATISTICS},
        "actions": {name: action_statistics[name] for name in _OPENPI_STATISTICS},
    }
    folder.mkdir(parents=True)
    write_json(folder / STATISTICS_FILE, {"norm_stats": norm_stats})


def _write_lerobot_processors(
    base: Path, out: Path, state_statistics: _Statistics, action_statistics: _Statistics
) -> None:
    """Copy the base's two processors, and give each of their normalising steps a file with the new statistics."""
    tensors = {f"observation.state.{name}": torch.tensor(values) for name, values in state_statistics.items()}
    tensors |= {f"action.{name}": torch.tensor(values) for name, values in action_statistics.items()}

    for processor in ("policy_preprocessor", "policy_postprocessor"):
        processor_config = read_json(base / f"{processor}.json")
        for index, step in enumerate(processor_config["steps"]):
            state_file = step.get("state_file") or ""
            if "normalizer" in step.get("registry_name", "") or "normalizer" in state_file:
                step["state_file"] = Path(state_file or f"{processor}_step_{index}.safetensors").name
                save_file(tensors, out / step["state_file"])
        write_json(out / f"{processor}.json", processor_config)


def _write_lerobot_config(base: Path, out: Path, state_size: int, action_size: int) -> None:
    """Copy the base's config.json, with the dataset's sizes."""
    config = read_json(base / "config.json")
    config["input_features"]["observation.state"]["shape"] = [state_size]
    config["output_features"]["action"]["shape"] = [action_size]
    write_json(out / "config.json", config)
