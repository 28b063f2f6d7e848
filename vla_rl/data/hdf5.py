"""Demonstrations in LIBERO's HDF5 layout, with one file for each task. Nothing here imports torch."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from vla_rl.data.episodes import Demonstration, FrameLoader, StoredDataset, StoredEpisode, reorient
from vla_rl.errors import UserError, suggest
from vla_rl.files import check_format
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.robot_checks import NamedRobot, check_same_robot
from vla_rl.sim.robot_record import robot_from_json, robot_to_json
from vla_rl.sim.units import units_coincide

FORMAT = 2
_IMAGE_KEYS = {"scene": "obs/agentview_rgb", "wrist": "obs/eye_in_hand_rgb"}
_ORIENTATION = "rotate"  # LIBERO stores frames turned by 180 degrees
_POSE_SIZE = 6  # the layout splits any robot's state after this many columns, and reading joins the parts again


def write_task(path: Path, demonstrations: list[Demonstration], robot: RobotSpec) -> None:
    """Write one task's demonstrations to a file."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["vla_rl_format"] = FORMAT
        data.attrs["vla_rl_robot"] = json.dumps(robot_to_json(robot))
        data.attrs["problem_info"] = json.dumps({"language_instruction": demonstrations[0].instruction})
        data.attrs["num_demos"] = len(demonstrations)
        data.attrs["total"] = sum(len(demo.actions) for demo in demonstrations)
        for index, demo in enumerate(demonstrations):
            _write_episode(data.create_group(f"demo_{index}"), demo)


def open_dataset(path: Path, cameras: tuple[str, ...]) -> StoredDataset:
    """Open the episodes of a file or a folder, without reading their frames."""
    tasks = {}
    for task_file in _find_task_files(path):
        try:
            tasks[task_file] = _open_task(task_file, cameras)
        except UserError:
            raise
        except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{task_file} cannot be read as demonstrations in LIBERO's HDF5 layout: {error}") from None
    episodes = [episode for task in tasks.values() for episode in task.episodes]
    if not episodes:
        raise UserError(f"{path} holds no demonstrations: no .hdf5 files, and no meta/info.json of LeRobot's.")
    return _describe_all(tasks)._replace(episodes=episodes)


def _describe_all(tasks: dict[Path, StoredDataset]) -> StoredDataset:
    """Return the description that holds for every file, and refuse files whose actions mean different things."""
    described = [(path, task) for path, task in tasks.items() if task.robot]
    if not described:
        return StoredDataset([], is_format_1=any(task.is_format_1 for task in tasks.values()))

    first_path, first = described[0]
    assert first.robot
    for path, task in tasks.items():
        if task.robot is None and not units_coincide(first.robot):
            raise UserError(
                f"{first_path} holds actions in its robot's units, and {path} does not state its action_units. "
                "Keep them in separate folders."
            )
        if task.robot and task.robot.action_size == first.robot.action_size:
            robots = (NamedRobot(str(first_path), first.robot), NamedRobot(str(path), task.robot))
            check_same_robot(*robots, first.robot.cameras, allowed=None)
    return first


def read_demonstrations(path: Path, cameras: tuple[str, ...]) -> list[Demonstration]:
    """Read whole episodes into memory, including the actions as they were executed."""
    episodes = open_dataset(path, cameras).episodes
    executed_actions = []
    for task_file in _find_task_files(path):
        with h5py.File(task_file, "r") as file:
            executed_actions += [group["actions"][:] for group in _episode_groups(file)]

    demonstrations = []
    for episode, actions in zip(episodes, executed_actions, strict=True):
        images = {camera: reorient(load(), _ORIENTATION) for camera, load in episode.frame_loaders.items()}
        demo = Demonstration(episode.instruction, images, episode.states, actions, episode.labels, episode.success)
        demonstrations.append(replace(demo, later_instructions=episode.later_instructions))
    return demonstrations


def _image_key(camera: str) -> str:
    return _IMAGE_KEYS.get(camera, f"obs/{camera}_rgb")


