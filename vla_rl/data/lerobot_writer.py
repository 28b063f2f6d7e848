"""Writing a LeRobot v3.0 dataset. Images go into the tables as PNG, so that nothing is lost to a video codec."""

import io
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.data.episodes import Demonstration, instruction_at
from vla_rl.data.lerobot.metadata import FORMAT, INFO_FILE
from vla_rl.files import write_json
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.robot_record import robot_to_json

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILES_PER_CHUNK = 1000
_IMAGE_KEYS = {"scene": "observation.images.image", "wrist": "observation.images.wrist_image"}
# LeRobot reads the tasks with pandas, and expects their text to be the index.
_TASKS_PANDAS_METADATA = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": "task_index",
            "field_name": "task_index",
            "pandas_type": "int64",
            "numpy_type": "int64",
            "metadata": None,
        },
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None},
    ],
}


class LeRobotWriter:
    """Writes a file for each call of `add`, with a row group for each episode. The `action` column holds the labels."""

    def __init__(self, root: Path, robot: RobotSpec) -> None:
        self._root = root
        self._robot = robot
        self._fps = int(robot.fps) if robot.fps == int(robot.fps) else robot.fps
        self._total_files = 0
        self._total_frames = 0
        self._task_indices: dict[str, int] = {}  # by instruction
        self._episode_metadata: list[dict[str, Any]] = []
        self._features: dict[str, Any] = {}
        self._samples: dict[str, list[np.ndarray]] = defaultdict(list)  # by feature, for the statistics

    def add(self, demonstrations: list[Demonstration]) -> None:
        """Write the demonstrations to a new data file."""
        chunk_index, file_index = divmod(self._total_files, _FILES_PER_CHUNK)
        tables = []
        for demo in demonstrations:
            columns = self._image_columns(demo) | self._vector_columns(demo) | self._scalar_columns(demo)
            tables.append(pa.table(columns))
            self._register_episode(demo, chunk_index, file_index)

        path = self._prepare_path(_DATA_PATH.format(chunk_index=chunk_index, file_index=file_index))
        with pq.ParquetWriter(path, tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        self._total_files += 1

    def finish(self) -> None:
        """Write the dataset's `meta` folder."""
        episodes = pa.Table.from_pylist(self._episode_metadata)
        pq.write_table(episodes, self._prepare_path("meta/episodes/chunk-000/file-000.parquet"))

        task_columns = {"task_index": list(self._task_indices.values()), "task": list(self._task_indices)}
        tasks = pa.table(task_columns, metadata={"pandas": json.dumps(_TASKS_PANDAS_METADATA)})
        pq.write_table(tasks, self._prepare_path("meta/tasks.parquet"))

        statistics = {key: self._statistics(key) for key in self._samples}
        write_json(self._prepare_path("meta/stats.json"), statistics)

        info = {
            "codebase_version": "v3.0",
            "vla_rl_format": FORMAT,
            "vla_rl_robot": robot_to_json(self._robot),
            "robot_type": None,
            "total_episodes": len(self._episode_metadata),
            "total_frames": self._total_frames,
            "total_tasks": len(self._task_indices),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._episode_metadata)}"},
            "data_path": _DATA_PATH,
            "video_path": None,
            "features": self._features,
        }
        write_json(self._prepare_path(INFO_FILE), info)

    def _image_columns(self, demo: Demonstration) -> dict[str, Any]:
        columns = {}
        has_libero_cameras = demo.images.keys() <= _IMAGE_KEYS.keys()
        for camera, frames in demo.images.items():
            key = _IMAGE_KEYS[camera] if has_libero_cameras else f"observation.images.{camera}"
            self._features[key] = {"dtype": "image", "shape": frames.shape[1:], "names": ["height", "width", "channel"]}
            sampled_pixels = frames[::10, ::8, ::8].reshape(-1, 3)  # every tenth frame, and every eighth row and column
            self._samples[key].append(sampled_pixels)
            columns[key] = pa.array([{"bytes": _encode_png(frame), "path": ""} for frame in frames])
        return columns

    def _vector_columns(self, demo: Demonstration) -> dict[str, Any]:
        columns = {}
        for key, values in (("observation.state", demo.states), ("action", demo.labels)):
            if values.shape[1] == 0:
                continue
            self._features[key] = {"dtype": "float32", "shape": values.shape[1:], "names": None}
            self._samples[key].append(values)
            columns[key] = pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), values.shape[1])
        return columns

    def _scalar_columns(self, demo: Demonstration) -> dict[str, Any]:
        frame_indices = np.arange(len(demo.labels))
        is_last_frame = frame_indices == frame_indices[-1]
        episode_index = len(self._episode_metadata)
        task_indices = []
        for step in frame_indices.tolist():
            instruction = instruction_at(demo, step)
            task_indices.append(self._task_indices.setdefault(instruction, len(self._task_indices)))
        columns = {
            "next.success": is_last_frame & demo.success,
            "timestamp": (frame_indices / self._fps).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.full_like(frame_indices, episode_index),
            "index": self._total_frames + frame_indices,
            "task_index": np.array(task_indices, np.int64),
        }
        for key, values in columns.items():
            self._features[key] = {"dtype": values.dtype.name, "shape": [1], "names": None}
        return columns

    def _register_episode(self, demo: Demonstration, chunk_index: int, file_index: int) -> None:
        """Note where an episode is stored. This advances the indices that the next episode's columns get."""
        length = len(demo.labels)
        metadata = {
            "episode_index": len(self._episode_metadata),
            "tasks": list(dict.fromkeys([demo.instruction, *demo.later_instructions.values()])),
            "length": length,
            "data/chunk_index": chunk_index,
            "data/file_index": file_index,
            "dataset_from_index": self._total_frames,
            "dataset_to_index": self._total_frames + length,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        self._episode_metadata.append(metadata)
        self._total_frames += length

    def _statistics(self, key: str) -> dict[str, Any]:
        statistics: dict[str, Any] = compute_statistics(np.concatenate(self._samples[key]))
        if self._features[key]["dtype"] == "image":  # LeRobot expects the shape [channels, 1, 1], from 0 to 1
            for name, channels in statistics.items():
                statistics[name] = [[[value / 255]] for value in channels]
        return statistics | {"count": [self._total_frames]}

    def _prepare_path(self, name: str) -> Path:
        """Return the path of a file in the dataset, after making its folder."""
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _encode_png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()
