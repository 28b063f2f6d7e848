"""Demonstrations in LIBERO's HDF5 layout, one file a task. Nothing here imports torch."""

import json
import re
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from vla_rl.data.episodes import Demonstration, StoredEpisode
from vla_rl.errors import UserError
from vla_rl.files import check_format

FORMAT = 1
_IMAGE_KEYS = {"scene": "obs/agentview_rgb", "wrist": "obs/eye_in_hand_rgb"}


def _image_key(camera: str) -> str:
    return _IMAGE_KEYS.get(camera, f"obs/{camera}_rgb")


def write_task(path: Path, demonstrations: list[Demonstration]) -> None:
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["vla_rl_format"] = FORMAT
        data.attrs["problem_info"] = json.dumps({"language_instruction": demonstrations[0].instruction})
        data.attrs["num_demos"] = len(demonstrations)
        data.attrs["total"] = sum(len(demo.actions) for demo in demonstrations)
        for index, demo in enumerate(demonstrations):
            group = data.create_group(f"demo_{index}")
            group.attrs["num_samples"] = len(demo.actions)
            group["actions"], group["expert_actions"] = demo.actions, demo.labels
            done = (np.arange(len(demo.actions)) == len(demo.actions) - 1).astype(np.uint8)
            group["rewards"], group["dones"] = done * demo.success, done
            group["obs/ee_states"], group["obs/gripper_states"] = demo.states[:, :6], demo.states[:, 6:]
            for camera, frames in demo.images.items():  # LIBERO stores frames turned by 180 degrees
                group.create_dataset(_image_key(camera), data=frames[:, ::-1, ::-1], compression="gzip")


def open_episodes(path: Path, cameras: tuple[str, ...]) -> list[StoredEpisode]:
    """From one file, or from a folder's, or if it has none from those of its subfolders."""
    recordings = []
    for file in _files(path):
        try:
            recordings += _open_task(file, cameras)
        except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{file} cannot be read as demonstrations in LIBERO's HDF5 layout: {error}") from None
    if not recordings:
        raise UserError(f"{path} holds no demonstrations: no .hdf5 files, and no meta/info.json of LeRobot's.")
    return recordings


def read_demonstrations(path: Path, cameras: tuple[str, ...]) -> list[Demonstration]:
    """Whole and in memory, with the actions as they were executed."""
    recordings, executed = open_episodes(path, cameras), []
    for name in _files(path):
        with h5py.File(name, "r") as file:
            executed += [group["actions"][:] for group in _episodes(file)]
    return [
        Demonstration(
            one.instruction,
            {camera: read()[:, ::-1, ::-1] for camera, read in one.frames.items()},
            one.states,
            actions,
            one.labels,
            one.success,
        )
        for one, actions in zip(recordings, executed, strict=True)
    ]


def _files(path: Path) -> list[Path]:
    return (sorted(path.glob("*.hdf5")) or sorted(path.glob("[!.]*/*.hdf5"))) if path.is_dir() else [path]


def _episodes(file: h5py.File) -> list[h5py.Group]:
    """Their numbers can have gaps."""
    return [group for _, group in sorted(file["data"].items(), key=lambda item: (len(item[0]), item[0]))]


def _open_task(path: Path, cameras: tuple[str, ...]) -> list[StoredEpisode]:
    with h5py.File(path, "r") as file:
        about = file["data"].attrs
        check_format(int(about.get("vla_rl_format", FORMAT)), FORMAT, path)
        if "problem_info" in about:
            instruction = "".join(json.loads(about["problem_info"])["language_instruction"]).strip('"')
        else:  # OpenVLA's regenerated files have only their names, as in KITCHEN_SCENE3_turn_on_the_stove_demo
            instruction = re.sub(r"^[A-Z_]+SCENE\d+_|_demo$", "", path.stem).replace("_", " ")
        return [
            StoredEpisode(
                instruction,
                {camera: partial(_frames, path, group[_image_key(camera)].name) for camera in cameras},
                np.hstack([group["obs/ee_states"][:], group["obs/gripper_states"][:]]),
                group.get("expert_actions", group["actions"])[:],
                success="rewards" not in group or bool(group["rewards"][:].any()),
                # robosuite's `opencv` convention has already flipped OpenGL's rows.
                orientation="mirror" if about.get("macros_image_convention") == "opencv" else "rotate",
            )
            for group in _episodes(file)
        ]


def _frames(path: Path, name: str) -> np.ndarray:
    with h5py.File(path, "r") as file:
        return np.asarray(file[name])
