"""Demonstrations in LIBERO's HDF5 layout, one file a task. Nothing here imports torch."""

import json
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from vla_rl.errors import UserError
from vla_rl.files import check_format

FORMAT = 1
_IMAGE_KEYS = {"scene": "obs/agentview_rgb", "wrist": "obs/eye_in_hand_rgb"}


@dataclass(frozen=True)
class Demonstration:
    """Row t holds what was seen before action t."""

    instruction: str
    images: dict[str, np.ndarray]  # upright uint8 [T, height, width, 3], by camera
    states: np.ndarray  # [T, 8]
    actions: np.ndarray  # [T, 7], as executed
    labels: np.ndarray  # [T, 7], as the demonstrator meant them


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
            group["rewards"] = group["dones"] = (np.arange(len(demo.actions)) == len(demo.actions) - 1).astype(np.uint8)
            group["obs/ee_states"], group["obs/gripper_states"] = demo.states[:, :6], demo.states[:, 6:]
            for camera, frames in demo.images.items():  # LIBERO stores frames turned by 180 degrees
                group.create_dataset(_IMAGE_KEYS[camera], data=frames[:, ::-1, ::-1], compression="gzip")


def read_demonstrations(path: Path, cameras: tuple[str, ...]) -> list[Demonstration]:
    """From one file, or from all in a folder."""
    files = sorted(path.glob("*.hdf5")) if path.is_dir() else [path]
    demonstrations = []
    for file in files:
        try:
            demonstrations += _read_task(file, cameras)
        except (OSError, KeyError, json.JSONDecodeError) as error:
            raise UserError(f"{file} cannot be read as demonstrations in LIBERO's HDF5 layout: {error}") from None
    if not demonstrations:
        raise UserError(f"{path} holds no demonstrations (.hdf5 files). `vla-rl collect` makes some.")
    return demonstrations


def _read_task(path: Path, cameras: tuple[str, ...]) -> list[Demonstration]:
    with h5py.File(path, "r") as file:
        data = file["data"]
        check_format(int(data.attrs.get("vla_rl_format", FORMAT)), FORMAT, path)
        instruction = "".join(json.loads(data.attrs["problem_info"])["language_instruction"]).strip('"')
        return [
            Demonstration(
                instruction,
                images={camera: group[_IMAGE_KEYS[camera]][:][:, ::-1, ::-1] for camera in cameras},
                states=np.hstack([group["obs/ee_states"][:], group["obs/gripper_states"][:]]),
                actions=group["actions"][:],
                labels=group.get("expert_actions", group["actions"])[:],
            )
            for _, group in sorted(data.items(), key=lambda item: (len(item[0]), item[0]))
        ]
