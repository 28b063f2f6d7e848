"""Reading LeRobot datasets, v2.0 to v3.0, with their images in videos or in the tables."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.config import schema
from vla_rl.data.episodes import FrameLoader, StoredDataset, StoredEpisode, find_changes
from vla_rl.errors import UserError
from vla_rl.files import check_format, read_json
from vla_rl.sim.robot_record import robot_from_json

FORMAT = 2  # of what vla-rl adds to the files that it writes
INFO_FILE = "meta/info.json"
SUCCESS_KEY = "next.success"


def open_dataset(root: Path, cameras: tuple[str, ...], settings: schema.Demos) -> StoredDataset:
    """Open a dataset's episodes, without reading their frames."""
    try:
        return _LeRobotReader(root, cameras, settings).open_dataset()
    except UserError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, pa.ArrowException) as error:
        raise UserError(f"{root} cannot be read as a LeRobot dataset ({type(error).__name__}: {error}).") from None


class _EpisodeLocation(NamedTuple):
    """Where in the data files an episode's rows are."""

    file: Path
    episode_index: int
    first_row: int
    length: int


class _LeRobotReader:
    def __init__(self, root: Path, cameras: tuple[str, ...], settings: schema.Demos) -> None:
        self._root = root
        self._info = read_json(root / INFO_FILE)
        version = str(self._info["codebase_version"])
        self._features = self._info["features"]
        if not version.startswith(("v2.", "v3.")):
            raise UserError(f"{root} is a LeRobot dataset of version {version}. Those of v2 and v3 can be read.")
        check_format(self._info.get("vla_rl_format", FORMAT), FORMAT, root / INFO_FILE)

        self._image_keys = self._match_cameras(cameras, settings.image_keys if cameras else None)
        self._state_keys = self._find_state(settings.state_keys)
        self._action_key = self._find_feature("action", "actions")

        self._episode_metadata: dict[int, dict[str, Any]] | None = None  # only in v3, where a file holds many episodes
        if version.startswith("v2."):
            lines = (root / "meta/tasks.jsonl").read_bytes().splitlines()
            tasks = [json.loads(line) for line in lines if line.strip()]
        else:
            tasks = pq.read_table(root / "meta/tasks.parquet").to_pylist()
            self._episode_metadata = _read_episode_metadata(root)
        self._instructions = {task["task_index"]: _task_instruction(task) for task in tasks}

    def open_dataset(self) -> StoredDataset:
        dataset = StoredDataset(self._open_episodes(), image_keys=self._image_keys)
        if "vla_rl_robot" in self._info:
            return dataset._replace(robot=robot_from_json(self._info["vla_rl_robot"], self._root / INFO_FILE))
        fps = self._info.get("fps")
        return dataset._replace(is_format_1="vla_rl_format" in self._info, fps=float(fps) if fps else None)

    def _open_episodes(self) -> list[StoredEpisode]:
        columns = ["episode_index", "task_index", self._action_key, *self._state_keys]
        if SUCCESS_KEY in self._features:
            columns.append(SUCCESS_KEY)

        episodes = []
        for file in sorted(self._root.glob("data/*/*.parquet")):
            table = pq.read_table(file, columns=columns)
            for location in _locate_episodes(file, table):
                episodes.append(self._open_episode(table, location))

        expected = self._info["total_episodes"]
        if not episodes or len(episodes) != expected:
            raise UserError(f"{self._root} has {len(episodes)} of its {expected} episodes. Copy it whole.")
        return episodes

    def _find_feature(self, *names: str) -> str:
        """Return the first of the names that the dataset has."""
        for name in names:
            if name in self._features:
                return name
        raise UserError(f"{self._root} has no feature '{names[0]}'. It has: {', '.join(self._features)}.")

    def _find_state(self, named: tuple[str, ...] | None) -> tuple[str, ...]:
        """A robot may have no state. But numbers under another name are not dropped in silence."""
        if named is not None:
            return tuple(self._find_feature(name) for name in named)
        for name in ("observation.state", "state"):
            if name in self._features:
                return (name,)
        floats = [key for key, feature in self._features.items() if feature["dtype"].startswith("float")]
        candidates = [key for key in floats if not re.match(r"action|next\.|timestamp$", key)]
        if candidates:
            raise UserError(
                f"{self._root} has no feature 'observation.state'. List those that make the state, as in "
                f"demos.state_keys=[{','.join(candidates)}], or give [] for none."
            )
        return ()

    def _match_cameras(self, cameras: tuple[str, ...], image_keys: tuple[str, ...] | None) -> dict[str, str]:
        """Return the image feature for each camera: the one that the user named, or else a guess from its name."""
        available = [key for key, feature in self._features.items() if feature["dtype"] in ("image", "video")]
        keys = image_keys or _guess_image_keys(cameras, available)
        if len(keys) != len(cameras) or not set(keys) <= set(available):
            raise UserError(
                f"{self._root} has the images {', '.join(available)}. "
                f"List in demos.image_keys which of them are the policy's cameras, {', '.join(cameras)}, "
                "or give it their names in policy.cameras or compact.cameras."
            )
        return dict(zip(cameras, keys, strict=True))

    def _open_episode(self, table: pa.Table, location: _EpisodeLocation) -> StoredEpisode:
        columns = table.slice(location.first_row, location.length).to_pydict()
        state_parts = [np.array(columns[key], float).reshape(location.length, -1) for key in self._state_keys]
        states = np.hstack([np.empty((location.length, 0)), *state_parts])
        labels = np.array(columns[self._action_key], float).reshape(location.length, -1)
        instructions = [str(self._instructions[task_index]) for task_index in columns["task_index"]]
        return StoredEpisode(
            instruction=instructions[0],
            frame_loaders={camera: self._frame_loader(key, location) for camera, key in self._image_keys.items()},
            states=states,
            labels=labels,
            success=SUCCESS_KEY not in columns or bool(np.any(columns[SUCCESS_KEY])),
            orientation="upright",
            later_instructions=find_changes(instructions),
        )

    def _frame_loader(self, key: str, location: _EpisodeLocation) -> FrameLoader:
        if self._features[key]["dtype"] == "image":
            return partial(_read_table_frames, key, location)

        index = location.episode_index
        if self._episode_metadata is None:
            path_fields = {"episode_chunk": index // self._info["chunks_size"], "episode_index": index}
            start_s = 0.0
        else:
            metadata = self._episode_metadata[index]
            path_fields = {name: metadata[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
            start_s = metadata[f"videos/{key}/from_timestamp"]
        video = self._root / self._info["video_path"].format(video_key=key, **path_fields)
        if not video.is_file():
            raise UserError(f"{video} is missing. Copy or download the whole dataset.")
        half_frame_s = 0.5 / self._info["fps"]  # so that a rounded timestamp does not lose the first frame
        return partial(_read_video_frames, video, start_s - half_frame_s, location.length)


def _guess_image_keys(cameras: tuple[str, ...], available: list[str]) -> list[str]:
    """Return the image feature for each camera. A camera is left out unless exactly one has a fitting name."""
    wrist_keys = [key for key in available if re.search("wrist|hand|image2", key)]
    guesses = []
    for camera in cameras:
        namesakes = [key for key in available if camera in (key, key.rpartition(".")[2])]
        if namesakes:
            candidates = namesakes
        elif camera == "wrist":
            candidates = wrist_keys
        elif camera == "scene":
            candidates = [key for key in available if key not in wrist_keys]
        else:
            candidates = []
        if len(candidates) == 1:
            guesses.append(candidates[0])
    return guesses


def _task_instruction(task: dict[str, Any]) -> Any:
    """Return a task's text. LeRobot may store it as an unnamed pandas index, whose column pandas names itself."""
    return task["task"] if "task" in task else task["__index_level_0__"]


def _read_episode_metadata(root: Path) -> dict[int, dict[str, Any]]:
    """Return each episode's row of `meta/episodes` by its index, without the statistics."""
    metadata = {}
    for file in sorted(root.glob("meta/episodes/*/*.parquet")):
        columns = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
        for row in pq.read_table(file, columns=columns).to_pylist():
            metadata[row["episode_index"]] = row
    return metadata


def _locate_episodes(file: Path, table: pa.Table) -> Iterator[_EpisodeLocation]:
    row_episodes = table["episode_index"].to_numpy()
    indices, first_rows, lengths = np.unique(row_episodes, return_index=True, return_counts=True)
    for index, first_row, length in zip(indices, first_rows, lengths, strict=True):
        if (row_episodes[first_row : first_row + length] != index).any():
            raise UserError(f"{file} has the rows of episode {index} in several places.")
        yield _EpisodeLocation(file, int(index), int(first_row), int(length))


def _read_table_frames(key: str, location: _EpisodeLocation) -> np.ndarray:
    """Decode an episode's images from its table, reading only the row groups that hold them."""
    end_row = location.first_row + location.length
    with pq.ParquetFile(location.file) as parquet:
        group_sizes = np.array([parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)])
        group_ends = np.cumsum(group_sizes)
        group_starts = group_ends - group_sizes
        groups = np.flatnonzero((group_ends > location.first_row) & (group_starts < end_row))
        column = parquet.read_row_groups(groups.tolist(), [key])[key]
        offset = location.first_row - group_starts[groups[0]]
        cells = column.slice(offset, location.length).to_pylist()
    return np.stack([_decode_image(cell["bytes"]) for cell in cells])


def _decode_image(encoded: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(encoded), formats=["PNG", "JPEG"])
    return np.asarray(image.convert("RGB"))


def _read_video_frames(file: Path, start_s: float, length: int) -> np.ndarray:
    """Decode the first `length` frames that come at or after `start_s` seconds."""
    # The format is named, so that the file cannot be a playlist that points elsewhere.
    with av.open(str(file.resolve()), format="mp4") as container:
        container.seek(int(max(0, start_s) * av.time_base))
        frames = (frame for frame in container.decode(video=0) if frame.time >= start_s)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in islice(frames, length)])
