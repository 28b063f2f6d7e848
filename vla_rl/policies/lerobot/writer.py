"""Describing another robot in the JSON and statistics files of a checkpoint in LeRobot's layout."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from vla_rl.files import read_json, write_json
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.policies.dataset_statistics import Statistics
from vla_rl.policies.lerobot.cameras import KEY_PREFIX, is_empty_camera
from vla_rl.policies.lerobot.checkpoint import LeRobotCheckpoint
from vla_rl.policies.lerobot.config import ACTION, STATE
from vla_rl.policies.lerobot.processors import (
    AbsoluteActions,
    Normalize,
    Processor,
    RelativeActions,
    Rename,
    Unnormalize,
)
from vla_rl.policies.source import Source
from vla_rl.sim.robot import RobotSpec

_Features = dict[str, dict[str, Any]]  # by key, such as `observation.state`, each with a type and a shape
_Step = dict[str, Any]  # as a processor's file lists it


class NewRobot(NamedTuple):
    spec: RobotSpec
    cameras: tuple[str, ...] | None  # None: the base's
    frame_size: int  # of a camera that has no size of its own
    states: Statistics
    actions: Statistics
    delta_columns: tuple[int, ...] = ()


def write_lerobot_files(source: Source, base: LeRobotCheckpoint, out: Path, new_robot: NewRobot) -> None:
    """Copy the base's config and processors with another robot's cameras, sizes and statistics."""
    robot = new_robot.spec
    delta_columns = new_robot.delta_columns
    inputs = _input_features(base, new_robot)
    outputs = {ACTION: {"type": "ACTION", "shape": [robot.action_size]}}
    config = source.config | {"input_features": inputs, "output_features": outputs}
    pre_steps = _steps(base.preprocessor, Normalize)
    post_steps = _steps(base.postprocessor, Unnormalize)

    # A base that has no steps for deltas leaves them to `policy.delta_columns`.
    has_delta_steps = RelativeActions in base.preprocessor.steps and AbsoluteActions in base.postprocessor.steps
    base_relative = base.preprocessor.step(RelativeActions)
    base_columns = base_relative.columns(robot.action_size) if base_relative.enabled else ()
    if has_delta_steps and delta_columns != base_columns:
        relative = _relative_step(delta_columns, robot.action_size)
        _configure(pre_steps, RelativeActions.names, relative.model_dump())
        _configure(post_steps, AbsoluteActions.names, {"enabled": relative.enabled})
        config["use_relative_actions"] = relative.enabled
        config["relative_exclude_joints"] = relative.exclude_joints
        config["action_feature_names"] = relative.action_names
    _configure(pre_steps, Rename.names, {"rename_map": {}})
    write_json(out / "config.json", config)

    tensors = {f"{STATE}.{name}": torch.tensor(values) for name, values in new_robot.states.items()}
    tensors |= {f"{ACTION}.{name}": torch.tensor(values) for name, values in new_robot.actions.items()}
    _write_processor(out / base.preprocessor.path.name, pre_steps, inputs | outputs, tensors)
    _write_processor(out / base.postprocessor.path.name, post_steps, outputs, tensors)


def _input_features(base: LeRobotCheckpoint, new_robot: NewRobot) -> _Features:
    """List only the cameras that are read, under the keys of their dataset, so that nothing needs renaming."""
    robot = new_robot.spec
    cameras = new_robot.cameras
    features: _Features = {}
    if cameras is None or cameras == tuple(camera.name for camera in base.cameras):
        for camera in base.cameras:
            features[camera.dataset_key] = camera.feature.model_dump(mode="json")
    else:
        for name in cameras:
            height, width = robot.camera_sizes.get(name, (new_robot.frame_size, new_robot.frame_size))
            features[KEY_PREFIX + name] = {"type": "VISUAL", "shape": [3, height, width]}

    for key, feature in base.config.input_features.items():
        if feature.type != "VISUAL" or is_empty_camera(key):
            features[key] = feature.model_dump(mode="json")
    features[STATE] = {"type": "STATE", "shape": [robot.state_size]}
    return features


def _steps(processor: Processor, normalizer: type[Normalize]) -> list[_Step]:
    """Return a processor's steps as its file lists them. One that lacks a normalizer, or a file, gets one."""
    steps = read_json(processor.path)["steps"] if processor.path.exists() else []
    if not any(map(_is_normalizer, steps)):
        steps.insert(0, {"registry_name": normalizer.names[0]})
    return steps


def _is_normalizer(step: _Step) -> bool:
    return bool(step.get("state_file")) or step.get("registry_name") in Normalize.names + Unnormalize.names


def _relative_step(delta_columns: tuple[int, ...], action_size: int) -> RelativeActions:
    """LeRobot tells the columns apart by their names."""
    names = [f"relative_{column}" if column in delta_columns else f"absolute_{column}" for column in range(action_size)]
    return RelativeActions(enabled=bool(delta_columns), exclude_joints=["absolute"], action_names=names)


def _configure(steps: list[_Step], names: tuple[str, ...], settings: dict[str, Any]) -> None:
    for step in steps:
        if step.get("registry_name") in names:
            step["config"] = settings


def _write_processor(path: Path, steps: list[_Step], features: _Features, tensors: dict[str, torch.Tensor]) -> None:
    for index, step in enumerate(steps):
        if _is_normalizer(step):
            step["config"] = (step.get("config") or {}) | {"features": features}
            step["state_file"] = Path(step.get("state_file") or f"{path.stem}_step_{index}.safetensors").name
            save_tensors(tensors, path.parent / step["state_file"])
    write_json(path, {"name": path.stem, "steps": steps})
