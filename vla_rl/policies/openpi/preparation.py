"""Writing the statistics that a pi0 checkpoint needs before it can imitate a new dataset, in its own layout."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.errors import UserError
from vla_rl.files import safe_name, write_json
from vla_rl.policies.dataset_statistics import Statistics, action_statistics, state_statistics
from vla_rl.policies.family import Prepared, TrainingData
from vla_rl.policies.flow import check_action_width
from vla_rl.policies.lerobot.writer import NewRobot, write_lerobot_files
from vla_rl.policies.openpi.lerobot.checkpoint import Pi0LeRobotCheckpoint, is_lerobot
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.presets import LIBERO_ASSET_ID, Pi0Settings
from vla_rl.policies.openpi.settings import read_settings, uses_libero_preset
from vla_rl.policies.openpi.tensor_names import TensorNames
from vla_rl.policies.openpi.tokenizer import max_state_tokens
from vla_rl.policies.openpi.transforms import Transforms
from vla_rl.policies.source import STATISTICS_FILE, Source
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec

_MAX_CHUNKS = 20_000  # the statistics of delta actions are taken over about this many chunks at most
_FRAME_SIZE = 224
_OPENPI_STATISTICS = ("mean", "std", "q01", "q99", "min", "max")


def prepare(source: Source, options: Pi0Options, family: str, out: Path, data: TrainingData) -> Prepared:
    """Write the dataset's statistics into `out`, and return the keys that describe its robot."""
    if options.stats_path:
        raise UserError("policy.stats_path and sft.statistics=dataset both give statistics. Remove one.")
    robot = data.robot
    lerobot = Pi0LeRobotCheckpoint(source, options, family) if is_lerobot(source.config) else None
    settings = _lerobot_settings(lerobot, options, robot) if lerobot else read_settings(source, options, family)
    _check_sizes(source, settings, family, robot)
    transforms = _choose_transforms(settings, robot)
    raw_states = np.concatenate(data.states, dtype=np.float64)
    states = state_statistics(transforms.state_to_model(torch.from_numpy(raw_states)).numpy())
    actions = action_statistics(_targets(data, transforms, settings.horizon), np.concatenate(data.actions))

    recorded: dict[str, Any] = {"stats_key": None, "action_size": robot.action_size, "state_size": robot.state_size}
    if settings.delta_actions:
        recorded["delta_columns"] = list(transforms.delta_columns)
    if lerobot:
        new_robot = NewRobot(robot, options.cameras, _FRAME_SIZE, states, actions, transforms.delta_columns)
        write_lerobot_files(source, lerobot, out, new_robot)
    else:
        recorded["stats_key"] = _asset_id(source.suite, options, settings)
        _write_openpi_asset(out / "assets" / recorded["stats_key"], states, actions)
    return Prepared(recorded)


def _targets(data: TrainingData, transforms: Transforms, horizon: int) -> np.ndarray:
    """Return the actions [steps, size] as the network is to predict them."""
    chunk_length = horizon if transforms.delta_columns else 1
    stride = 1 + sum(map(len, data.actions)) // _MAX_CHUNKS if transforms.delta_columns else 1
    targets = []
    for states, actions in zip(data.states, data.actions, strict=True):
        starts = np.arange(0, len(actions), stride)
        chunk_steps = starts[:, None] + np.arange(chunk_length)
        chunks = actions.take(chunk_steps, axis=0, mode="clip")  # the last action repeats past the end
        targets.append(transforms.actions_to_model(chunks, states[starts]).reshape(-1, actions.shape[1]))
    return np.concatenate(targets)


def _lerobot_settings(checkpoint: Pi0LeRobotCheckpoint, options: Pi0Options, robot: RobotSpec) -> Pi0Settings:
    """The relative columns of a base say nothing about a robot of another size."""
    settings = checkpoint.settings()
    if options.delta_columns is None and settings.action_size != robot.action_size:
        return replace(settings, delta_columns=None)
    return settings


def _check_sizes(source: Source, settings: Pi0Settings, family: str, robot: RobotSpec) -> None:
    """Refuse a robot of which the network would drop some values."""
    specs = source.weights.specs
    output_layer = specs.get(TensorNames(specs)("action_out_proj.weight"))
    if output_layer is None:  # loading reports which tensors are missing
        return
    width = output_layer.shape[0]
    check_action_width(robot.action_size, width)
    if robot.state_size <= width:
        return
    if family == "pi0":
        raise UserError(
            f"The dataset's state has {robot.state_size} values (state_size), and pi0 reads at most {width}. "
            "Record fewer, or use pi0.5, which reads the state in its prompt."
        )
    state_tokens = max_state_tokens(robot.state_size)
    if settings.state_in_prompt and state_tokens >= settings.max_tokens:
        raise UserError(
            f"The dataset's state has {robot.state_size} values (state_size), which can take {state_tokens} tokens of "
            f"a prompt that is cut at {settings.max_tokens}. Raise policy.max_tokens to hold them and the instruction."
        )


def _choose_transforms(settings: Pi0Settings, robot: RobotSpec) -> Transforms:
    """Delta columns that neither the user nor the preset names are the robot's."""
    if settings.delta_columns is None and robot.delta_columns:
        settings = replace(settings, delta_columns=robot.delta_columns)
    transforms = Transforms.of(settings, robot.action_size, robot.state_size)
    if settings.delta_actions and settings.delta_columns is None and robot.action_size != LIBERO_ROBOT.action_size:
        warnings.warn(
            f"The dataset does not say which of its {robot.action_size} action columns are deltas, so "
            f"policy.delta_actions applies to {list(transforms.delta_columns)}. policy.delta_columns names others.",
            stacklevel=1,
        )
    return transforms


def _asset_id(suite: str | None, options: Pi0Options, settings: Pi0Settings) -> str:
    """Where openpi has a config for the robot, return the id under which that config looks for the statistics."""
    if settings.asset_id:
        return settings.asset_id
    if suite and suite.startswith("libero") and uses_libero_preset(options):
        return LIBERO_ASSET_ID
    return safe_name(Path(suite or "dataset").name)


def _write_openpi_asset(folder: Path, states: Statistics, actions: Statistics) -> None:
    norm_stats = {
        "state": {name: states[name] for name in _OPENPI_STATISTICS},
        "actions": {name: actions[name] for name in _OPENPI_STATISTICS},
    }
    folder.mkdir(parents=True)
    write_json(folder / STATISTICS_FILE, {"norm_stats": norm_stats})
