"""Why an evaluation's episodes failed: how far they got, and where their object started."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from vla_rl.evaluation.results import Results
from vla_rl.sim.progress import FAILURE_DESCRIPTIONS

GRID_SIZE = 3  # a map has so many cells a side
_MIN_SPREAD = 0.002  # metres. Starts that lie closer together than this are one place.
_MAX_MAPS = 100


class FailureKind(NamedTuple):
    description: str
    episodes: list[int]  # their places in the results' records, which `vla-rl render` takes
    by_task: Counter[tuple[str, int]]  # by the suite and the task's number


class Start(NamedTuple):
    x: float  # from 0 to 1 across the map
    y: float
    success: bool
    episode: int


class Cell(NamedTuple):
    column: int
    row: int
    successes: int
    episodes: int


class StartMap(NamedTuple):
    """Where one task's object started, seen from above."""

    instruction: str
    low: list[float]  # x and y, in metres
    high: list[float]
    starts: list[Start]
    cells: list[Cell]


def sort_failures(results: Results) -> list[FailureKind]:
    """Return the kinds that occurred, from the least progress to the most. Unknown ones come last."""
    failures = [(number, record) for number, record in enumerate(results["records"]) if not record["success"]]
    if not any("failure" in record for _, record in failures):
        return []
    descriptions: dict[Any, str] = {**FAILURE_DESCRIPTIONS, None: "The simulator cannot tell"}
    kinds = []
    for kind, description in descriptions.items():
        matching = {number: record for number, record in failures if record.get("failure") == kind}
        if matching:
            by_task = Counter((record["suite"], record["task"]) for record in matching.values())
            kinds.append(FailureKind(description, list(matching), by_task))
    return kinds


def map_starts(results: Results) -> list[StartMap]:
    """Return a map for each task whose object starts in several places."""
    records_by_task: dict[tuple[str, int], dict[int, dict[str, Any]]] = defaultdict(dict)
    for number, record in enumerate(results["records"]):
        if "start_position" in record:
            records_by_task[record["suite"], record["task"]][number] = record

    maps = []
    for task in results["tasks"]:
        records = records_by_task[task["suite"], task["task"]]
        positions = np.array([record["start_position"] for record in records.values()])
        if records and np.ptp(positions, axis=0).max() >= _MIN_SPREAD:
            maps.append(_map_task(task["instruction"], records, positions))
    return maps[:_MAX_MAPS]


def _map_task(instruction: str, records: dict[int, dict[str, Any]], positions: np.ndarray) -> StartMap:
    centre = (positions.min(0) + positions.max(0)) / 2
    extent = np.maximum(np.ptp(positions, axis=0), _MIN_SPREAD)
    low = centre - extent / 2
    places = ((positions - low) / extent).clip(0, 1).tolist()

    starts = []
    outcomes: dict[tuple[int, int], list[bool]] = defaultdict(list)  # by cell
    for (number, record), (x, y) in zip(records.items(), places, strict=True):
        starts.append(Start(x, y, record["success"], number))
        outcomes[_cell_index(x), _cell_index(y)].append(record["success"])
    cells = [Cell(column, row, sum(inside), len(inside)) for (column, row), inside in sorted(outcomes.items())]
    return StartMap(instruction, low.tolist(), (low + extent).tolist(), starts, cells)


def _cell_index(place: float) -> int:
    return min(int(place * GRID_SIZE), GRID_SIZE - 1)
