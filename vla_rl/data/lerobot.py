"""Reading LeRobot datasets, v2.0 to v3.0, with their images in videos or in the tables."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.data.episodes import StoredEpisode
from vla_rl.errors import UserError
from vla_rl.files import read_json

INFO, SUCCESS = "meta/info.json", "next.success"


def open_episodes(root: Path, cameras: tuple[str, ...], image_keys: tuple[str, ...] | None) -> list[StoredEpisode]:
    try:
        return list(_Reader(root, cameras, image_keys).episodes())
    except UserError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, pa.ArrowException) as error:
        raise UserError(f"{root} cannot be read as a LeRobot dataset ({type(error).__name__}: {error}).") from None


class _Reader:
    def __init__(self, root: Path, cameras: tuple[str, ...], image_keys: tuple[str, ...] | None) -> None:
        self._root, self._info = root, read_json(root / INFO)
        version, self._features = str(self._info["codebase_version"]), self._info["features"]
        if not version.startswith(("v2.", "v3.")):
            raise UserError(f"{root} is a LeRobot dataset of version {version}. Those of v2 and v3 can be read.")
        self._images = self._match(cameras, image_keys)
        self._state, self._action = self._feature("observation.state", "state"), self._feature("action", "actions")
        self._episodes: dict[int, dict[str, Any]] | None = None  # only in v3, where files hold many
        if version.startswith("v2."):
            tasks = [json.loads(line) for line in (root / "meta/tasks.jsonl").read_bytes().splitlines() if line.strip()]
        else:
            tasks = pq.read_table(root / "meta/tasks.parquet").to_pylist()
            files = sorted(root.glob("meta/episodes/*/*.parquet"))
            self._episodes = {row["episode_index"]: row for file in files for row in _without_statistics(file)}
        self._tasks = {row["task_index"]: row["task" if "task" in row else "__index_level_0__"] for row in tasks}

    def _feature(self, *names: str) -> str:
        if found := [name for name in names if name in self._features]:
            return found[0]
        raise UserError(f"{self._root} has no feature '{names[0]}'. It has: {', '.join(self._features)}.")

    def _match(self, cameras: tuple[str, ...], named: tuple[str, ...] | None) -> dict[str, str]:
        present = [key for key, feature in self._features.items() if feature["dtype"] in ("image", "video")]
        wrists = [key for key in present if re.search("wrist|hand|image2", key)]
        guesses = {"wrist": wrists, "scene": [key for key in present if key not in wrists]}
        guesses |= {
            camera: [key]
            for camera in cameras
            for key in present
            if key == f"observation.images.{camera}" and camera not in guesses
        }
        keys = named or [guesses[camera][0] for camera in cameras if len(guesses.get(camera, ())) == 1]
        if len(keys) != len(cameras) or not set(keys) <= set(present):
            raise UserError(
                f"{self._root} has the images {', '.join(present)}. "
                f"List in demos.image_keys which of them are the policy's cameras: {', '.join(cameras)}."
            )
        return dict(zip(cameras, keys, strict=True))

    def episodes(self) -> Iterator[StoredEpisode]:
        columns = ["episode_index", "task_index", self._state, self._action, *({SUCCESS} & self._features.keys())]
        count = 0
        for file in sorted(self._root.glob("data/*/*.parquet")):
            table = pq.read_table(file, columns=columns)
            numbers = table["episode_index"].to_numpy()
            for number, first, length in zip(*np.unique(numbers, return_index=True, return_counts=True), strict=True):
                if (numbers[first : first + length] != number).any():
                    raise UserError(f"{file} has the rows of episode {number} in several places.")
                rows, count = table.slice(first, length).to_pydict(), count + 1
                where = (file, int(number), int(first), int(length))
                states, labels = (np.array(rows[key], float).reshape(length, -1) for key in (self._state, self._action))
                yield StoredEpisode(
                    str(self._tasks[rows["task_index"][0]]),
                    {camera: self._frames(key, *where) for camera, key in self._images.items()},
                    states,
                    labels,
                    success=bool(np.any(rows.get(SUCCESS, True))),
                    orientation="upright",
                )
        if count != self._info["total_episodes"] or not count:
            raise UserError(f"{self._root} has {count} of its {self._info['total_episodes']} episodes. Copy it whole.")

    def _frames(self, key: str, file: Path, episode: int, first: int, length: int) -> Callable[[], np.ndarray]:
        if self._features[key]["dtype"] == "image":
            return partial(_table_frames, file, key, first, length)
        if self._episodes is None:
            place, start = {"episode_chunk": episode // self._info["chunks_size"], "episode_index": episode}, 0.0
        else:
            about = self._episodes[episode]
            place = {name: about[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
            start = about[f"videos/{key}/from_timestamp"]
        if not (video := self._root / self._info["video_path"].format(video_key=key, **place)).is_file():
            raise UserError(f"{video} is missing. Copy or download the whole dataset.")
        return partial(_video_frames, video, start - 0.5 / self._info["fps"], length)


def _without_statistics(file: Path) -> list[dict[str, Any]]:
    columns = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
    return list(pq.read_table(file, columns=columns).to_pylist())


def _table_frames(file: Path, key: str, first: int, length: int) -> np.ndarray:
    """Reads only the row groups that hold the episode."""
    with pq.ParquetFile(file) as parquet:
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        edges = np.cumsum([0, *sizes])
        groups = np.flatnonzero((edges[1:] > first) & (edges[:-1] < first + length))
        cells = parquet.read_row_groups(groups.tolist(), [key])[key].slice(first - edges[groups[0]], length).to_pylist()
    return np.stack(
        [np.asarray(Image.open(io.BytesIO(cell["bytes"]), formats=["PNG", "JPEG"]).convert("RGB")) for cell in cells]
    )


def _video_frames(file: Path, after: float, length: int) -> np.ndarray:
    # The format is named, so that the file cannot be a playlist that points elsewhere.
    with av.open(str(file.resolve()), format="mp4") as container:
        container.seek(int(max(0, after) * av.time_base))
        frames = (frame for frame in container.decode(video=0) if frame.time >= after)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in islice(frames, length)])
