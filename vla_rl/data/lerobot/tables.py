"""The rows of a LeRobot dataset's tables, by episode and in the order of time, wherever they are stored."""

import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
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
_INDEX_KEYS = ("episode_index", "task_index", *_ORDER_KEYS)


class EpisodeRows(NamedTuple):
    name: str  # for messages
    columns: dict[str, np.ndarray]  # [steps, ...] by feature, in the order of time
    places: list[StoredRows]  # where the rows are stored. Nearly always, that is in one file.
    order: np.ndarray  # for each step, its row's position in all of `places`
    stored_keys: frozenset[str]  # all columns of its files, read or not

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
    stored_keys: frozenset[str]


def read_episode_rows(
    root: Path, required: Collection[str], optional: Collection[str], images: Collection[str]
) -> dict[int, EpisodeRows]:
    """Return each stored episode by its index. The columns of `images` must exist, and stay in the files.

    Like LeRobot, this reads every table and does not go by the files that `meta/episodes` names.
    """
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    unusable_keys: set[str] = set()
    for file in visible_files(root / "data", "*/*.parquet"):
        with unreadable_as_user_error(file):
            stored_keys, columns = _read_columns(file, ["episode_index", *required], [*_ORDER_KEYS, *optional], images)
        for key in _ORDER_KEYS:
            if key in columns and key not in required and not _has_a_number_in_each_row(columns[key]):
                unusable_keys.add(key)
                del columns[key]
        row_episodes = _as_scalars(columns["episode_index"], f"'episode_index' of {file}").astype(np.int64)
        table = ImageTable(root, file)
        by_episode = np.argsort(row_episodes, kind="stable")
        indices, starts = np.unique(row_episodes[by_episode], return_index=True)
        for index, rows in zip(indices.tolist(), np.split(by_episode, starts)[1:], strict=True):
            episode_columns = {key: column[rows] for key, column in columns.items()}
            pieces[index].append(_Piece(StoredRows(table, rows), episode_columns, stored_keys))
    for key in sorted(unusable_keys):
        warnings.warn(f"'{key}' of {root} is not read from the files where it lacks a number in a row.", stacklevel=1)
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
        return EpisodeRows(name, columns, places, np.arange(len(places[0].rows)), pieces[0].stored_keys)

    positions = _as_scalars(columns[order_key], f"'{order_key}' of {name}")
    order = np.argsort(positions, kind="stable")
    repeated = positions[order][1:][np.diff(positions[order]) == 0]
    if len(repeated):
        raise UserError(
            f"There are two rows with the {order_key} {repeated[0]:g} in {name} ({files}). Remove the copies, or "
            "renumber the episodes that were merged."
        )
    ordered_columns = {key: column[order] for key, column in columns.items()}
    return EpisodeRows(name, ordered_columns, places, order, pieces[0].stored_keys)


def _has_a_number_in_each_row(values: np.ndarray) -> bool:
    return values.dtype.kind in "fiu" and values.size == len(values) and bool(np.isfinite(values).all())


def _as_scalars(values: np.ndarray, name: str) -> np.ndarray:
    rows = as_rows(values, name)
    if rows.shape[1] != 1:
        raise UserError(f"{name} has {rows.shape[1]} values in a row, and should have one.")
    return rows[:, 0]


def _read_columns(
    file: Path, required: list[str], optional: list[str], images: Collection[str]
) -> tuple[frozenset[str], dict[str, np.ndarray]]:
    """Return the names of all columns, and the values of those that are asked for."""
    with pq.ParquetFile(file) as parquet:
        stored_keys = parquet.schema_arrow.names
        for key in (*required, *images):
            if key not in stored_keys:
                raise UserError(f"{file} has no column '{key}'. It has: {', '.join(stored_keys)}.")
        keys = [key for key in dict.fromkeys([*required, *optional]) if key in stored_keys]
        table = parquet.read(keys, use_threads=False)

    columns = {}
    for key in keys:
        column = table[key].combine_chunks()
        if key in _INDEX_KEYS and column.type in (pa.string(), pa.large_string()):
            with suppress(pa.ArrowInvalid):  # text that is no number is named where it is needed
                column = column.cast(pa.float64())
        try:
            columns[key] = _to_numpy(column, f"'{key}' of {file}")
        except UserError:
            if key in required:
                raise
            columns[key] = np.fromiter(column.to_pylist(), object)  # a label may be null in most rows
    return frozenset(stored_keys), columns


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
