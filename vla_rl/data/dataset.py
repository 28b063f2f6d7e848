"""Demonstrations of any format in the simulators' conventions: upright images, and a gripper that +1 closes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from vla_rl.config import schema
from vla_rl.data import hdf5, lerobot
from vla_rl.data.episodes import StoredEpisode
from vla_rl.errors import UserError
from vla_rl.files import write_json
from vla_rl.model_files import hub
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot

FORMAT = 1
_TURNS = {"upright": (1, 1), "rotate": (-1, -1), "flip": (-1, 1), "mirror": (1, -1)}  # steps along rows and columns
_GRIPPERS = {"signed": (1, 0), "one_closes": (2, -1), "one_opens": (-2, 1)}  # scale and offset
_FINGER_LAGS = (2, 4, 8)  # the steps that a finger may take to follow a command
_TILE, _CAPTION = 160, 16

Window = list[tuple[StoredEpisode, dict[str, np.ndarray]]]  # some episodes, with their frames by camera


@dataclass(frozen=True)
class Dataset:
    path: Path
    layout: str
    robot: RobotSpec
    gripper: str  # as stored
    episodes: list[StoredEpisode]  # their labels have been converted

    @classmethod
    def open(
        cls, name: str | Path, cameras: tuple[str, ...], settings: schema.Demos, robot: RobotSpec | None = None
    ) -> "Dataset":
        """Open a dataset. Its files do not describe the robot, so one that is not given is assumed from the sizes."""
        (robot or LIBERO_ROBOT).check_cameras(cameras)
        path = _find(name)
        if (path / lerobot.INFO).is_file():
            layout, found = "lerobot", lerobot.open_episodes(path, cameras, settings.image_keys)
        elif settings.image_keys:
            raise UserError(f"demos.image_keys is for LeRobot datasets, and {path} is none. Unset it.")
        else:
            layout, found = "hdf5", hdf5.open_episodes(path, cameras)
        _check(path, found)
        robot = robot or assumed_robot(found[0].labels.shape[1], found[0].states.shape[1])
        gripper = settings.gripper or _infer_gripper(path, found, layout, robot)
        converted = [
            replace(
                episode,
                labels=_signed_grippers(episode.labels, gripper, robot),
                orientation=settings.orientation or episode.orientation,
            )
            for episode in found
        ]
        columns = list(robot.gripper_columns)
        reach = max(np.abs(episode.labels[:, columns]).max(initial=0) for episode in converted)
        if reach > 1.5:
            raise UserError(
                f"Read as {gripper}, the gripper commands in {path} reach {reach:.3g}, where 1 is the most. "
                "Check demos.gripper, or rescale them."
            )
        return cls(path, layout, robot, gripper, converted)

    def frames(self, recording: StoredEpisode) -> dict[str, np.ndarray]:
        down, across = _TURNS[recording.orientation]
        try:
            stored = {camera: read() for camera, read in recording.frames.items()}
        except (OSError, ValueError, TypeError, av.FFmpegError, pa.ArrowException) as error:
            raise UserError(f"{self.path}: frames of '{recording.instruction}' cannot be read: {error}") from None
        for frames in stored.values():
            if (frames.dtype, frames.shape[::3]) != (np.uint8, (len(recording.labels), 3)):
                raise UserError(
                    f"{self.path}: an episode of '{recording.instruction}' has {len(recording.labels)} actions, "
                    f"but its frames are {frames.dtype} {list(frames.shape)}."
                )
        return {camera: frames[:, ::down, ::across] for camera, frames in stored.items()}

    def windows(self, gib: float, rng: np.random.Generator | None) -> Iterator[Window]:
        """Shuffled passes without end or, without `rng`, one in order. A window is emptied when the next is asked for,
        unless it holds the whole dataset."""
        step_bytes = sum(frames[0].nbytes for frames in self.frames(self.episodes[0]).values())
        parts = math.ceil(step_bytes * sum(len(one.labels) for one in self.episodes) / (gib * 2**30))
        window: Window = []
        while True:
            order = rng.permutation(len(self.episodes)) if rng and parts > 1 else np.arange(len(self.episodes))
            for part in np.array_split(order, min(parts, len(order))):
                if parts > 1 or not window:
                    window.clear()
                    window += [(self.episodes[index], self.frames(self.episodes[index])) for index in part]
                yield window
            if rng is None:
                return

    def write_summary(self, folder: Path) -> str:
        """Write `dataset.json` and `preview.png`, and return the conventions in words."""
        turns = sorted({one.orientation for one in self.episodes})
        about: dict[str, Any] = {"format": FORMAT, "path": str(self.path), "layout": self.layout}
        about |= {"orientation": turns, "gripper": self.gripper, "episodes": len(self.episodes)}
        for key, name in (("states", "state"), ("labels", "action")):
            about[name] = compute_statistics(np.concatenate([getattr(one, key) for one in self.episodes]))
        write_json(folder / "dataset.json", about)
        words = f"{self.layout}, orientation {' and '.join(turns)}, gripper {self.gripper}"
        self._preview(words).save(folder / "preview.png")
        return words

    def _preview(self, title: str) -> Image.Image:
        """A row for each of a few episodes: its start, middle and end from each camera, with the gripper's command."""
        shown = self.episodes[:: math.ceil(len(self.episodes) / 4)]
        size = (3 * len(shown[0].frames) * _TILE, _CAPTION + len(shown) * (_TILE + _CAPTION))
        picture = Image.new("RGB", size, "white")
        draw = ImageDraw.Draw(picture)
        draw.text((4, 2), title, "black")
        for row, one in enumerate(shown):
            top, steps = 2 * _CAPTION + row * (_TILE + _CAPTION), (0, len(one.labels) // 2, -1)
            draw.text((4, top - _CAPTION + 2), " ".join(one.instruction.split()), "black")
            tiles = [(frames[step], one.labels[step, -1]) for frames in self.frames(one).values() for step in steps]
            for column, (frame, command) in enumerate(tiles):
                picture.paste(Image.fromarray(frame).resize((_TILE, _TILE)), (column * _TILE, top))
                text = "close" if command > 0 else "open"
                draw.text((column * _TILE + 4, top + 2), text, "white", stroke_width=2, stroke_fill="black")
        return picture


def _find(name: str | Path) -> Path:
    if (path := Path(name).expanduser()).exists():
        return path.resolve()
    if not hub.is_hub_name(name):
        raise UserError(f"There is no file or folder {path}. `vla-rl collect` records some demonstrations.")
    return hub.download(name, repo_type="dataset")


def _check(path: Path, recordings: list[StoredEpisode]) -> None:
    widths = recordings[0].states.shape[1:], recordings[0].labels.shape[1:]
    for number, one in enumerate(recordings):
        fits = (one.states.shape[1:], one.labels.shape[1:]) == widths and 0 < len(one.labels) == len(one.states)
        if not (fits and one.labels.ndim == 2 and np.isfinite(one.labels).all() and np.isfinite(one.states).all()):
            raise UserError(
                f"{path}: episode {number} ('{one.instruction}') is empty, holds NaN, or has other sizes than the "
                f"first: states {list(one.states.shape)}, actions {list(one.labels.shape)}."
            )


def _signed_grippers(labels: np.ndarray, convention: str, robot: RobotSpec) -> np.ndarray:
    scale, offset = _GRIPPERS[convention]
    columns = list(robot.gripper_columns)
    converted = labels.copy()
    converted[:, columns] = labels[:, columns] * scale + offset
    return converted


def _later_gaps(recording: StoredEpisode, finger_column: int, lag: int) -> np.ndarray:
    return np.abs(recording.states[:, finger_column].take(np.arange(len(recording.labels)) + lag, mode="clip"))


def _infer_gripper(path: Path, recordings: list[StoredEpisode], layout: str, robot: RobotSpec) -> str:
    """Commands from 0 to 1 can go either way. How the fingers follow them tells which."""
    if robot.gripper_columns != LIBERO_ROBOT.gripper_columns:  # only datasets of LIBERO's kind of arm are known to vary
        return "signed"
    commands = np.concatenate([one.labels[:, robot.gripper_columns[0]] for one in recordings])
    swings = commands.min() < 0.5 < commands.max()
    if commands.min() < -0.1 or (layout == "hdf5" and not swings):
        return "signed"
    if swings and robot.finger_column is not None:
        gaps = [
            np.concatenate([_later_gaps(one, robot.finger_column, lag) for one in recordings]) for lag in _FINGER_LAGS
        ]
        agreement = max((np.corrcoef(commands, gap)[0, 1] for gap in gaps if gap.std()), key=abs, default=0)
        if abs(agreement) > 0.3:
            return "one_opens" if agreement > 0 else "one_closes"
    raise UserError(
        f"The gripper commands in {path} run from {commands.min():.3g} to {commands.max():.3g}, and the states do not "
        "show which end is open. Set demos.gripper to one_opens, one_closes or signed."
    )
