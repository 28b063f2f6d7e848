"""Writing demonstrations in LIBERO's HDF5 layout, with one file for each task."""

import io
import json
from pathlib import Path

import h5py
import numpy as np

from vla_rl.data.episodes import Demonstration, reorient
from vla_rl.data.hdf5 import libero
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.robot_record import robot_to_json

FORMAT = 2
_POSE_SIZE = 6  # the layout splits any robot's state after this many columns, and reading joins the parts again


def write_task(path: Path, demonstrations: list[Demonstration], robot: RobotSpec) -> None:
    """Write one task's demonstrations to a file."""
    content = io.BytesIO()  # HDF5 crashes the process when its own writes fail, as on a full disk
    with h5py.File(content, "w") as file:
        data = file.create_group("data")
        data.attrs["vla_rl_format"] = FORMAT
        data.attrs["vla_rl_robot"] = json.dumps(robot_to_json(robot))
        data.attrs["problem_info"] = json.dumps({"language_instruction": demonstrations[0].instruction})
        data.attrs["num_demos"] = len(demonstrations)
        data.attrs["total"] = sum(len(demo.actions) for demo in demonstrations)
        for index, demo in enumerate(demonstrations):
            _write_episode(data.create_group(f"demo_{index}"), demo, demonstrations[0].instruction)
    path.write_bytes(content.getbuffer())


def _write_episode(group: h5py.Group, demo: Demonstration, file_instruction: str) -> None:
    dones = np.zeros(len(demo.actions), np.uint8)
    dones[-1] = 1
    group.attrs["num_samples"] = len(demo.actions)
    # The file's instruction is not repeated, so that it can be corrected in one place.
    own_start = {} if demo.instruction == file_instruction else {0: demo.instruction}
    if own_start or demo.later_instructions:
        group.attrs["instructions"] = json.dumps(own_start | demo.later_instructions)
    group["actions"] = demo.actions
    group["expert_actions"] = demo.labels
    group["rewards"] = dones if demo.success else np.zeros_like(dones)
    group["dones"] = dones
    group["obs/ee_states"] = demo.states[:, :_POSE_SIZE]
    group["obs/gripper_states"] = demo.states[:, _POSE_SIZE:]
    for camera, frames in demo.images.items():
        stored_frames = reorient(frames, libero.ORIENTATION)
        group.create_dataset(f"obs/{libero.image_key(camera)}", data=stored_frames, compression="gzip")
