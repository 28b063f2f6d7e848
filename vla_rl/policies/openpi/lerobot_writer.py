"""Describing another robot in the JSON and statistics files of a checkpoint in LeRobot's layout."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vla_rl.files import read_json, write_json
from vla_rl.policies.openpi.dataset_statistics import Statistics
from vla_rl.policies.openpi.settings import is_lerobot_camera, lerobot_cameras
from vla_rl.sim.robot import RobotSpec

_DEFAULT_FRAME_SIZE = (224, 224)

_Features = dict[str, dict[str, Any]]  # by key, such as `observation.state`, each with a type and a shape


def write_lerobot_files(
    base: Path, out: Path, robot: RobotSpec, cameras: tuple[str, ...] | None, states: Statistics, actions: Statistics
) -> None:
    """Copy the base's config and processors with the robot's sizes and statistics. `cameras` replace the base's."""
    config = read_json(base / "config.json")
    inputs = config["input_features"]
    keeps_cameras = cameras is None or cameras == tuple(lerobot_cameras(inputs))
    if cameras and not keeps_cameras:
        inputs = _replace_cameras(inputs, cameras, robot)
    inputs["observation.state"] = {"type": "STATE", "shape": [robot.state_size]}
    outputs = {"action": {"type": "ACTION", "shape": [robot.action_size]}}
    write_json(out / "config.json", config | {"input_features": inputs, "output_features": outputs})

    tensors = {f"observation.state.{name}": torch.tensor(values) for name, values in states.items()}
    tensors |= {f"action.{name}": torch.tensor(values) for name, values in actions.items()}
    for processor, features in (("policy_preprocessor", inputs | outputs), ("policy_postprocessor", outputs)):
        processor_config = read_json(base / f"{processor}.json")
        for index, step in enumerate(processor_config["steps"]):
            step_config = step.get("config", {})
            if "rename_map" in step_config and not keeps_cameras:
                step_config["rename_map"] = {}
            state_file = step.get("state_file") or ""
            if "normalizer" in step.get("registry_name", "") or "normalizer" in state_file:
                step["config"] = step_config | {"features": features}
                step["state_file"] = Path(state_file or f"{processor}_step_{index}.safetensors").name
                save_file(tensors, out / step["state_file"])
        write_json(out / f"{processor}.json", processor_config)


def _replace_cameras(features: _Features, cameras: tuple[str, ...], robot: RobotSpec) -> _Features:
    replaced: _Features = {}
    for camera in cameras:
        height, width = robot.camera_sizes.get(camera, _DEFAULT_FRAME_SIZE)
        replaced[f"observation.images.{camera}"] = {"type": "VISUAL", "shape": [3, height, width]}
    for key, feature in features.items():
        if not is_lerobot_camera(key, feature):
            replaced[key] = feature
    return replaced
