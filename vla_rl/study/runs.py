"""What a study reads of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from vla_rl.checkpoint.metrics_file import VALIDATION_SUCCESS, Metrics, read_metrics, validation_curve
from vla_rl.checkpoint.provenance import Provenance, read_provenance
from vla_rl.config.recipes import flatten, is_run, load_config
from vla_rl.errors import UserError
from vla_rl.evaluation.results import RESULTS_FILE, Results, read_results

# What a curve can be drawn against, with its title.
AXES = {"iterations": "Iterations", "steps": "Simulator steps", "hours": "Hours of training"}
_TRAINING_PHASES = ("sync", "collect", "update", "save")  # validating is no part of what a method costs


@dataclass(frozen=True)
class StudiedRun:
    folder: Path
    settings: dict[str, Any]
    metrics: list[Metrics]
    before: Results | None
    after: Results | None  # None until it has finished
    provenance: Provenance

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = load_config(folder / "config.yaml")
        metrics = read_metrics(folder)
        before = _read_evaluation(folder / "eval/before")
        after = _read_evaluation(folder / "eval/after")
        has_trained = bool(metrics) and metrics[-1]["iteration"] == config.run.iterations
        if not has_trained or (after and _is_of_other_save(after, config.run.iterations)):
            after = None  # a run that is being extended still holds the evaluation of its earlier end
        return cls(folder, flatten(config), metrics, before, after, read_provenance(folder))

    @property
    def seed(self) -> int:
        return int(self.settings["run.seed"])

    def totals(self, axis: str) -> dict[int, float]:
        """Return how far the run had come along an axis, by the iterations that were done."""
        iterations = [0, *(line["iteration"] for line in self.metrics)]
        if axis == "iterations":
            return {iteration: float(iteration) for iteration in iterations}
        if axis == "steps":
            costs = [line.get("env_steps", 0) for line in self.metrics]
        else:
            costs = [sum(line.get(f"{phase}_seconds", 0) for phase in _TRAINING_PHASES) / 3600 for line in self.metrics]
        return dict(zip(iterations, np.cumsum([0.0, *costs]).tolist(), strict=True))

    def curve(self, key: str, axis: str) -> np.ndarray:
        """Return [points, 2]: the place on the axis, and the metric, wherever that is known and finite."""
        if key == VALIDATION_SUCCESS:
            values = validation_curve(self.metrics)
        else:
            values = [(line["iteration"], line[key]) for line in self.metrics if key in line]
        totals = self.totals(axis)
        points = np.array([(totals[iteration], value) for iteration, value in values], float).reshape(-1, 2)
        return points[np.isfinite(points).all(axis=1)]


def find_runs(paths: Sequence[Path]) -> list[StudiedRun]:
    """Each path is a run, a folder of runs, or a sweep. A run that is named twice counts once."""
    if not paths:
        raise UserError("Name at least one run.")
    folders: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"There is no folder {path}. Name a run's folder, or a sweep's.")
        inner = [path] if is_run(path) else sorted([*path.glob("*/"), *path.glob("runs/*/")])
        found = [folder for folder in inner if is_run(folder)]
        if not found:
            raise UserError(f"{path} is not a run, and holds none. A run has config.yaml and metrics.jsonl.")
        folders |= {folder.resolve(): folder for folder in found}
    return [StudiedRun.read(folder) for folder in folders.values()]


def _read_evaluation(folder: Path) -> Results | None:
    """One in which every episode was a fault has no success rate."""
    results = read_results(folder) if (folder / RESULTS_FILE).exists() else None
    return results if results and results["episodes"] else None


def _is_of_other_save(results: Results, iteration: int) -> bool:
    save = Path(results["checkpoint"]).parent.name
    return save.isdecimal() and int(save) != iteration
