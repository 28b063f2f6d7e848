"""Which episodes of a LeRobot dataset are read, where its tables, its list of episodes and its count disagree."""

import warnings
from collections.abc import Collection
from pathlib import Path

from vla_rl.data.lerobot.metadata import Info, Record
from vla_rl.data.lerobot.tables import EpisodeRows
from vla_rl.errors import UserError, name_some


def select_listed(
    root: Path, info: Info, records: dict[int, Record] | None, stored: dict[int, EpisodeRows], keep_discarded: bool
) -> dict[int, EpisodeRows]:
    """Return the stored episodes that belong to the dataset. Others were deleted from it, or never finished."""
    discarded = set(info.discarded_episode_indices)
    total = info.total_episodes
    is_count_right = total in (len(stored), len(stored.keys() | discarded))
    if records is None:
        if total is not None and not is_count_right:
            raise UserError(f"{root} has {len(stored)} of its {total} episodes. Copy it whole.")
        indices = set(stored)
    else:
        indices = _reconcile(root, info, records, stored, is_count_right)

    if indices & discarded and not keep_discarded:
        warnings.warn(
            f"Left out of {root}, for being in its discarded_episode_indices: {_name(indices & discarded)}. To read "
            "them, set demos.split=all.",
            stacklevel=1,
        )
        indices -= discarded
    selected = {index: rows for index, rows in stored.items() if index in indices}
    _report_lengths(records or {}, selected)
    return selected


def _reconcile(
    root: Path, info: Info, records: dict[int, Record], stored: dict[int, EpisodeRows], is_count_right: bool
) -> set[int]:
    """Where total_episodes agrees with the tables and not with the list, it is the list that is out of date."""
    absent = records.keys() - stored.keys() - set(info.discarded_episode_indices)
    empty = {index for index in absent if records[index].get("length") == 0}
    missing = absent - empty
    unlisted = stored.keys() - records.keys() - set(info.discarded_episode_indices)
    if is_count_right and (missing or (unlisted and len(records) != info.total_episodes)):
        warnings.warn(
            f"The list of episodes of {root} disagrees with its tables and its total_episodes about "
            f"{_name(missing | unlisted)}. The {len(stored)} episodes in the tables are read.",
            stacklevel=1,
        )
        return set(stored)
    if missing:
        raise UserError(
            f"{root} has {len(records) - len(missing)} of its {len(records)} episodes, and lacks "
            f"{name_some(map(str, missing))}. Copy it whole, or remove them from its list of episodes too."
        )

    if not is_count_right and info.total_episodes not in (None, len(records)):
        warnings.warn(
            f"{root} lists {len(records)} episodes, and its total_episodes is {info.total_episodes}. Those in the list "
            "are read. Check that it was copied whole.",
            stacklevel=1,
        )
    if unlisted or empty:
        warnings.warn(
            f"Left out of {root}, for being empty or not in its list of episodes: {_name(unlisted | empty)}.",
            stacklevel=1,
        )
    return stored.keys() - unlisted


def _report_lengths(records: dict[int, Record], episodes: dict[int, EpisodeRows]) -> None:
    differences = []
    for index, rows in episodes.items():
        length = records.get(index, {}).get("length")
        if isinstance(length, int | float) and length != rows.steps:
            differences.append(f"There are {rows.steps} rows in {rows.name}, and its listed length is {length}.")
    if differences:
        warnings.warn(
            f"{differences[0]} In {len(differences)} such episodes, the rows are read as they are. Unless you cut or "
            "added rows, copy the dataset again.",
            stacklevel=1,
        )


def _name(indices: Collection[int]) -> str:
    return f"episode {name_some(map(str, indices))}"
