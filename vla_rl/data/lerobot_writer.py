"""Writing a LeRobot v3.0 dataset. Images go into the tables as PNG, so that nothing is lost to a video codec."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.data.episodes import Demonstration
from vla_rl.data.lerobot import INFO, SUCCESS
from vla_rl.files import write_json
from vla_rl.policies.normalizer import compute_statistics

FORMAT = 1
_DATA_PATH, _FILES_PER_CHUNK = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet", 1000
_IMAGE_KEYS = {"scene": "observation.images.image", "wrist": "observation.images.wrist_image"}
# LeRobot reads the tasks with pandas, and expects their text to be the index.
_INDEXED_BY_TASK = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": [
    {"name": "task_index", "field_name": "task_index", "pandas_type": "int64", "numpy_type": "int64", "metadata": None},
    {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None},
]})}  # fmt: skip


def _png(image: np.ndarray) -> dict[str, Any]:
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": ""}


class LeRobotWriter:
    """A file for each call of `add`, and a row group for each episode. `action` holds the labels."""

    def __init__(self, root: Path, fps: int) -> None:
        self._fps = fps
        self._root, self._files, self._rows = root, 0, 0
        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._features: dict[str, Any] = {}
        self._samples: dict[str, list[np.ndarray]] = {}  # for the statistics

    def add(self, demonstrations: list[Demonstration]) -> None:
        chunk, file = divmod(self._files, _FILES_PER_CHUNK)
        tables = [self._table(demo, {"data/chunk_index": chunk, "data/file_index": file}) for demo in demonstrations]
        with pq.ParquetWriter(
            self._path(_DATA_PATH.format(chunk_index=chunk, file_index=file)), tables[0].schema
        ) as out:
            for table in tables:
                out.write_table(table)
        self._files += 1

    def _table(self, demo: Demonstration, place: dict[str, int]) -> pa.Table:
        steps, first = np.arange(len(demo.labels)), self._rows
        columns = {}
        for camera, frames in demo.images.items():
            key = _IMAGE_KEYS.get(camera, f"observation.images.{camera}")
            self._features[key] = {"dtype": "image", "shape": frames.shape[1:], "names": ["height", "width", "channel"]}
            self._samples.setdefault(key, []).append(frames[::10, ::8, ::8].reshape(-1, 3))
            columns[key] = pa.array([_png(frame) for frame in frames])
        for key, values in (("observation.state", demo.states), ("action", demo.labels)):
            self._features[key] = {"dtype": "float32", "shape": values.shape[1:], "names": None}
            self._samples.setdefault(key, []).append(values)
            columns[key] = pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), values.shape[1])
        scalars = {
            SUCCESS: (steps == steps[-1]) & demo.success,
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, len(self._episodes)),
            "index": first + steps,
            "task_index": np.full_like(steps, self._tasks.setdefault(demo.instruction, len(self._tasks))),
        }
        self._features |= {key: {"dtype": it.dtype.name, "shape": [1], "names": None} for key, it in scalars.items()}
        self._rows += len(steps)
        about = {"episode_index": len(self._episodes), "tasks": [demo.instruction], "length": len(steps)} | place
        span = {"dataset_from_index": first, "dataset_to_index": self._rows}
        self._episodes.append(about | span | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
        return pa.table(columns | scalars)

    def finish(self) -> None:
        pq.write_table(pa.Table.from_pylist(self._episodes), self._path("meta/episodes/chunk-000/file-000.parquet"))
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        pq.write_table(pa.table(tasks, metadata=_INDEXED_BY_TASK), self._path("meta/tasks.parquet"))
        write_json(self._path("meta/stats.json"), {key: self._statistics(key) for key in self._samples})
        info = {
            "codebase_version": "v3.0",
            "vla_rl_format": FORMAT,
            "robot_type": None,
            "total_episodes": len(self._episodes),
            "total_frames": self._rows,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": None,
            "features": self._features,
        }
        write_json(self._path(INFO), info)

    def _statistics(self, key: str) -> dict[str, Any]:
        found: dict[str, Any] = compute_statistics(np.concatenate(self._samples[key]))
        if self._features[key]["dtype"] == "image":  # by channel, from 0 to 1
            found = {name: [[[value / 255]] for value in values] for name, values in found.items()}
        return found | {"count": [self._rows]}

    def _path(self, name: str) -> Path:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._root / name
