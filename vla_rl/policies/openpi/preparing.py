"""The files that a pi0 checkpoint needs before it can imitate a new dataset, in the checkpoint's own layout."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from vla_rl.errors import UserError
from vla_rl.files import read_json, safe_name, write_json
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.policies.openpi.conventions import LIBERO_ASSET, choose_conventions, is_lerobot
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.source import STATISTICS_FILE, Source
from vla_rl.sim.robot import assumed_robot

_MOST_CHUNKS = 20_000  # that the statistics of relative actions are taken over


def prepare(
    source: Source, options: Pi0Options, family: str, out: Path, states: list[np.ndarray], actions: list[np.ndarray]
) -> str | None:
    """Write them into `out`, from each episode's states and actions. Returns the key of the statistics."""
    if options.stats_path:
        raise UserError("policy.stats_path and sft.statistics=dataset both give statistics. Remove one.")
    conventions = choose_conventions(source, options, family)
    if conventions.delta_actions:
        stride = 1 + sum(map(len, states)) // _MOST_CHUNKS
        actions = [_relative(*episode, conventions.horizon, stride) for episode in zip(states, actions, strict=True)]
    state, action = compute_statistics(np.concatenate(states)), compute_statistics(np.concatenate(actions))
    if is_lerobot(source):
        _write_processors(source, out, {"observation.state": state, "action": action})
        return None
    for_libero = (options.preset or "").endswith("_libero") and (source.suite or "").startswith("libero")
    key = LIBERO_ASSET if for_libero else safe_name(Path(source.suite or "dataset").name)
    (out / "assets" / key).mkdir(parents=True)
    kept = [{name: one[name] for name in ("mean", "std", "q01", "q99", "min", "max")} for one in (state, action)]
    write_json(out / "assets" / key / STATISTICS_FILE, {"norm_stats": {"state": kept[0], "actions": kept[1]}})
    return key


def _relative(states: np.ndarray, actions: np.ndarray, horizon: int, stride: int) -> np.ndarray:
    starts = np.arange(0, len(actions), stride)
    chunks = actions.take(starts[:, None] + np.arange(horizon), axis=0, mode="clip")
    columns = list(assumed_robot(actions.shape[1], states.shape[1]).delta_columns)
    chunks[..., columns] -= states[starts, None][..., columns]
    return chunks.reshape(-1, actions.shape[1])


def _write_processors(source: Source, out: Path, features: dict[str, Any]) -> None:
    tensors = {f"{feature}.{name}": torch.tensor(v) for feature, found in features.items() for name, v in found.items()}
    for processor in ("policy_preprocessor", "policy_postprocessor"):
        content = read_json(source.folder / f"{processor}.json")
        for index, step in enumerate(content["steps"]):
            if "normalizer" in step.get("registry_name", "") + (step.get("state_file") or ""):
                step["state_file"] = Path(step.get("state_file") or f"{processor}_step_{index}.safetensors").name
                save_file(tensors, out / step["state_file"])
        write_json(out / f"{processor}.json", content)
    config = read_json(source.folder / "config.json")
    for side, feature in (("input_features", "observation.state"), ("output_features", "action")):
        config[side][feature]["shape"] = [len(features[feature]["mean"])]
    write_json(out / "config.json", config)