def _write_episode(group: h5py.Group, demo: Demonstration) -> None:
    dones = np.zeros(len(demo.actions), np.uint8)
    dones[-1] = 1
    group.attrs["num_samples"] = len(demo.actions)
    group.attrs["instructions"] = json.dumps({0: demo.instruction} | demo.later_instructions)
    group["actions"] = demo.actions
    group["expert_actions"] = demo.labels
    group["rewards"] = dones if demo.success else np.zeros_like(dones)
    group["dones"] = dones
    group["obs/ee_states"] = demo.states[:, :_POSE_SIZE]
    group["obs/gripper_states"] = demo.states[:, _POSE_SIZE:]
    for camera, frames in demo.images.items():
        group.create_dataset(_image_key(camera), data=reorient(frames, _ORIENTATION), compression="gzip")


def _find_task_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's files, or, if it has none, those of its subfolders."""
    if not path.is_dir():
        return [path]
    return sorted(path.glob("*.hdf5")) or sorted(path.glob("[!.]*/*.hdf5"))


def _episode_groups(file: h5py.File) -> list[h5py.Group]:
    """Return the episodes in the order of their numbers, which can have gaps."""
    groups = dict(file["data"].items())
    names = sorted(groups, key=lambda name: (len(name), name))  # so that demo_10 comes after demo_9
    return [groups[name] for name in names]


def _open_task(path: Path, cameras: tuple[str, ...]) -> StoredDataset:
    with h5py.File(path, "r") as file:
        attributes = file["data"].attrs
        check_format(int(attributes.get("vla_rl_format", FORMAT)), FORMAT, path)
        instruction = _read_instruction(path, attributes)
        # robosuite's `opencv` convention has already flipped OpenGL's rows.
        orientation = "mirror" if attributes.get("macros_image_convention") == "opencv" else _ORIENTATION
        episodes = [_open_episode(path, group, cameras, instruction, orientation) for group in _episode_groups(file)]

        if "vla_rl_robot" in attributes:
            return StoredDataset(episodes, robot_from_json(json.loads(attributes["vla_rl_robot"]), path))
        return StoredDataset(episodes, is_format_1="vla_rl_format" in attributes)


def _open_episode(
    path: Path, group: h5py.Group, cameras: tuple[str, ...], task_instruction: str, orientation: str
) -> StoredEpisode:
    frame_loaders: dict[str, FrameLoader] = {}
    for camera in cameras:
        if _image_key(camera) not in group:
            choices = suggest(camera, _stored_cameras(group))
            raise UserError(f"{path} has no camera '{camera}'. {choices} Set policy.cameras or compact.cameras.")
        frame_loaders[camera] = partial(_read_frames, path, group[_image_key(camera)].name)

    states = np.hstack([group["obs/ee_states"][:], group["obs/gripper_states"][:]])
    labels = group.get("expert_actions", group["actions"])[:]
    success = "rewards" not in group or bool(group["rewards"][:].any())
    stored_instructions = json.loads(group.attrs.get("instructions", "{}"))
    instructions = {int(step): str(text) for step, text in stored_instructions.items()}
    first_instruction = instructions.pop(0, task_instruction)
    return StoredEpisode(first_instruction, frame_loaders, states, labels, success, orientation, instructions)


def _stored_cameras(group: h5py.Group) -> list[str]:
    libero_cameras = {key: camera for camera, key in _IMAGE_KEYS.items()}
    names = [name for name in group["obs"] if name.endswith("_rgb")]
    return [libero_cameras.get(f"obs/{name}", name.removesuffix("_rgb")) for name in names]


def _read_instruction(path: Path, attributes: h5py.AttributeManager) -> str:
    if "problem_info" in attributes:
        problem_info = json.loads(attributes["problem_info"])
        return "".join(problem_info["language_instruction"]).strip('"')
    # OpenVLA's regenerated files have only their names, as in KITCHEN_SCENE3_turn_on_the_stove_demo.
    return re.sub(r"^[A-Z_]+SCENE\d+_|_demo$", "", path.stem).replace("_", " ")


def _read_frames(path: Path, key: str) -> np.ndarray:
    with h5py.File(path, "r") as file:
        return np.asarray(file[key])
