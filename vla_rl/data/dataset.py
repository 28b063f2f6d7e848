"""Demonstrations of any format in the simulators' conventions: upright images, and a gripper that +1 closes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import av
import numpy as np
import pyarrow as pa

from vla_rl.config import schema
from vla_rl.data import grippers, hdf5, lerobot
from vla_rl.data.episodes import LoadedEpisode, StoredEpisode, reorient
from vla_rl.data.preview import draw_preview
from vla_rl.errors import UserError
from vla_rl.files import write_json
from vla_rl.model_files import hub
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot

FORMAT = 1
_PREVIEW_EPISODES = 4

Window = list[LoadedEpisode]  # the episodes whose frames are in memory together


@dataclass(frozen=True)
class Dataset:
    path: Path
    layout: str  # "hdf5" or "lerobot"
    robot: RobotSpec
    gripper: str  # the convention in which the gripper's commands are stored
    episodes: list[StoredEpisode]  # with signed gripper commands

    @classmethod
    def open(
        cls, name: str | Path, cameras: tuple[str, ...], settings: schema.Demos, robot: RobotSpec | None = None
    ) -> Self:
        """Open a dataset. Its files do not describe the robot, so one that is not given is assumed from the sizes."""
        (robot or LIBERO_ROBOT).check_cameras(cameras)  # an assumed robot has LIBERO's cameras
        path = _find_or_download(name)
        if (path / lerobot.INFO_FILE).is_file():
            layout = "lerobot"
            stored_episodes = lerobot.open_episodes(path, cameras, settings.image_keys)
        elif settings.image_keys:
            raise UserError(f"demos.image_keys is for LeRobot datasets, and {path} is none. Unset it.")
        else:
            layout = "hdf5"
            stored_episodes = hdf5.open_episodes(path, cameras)
        _check_episodes(path, stored_episodes)

        if robot is None:
            first = stored_episodes[0]
            robot = assumed_robot(action_size=first.labels.shape[1], state_size=first.states.shape[1])
        gripper = settings.gripper or grippers.infer_convention(path, stored_episodes, layout, robot)

        episodes = []
        for episode in stored_episodes:
            labels = grippers.to_signed(episode.labels, gripper, robot)
            orientation = settings.orientation or episode.orientation
            episodes.append(replace(episode, labels=labels, orientation=orientation))
        grippers.check_signed(path, episodes, gripper, robot)
        return cls(path, layout, robot, gripper, episodes)

    def frames(self, episode: StoredEpisode) -> dict[str, np.ndarray]:
        """Read an episode's frames, as upright uint8 [steps, height, width, 3] by camera."""
        try:
            stored_frames = {camera: load() for camera, load in episode.frame_loaders.items()}
        except (OSError, ValueError, TypeError, av.FFmpegError, pa.ArrowException) as error:
            raise UserError(f"{self.path}: frames of '{episode.instruction}' cannot be read: {error}") from None

        for frames in stored_frames.values():
            is_rgb_video = frames.dtype == np.uint8 and frames.ndim == 4 and frames.shape[-1] == 3
            if not is_rgb_video or len(frames) != episode.steps:
                raise UserError(
                    f"{self.path}: an episode of '{episode.instruction}' has {episode.steps} actions, "
                    f"but its frames are {frames.dtype} {list(frames.shape)}."
                )
        return {camera: reorient(frames, episode.orientation) for camera, frames in stored_frames.items()}

    def windows(self, gib: float, rng: np.random.Generator | None) -> Iterator[Window]:
        """Yield the episodes in windows that hold about `gib` GiB of frames.

        With `rng`, the passes over the dataset are shuffled and never end. Without it, there is one pass, in order.
        A window is emptied when the next is asked for, unless it holds the whole dataset.
        """
        windows_per_pass = math.ceil(self._frame_bytes() / (gib * 2**30))
        fits_in_one_window = windows_per_pass <= 1
        window: Window = []
        while True:
            if rng is None or fits_in_one_window:
                order = np.arange(len(self.episodes))
            else:
                order = rng.permutation(len(self.episodes))
            for indices in np.array_split(order, min(windows_per_pass, len(order))):
                if not fits_in_one_window:
                    window.clear()
                if not window:
                    window.extend(self._load(self.episodes[index]) for index in indices)
                yield window
            if rng is None:
                return

    def write_summary(self, folder: Path) -> str:
        """Write `dataset.json` and `preview.png`, and return the dataset's conventions in words."""
        orientations = sorted({episode.orientation for episode in self.episodes})
        summary = {
            "format": FORMAT,
            "path": str(self.path),
            "layout": self.layout,
            "orientation": orientations,
            "gripper": self.gripper,
            "episodes": len(self.episodes),
            "state": compute_statistics(np.concatenate([episode.states for episode in self.episodes])),
            "action": compute_statistics(np.concatenate([episode.labels for episode in self.episodes])),
        }
        write_json(folder / "dataset.json", summary)

        conventions = f"{self.layout}, orientation {' and '.join(orientations)}, gripper {self.gripper}"
        stride = math.ceil(len(self.episodes) / _PREVIEW_EPISODES)
        samples = [self._load(episode) for episode in self.episodes[::stride]]
        draw_preview(conventions, samples, self.robot).save(folder / "preview.png")
        return conventions

    def _load(self, episode: StoredEpisode) -> LoadedEpisode:
        return LoadedEpisode(episode, self.frames(episode))

    def _frame_bytes(self) -> int:
        """Estimate the size of all decoded frames, from those of the first episode."""
        bytes_per_step = sum(frames[0].nbytes for frames in self.frames(self.episodes[0]).values())
        return bytes_per_step * sum(episode.steps for episode in self.episodes)


def _find_or_download(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path.resolve()
    if not hub.is_hub_name(name):
        raise UserError(f"There is no file or folder {path}. `vla-rl collect` records some demonstrations.")
    return hub.download(name, repo_type="dataset")


def _check_episodes(path: Path, episodes: list[StoredEpisode]) -> None:
    for index, episode in enumerate(episodes):
        if not _is_valid(episode, first=episodes[0]):
            raise UserError(
                f"{path}: episode {index} ('{episode.instruction}') is empty, holds NaN, or has other sizes than the "
                f"first: states {list(episode.states.shape)}, actions {list(episode.labels.shape)}."
            )


def _is_valid(episode: StoredEpisode, first: StoredEpisode) -> bool:
    if episode.states.shape[1:] != first.states.shape[1:] or episode.labels.shape[1:] != first.labels.shape[1:]:
        return False
    if episode.steps == 0 or len(episode.states) != episode.steps or episode.labels.ndim != 2:
        return False
    return bool(np.isfinite(episode.labels).all() and np.isfinite(episode.states).all())
