"""The rows of a LeRobot dataset's tables, by episode and in the order of time, wherever they are stored."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vla_rl.data.lerobot.frames import ImageTable, StoredRows
from vla_rl.data.values import as_rows, unreadable_as_user_error, visible_files
from vla_rl.errors import UserError

_ORDER_KEYS = ("frame_index", "timestamp", "index")  # the first that a dataset has puts an episode's rows in order


class EpisodeRows(NamedTuple):
    name: str  # for messages
    columns: dict[str, np.ndarray]  # [steps, ...] by feature, in the order of time
    places: list[StoredRows]  # where the rows are stored. Nearly always, that is in one file.
    order: np.ndarray  # for each step, its row's position in all of `places`

    @property
    def steps(self) -> int:
        return len(self.order)

    def scalars(self, key: str) -> np.ndarray:
        """Return a column that has one number for each step."""
        return _as_scalars(self.columns[key], f"'{key}' of {self.name}")


class _Piece(NamedTuple):
    """What one file holds of an episode."""

    place: StoredRows
    columns: dict[str, np.ndarray]


def read_episode_rows(
    root: Path, required: Collection[str], optional: Collection[str], images: Collection[str]
) -> dict[int, EpisodeRows]:
    """Return each stored episode by its index. The columns of `images` must exist, and stay in the files.

    Like LeRobot, this reads every table and does not go by the files that `meta/episodes` names.
    """
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    for file in visible_files(root / "data", "*/*.parquet"):
        with unreadable_as_user_error(file):
            columns = _read_columns(file, ["episode_index", *required], [*_ORDER_KEYS, *optional], images)
        row_episodes = _as_scalars(columns["episode_index"], f"'episode_index' of {file}").astype(np.int64)
        table = ImageTable(root, file)
        by_episode = np.argsort(row_episodes, kind="stable")
        indices, starts = np.unique(row_episodes[by_episode], return_index=True)
        for index, rows in zip(indices.tolist(), np.split(by_episode, starts)[1:], strict=True):
            pieces[index].append(
                _Piece(StoredRows(table, rows), {key: column[rows] for key, column in columns.items()})
            )
    return {index: _join(f"episode {index} of {root}", pieces.pop(index)) for index in sorted(pieces)}


def _join(name: str, pieces: list[_Piece]) -> EpisodeRows:
    shared_keys = [key for key in pieces[0].columns if all(key in piece.columns for piece in pieces)]
    columns = {key: np.concatenate([piece.columns[key] for piece in pieces]) for key in shared_keys}
    places = [piece.place for piece in pieces]
    files = " and ".join(place.table.file.name for place in places)

    order_key = next((key for key in _ORDER_KEYS if key in columns), None)
    if order_key is None:
        if len(pieces) > 1:
            raise UserError(f"The rows of {name} are in {files}, with no frame_index to put them in order.")
        return EpisodeRows(name, columns, places, np.arange(len(places[0].rows)))

    positions = _as_scalars(columns[order_key], f"'{order_key}' of {name}")
    order = np.argsort(positions, kind="stable")
    repeated = positions[order][1:][np.diff(positions[order]) == 0]
    if len(repeated):
        raise UserError(
            f"There are two rows with the {order_key} {repeated[0]:g} in {name} ({files}). Remove the copies, or "
            "renumber the episodes that were merged."
        )
    return EpisodeRows(name, {key: column[order] for key, column in columns.items()}, places, order)


def _as_scalars(values: np.ndarray, name: str) -> np.ndarray:
    rows = as_rows(values, name)
    if rows.shape[1] != 1:
        raise UserError(f"{name} has {rows.shape[1]} values in a row, and should have one.")
    return rows[:, 0]


def _read_columns(
    file: Path, required: list[str], optional: list[str], images: Collection[str]
) -> dict[str, np.ndarray]:
    with pq.ParquetFile(file) as parquet:
        stored_keys = parquet.schema_arrow.names
        for key in (*required, *images):
            if key not in stored_keys:
                raise UserError(f"{file} has no column '{key}'. It has: {', '.join(stored_keys)}.")
        keys = [key for key in dict.fromkeys([*required, *optional]) if key in stored_keys]
        table = parquet.read(keys, use_threads=False)
    return {key: _to_numpy(table[key].combine_chunks(), f"'{key}' of {file}") for key in keys}


def _to_numpy(column: pa.Array, name: str) -> np.ndarray:
    """Return [rows, ...] for a column of values, or of lists of them. A missing number becomes NaN."""
    shape = [len(column)]
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    while isinstance(column, (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)):
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) > 1 or None in lengths:
            raise UserError(f"{name} has rows that are missing or differ in length. Mend or remove those episodes.")
        shape.append(lengths[0] if lengths else 0)
        column = column.flatten()
    return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)
