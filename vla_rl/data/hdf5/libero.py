"""The names and conventions of LIBERO's files, which OpenVLA's regenerated files and vla-rl's own share."""

import re
import warnings
from pathlib import Path

import h5py
import numpy as np

from vla_rl.data.hdf5.arrays import EpisodeGroup

ORIENTATION = "rotate"  # LIBERO stores frames turned by 180 degrees
IMAGE_KEYS = {"scene": "agentview_rgb", "wrist": "eye_in_hand_rgb"}
_STATE_KEYS = (("obs/ee_states", "obs/gripper_states"), ("obs/ee_pos", "obs/ee_ori", "obs/gripper_states"))
# Of these attributes, LIBERO's create_dataset.py writes all, and OpenVLA's script and vla-rl write none.
_CREATE_DATASET_ATTRIBUTES = ("bddl_file_name", "env_args", "macros_image_convention")
_CLEARLY_CLOSER = 3  # by this factor, one pairing of joint angles must fit better than the other to settle the matter
_EPISODES_COMPARED = 5


def image_key(camera: str) -> str:
    return IMAGE_KEYS.get(camera, f"{camera}_rgb")


def orientation(attributes: h5py.AttributeManager) -> str:
    """robosuite's `opencv` convention has already flipped OpenGL's rows."""
    return "mirror" if attributes.get("macros_image_convention") in ("opencv", b"opencv") else ORIENTATION


def read_state(group: EpisodeGroup) -> np.ndarray | None:
    for keys in _STATE_KEYS:
        if all(map(group.has, keys)):
            return group.rows(*keys)
    return None


def instruction_from_name(path: Path) -> str:
    """OpenVLA's regenerated files have only their names, as in KITCHEN_SCENE3_turn_on_the_stove_demo."""
    instruction = re.sub(r"^[A-Z_]+SCENE\d+_|_demo$", "", path.stem).replace("_", " ")
    if not path.stem.endswith("_demo"):
        warnings.warn(
            f"{path} states no instruction, so its name gives '{instruction}'. Set demos.instruction.", stacklevel=1
        )
    return instruction


def is_observed_after_actions(path: Path, attributes: h5py.AttributeManager, groups: list[EpisodeGroup]) -> bool:
    """LIBERO's create_dataset.py steps and then stores what it sees. OpenVLA's script stores and then steps."""
    measured = _measure_timing(groups[:_EPISODES_COMPARED])
    if measured is not None:
        return measured
    if "problem_info" not in attributes and "bddl_file_name" not in attributes:
        return False
    if any(key in attributes for key in _CREATE_DATASET_ATTRIBUTES):
        return True
    warnings.warn(
        f"{path} does not show whether its frames were recorded before each action, as is assumed, or after it, as in "
        "LIBERO's own files. Set demos.observed to before_action or after_action.",
        stacklevel=1,
    )
    return False


def _measure_timing(groups: list[EpisodeGroup]) -> bool | None:
    """Both scripts store the simulator's state before each action. See which row's joints the observation shows."""
    error_before = 0.0
    error_after = 0.0
    for group in groups:
        states_shape = group.shape("states")
        joints_shape = group.shape("obs/joint_states")
        if len(states_shape) != 2 or len(joints_shape) != 2 or states_shape[1] <= joints_shape[1]:
            return None
        if not states_shape[0] == joints_shape[0] == group.steps:
            return None
        observed = group.rows("obs/joint_states")
        simulated = group.rows("states")[:, 1 : 1 + observed.shape[1]]  # after the time, the arm's joints come first
        # OpenVLA's first row of states is from before the scene settled, so it is left out.
        error_before += np.abs(observed[1:-1] - simulated[1:-1]).sum()
        error_after += np.abs(observed[1:-1] - simulated[2:]).sum()
    if error_after * _CLEARLY_CLOSER < error_before:
        return True
    if error_before * _CLEARLY_CLOSER < error_after:
        return False
    return None
