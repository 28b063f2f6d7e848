"""The names and conventions of robomimic's files, which MimicGen's share. Their row t is from before action t."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from vla_rl.data.hdf5.arrays import EpisodeGroup, optional_json_attribute
from vla_rl.data.values import without_invalid
from vla_rl.errors import UserError
from vla_rl.sim.registry import find_suite

IMAGE_KEYS = {"scene": "agentview_image", "wrist": "robot0_eye_in_hand_image"}
_ROBOSUITE_TYPE = 1
_LIBERO_OUTPUT_MAX = (0.05, 0.05, 0.05, 0.5, 0.5, 0.5)  # metres and radians, for a command of 1
_QUATERNION_TOLERANCE = 0.01


class _EnvKwargs(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    control_freq: float | None = Field(None, gt=0)
    controller_configs: dict[str, Any] | list[dict[str, Any]] | None = None


class EnvArgs(BaseModel):
    """The attribute `env_args`, which LIBERO's files have too."""

    env_name: str | None = None
    lang: str | None = None
    type: int | str | None = None
    env_kwargs: _EnvKwargs = _EnvKwargs()

    @classmethod
    def read(cls, path: Path, attributes: h5py.AttributeManager) -> "EnvArgs":
        content = optional_json_attribute(attributes, "env_args", path)
        source = f"the env_args of {path}"
        if isinstance(content.get("env_kwargs"), dict):
            content["env_kwargs"] = without_invalid(_EnvKwargs, content["env_kwargs"], source)
        return cls.model_validate(without_invalid(cls, content, source))

    @property
    def has_libero_controller(self) -> bool | None:
        """Whether a command moves the arm as it moves LIBERO's. None if no controller is described."""
        arms = list(_arm_controllers(self.env_kwargs.controller_configs))
        return all(map(_is_libero_controller, arms)) if arms else None


def image_key(camera: str) -> str:
    return IMAGE_KEYS.get(camera, f"{camera}_image")


def holds_failures(path: Path) -> bool:
    """MimicGen keeps its failed attempts in demo_failed.hdf5, without rewards. Copies with images get a suffix."""
    return path.stem == "demo_failed" or path.stem.startswith("demo_failed_")


def orientation(env_args: EnvArgs, stored_keys: list[str]) -> str:
    """robomimic flips robosuite's frames upright. Our suites turn them instead, as LIBERO's users do."""
    has_robosuite_cameras = any(key in stored_keys for key in IMAGE_KEYS.values())
    is_robosuite = has_robosuite_cameras if env_args.type is None else env_args.type == _ROBOSUITE_TYPE
    return "mirror" if is_robosuite else "upright"


def read_state(group: EpisodeGroup) -> np.ndarray | None:
    """Return each arm's position, axis-angle and finger joints, which for one arm is LIBERO's state."""
    parts = []
    for robot in ("robot0", "robot1"):
        position, quaternion, fingers = (f"obs/{robot}_{name}" for name in ("eef_pos", "eef_quat", "gripper_qpos"))
        if group.has(position) and group.has(quaternion):
            parts.append(group.rows(position))
            parts.append(_to_axis_angle(group.rows(quaternion), f"{group.name}/{quaternion}"))
            if group.has(fingers):
                parts.append(group.rows(fingers))
    return np.hstack(parts) if parts else None


def episode_instruction(group: EpisodeGroup) -> str | None:
    """Some of robosuite's environments describe each episode in `ep_meta`."""
    instruction = optional_json_attribute(group.attributes, "ep_meta", group.name).get("lang")
    return instruction if isinstance(instruction, str) and instruction else None


def instruction_from_env(path: Path, env_name: str) -> str:
    """Return the instruction of the task in our `robosuite` suite, or else the environment's name in words."""
    task_name = re.sub(r"_[DO]\d$", "", env_name)  # MimicGen's variants, such as Stack_D1
    for task in find_suite("robosuite").tasks:
        if task.name == task_name:
            return task.instruction
    instruction = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", task_name).lower()
    warnings.warn(
        f"{path} states no instruction, so its env_name gives '{instruction}'. Set demos.instruction.", stacklevel=1
    )
    return instruction


def _arm_controllers(config: Any) -> Iterator[dict[str, Any]]:
    """Yield each arm's settings. From robosuite 1.5 on they are nested, under `body_parts`."""
    if isinstance(config, list):
        for robot_config in config:
            yield from _arm_controllers(robot_config)
    elif isinstance(config, dict):
        nested = [config[key] for key in ("body_parts", "arms", "right", "left") if key in config]
        if nested:
            yield from _arm_controllers(nested)
        elif "type" in config:
            yield config


def _is_libero_controller(config: dict[str, Any]) -> bool:
    takes_deltas = config.get("control_delta", True) and config.get("input_type", "delta") == "delta"
    if config["type"] != "OSC_POSE" or not takes_deltas:
        return False
    try:
        has_unit_input = np.allclose(config.get("input_max") or 1, 1)
        return bool(has_unit_input and np.allclose(config.get("output_max") or _LIBERO_OUTPUT_MAX, _LIBERO_OUTPUT_MAX))
    except (TypeError, ValueError):  # limits of another length or type
        return False


def _to_axis_angle(quaternions: np.ndarray, name: str) -> np.ndarray:
    """Convert rows of (x, y, z, w). As in the simulator's state, the angle runs up to a full turn."""
    lengths = np.linalg.norm(quaternions.astype(np.float64), axis=1)
    if quaternions.shape[1] != 4 or not np.allclose(lengths, 1, atol=_QUATERNION_TOLERANCE):
        raise UserError(f"{name} should hold unit quaternions. To use other values as they are, set demos.state_keys.")
    sines = np.linalg.norm(quaternions[:, :3], axis=1, keepdims=True)
    angles = 2 * np.arctan2(sines, quaternions[:, 3:])
    return quaternions[:, :3] * angles / np.where(sines > 0, sines, 1)
