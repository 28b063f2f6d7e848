"""`episodes.jsonl`: an evaluation's settings, then a line for each finished episode, with its actions."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from vla_rl.errors import UserError
from vla_rl.evaluation.results_schema import RecordedSettings
from vla_rl.files import atomic_write, check_format, write_text
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.progress import EpisodeProgress, Failure
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.units import ActionUnits

FORMAT = 4
LOG_FILE = "episodes.jsonl"
_MAX_HEADER_BYTES = 64 * 2**20


class _Header(BaseModel):
    settings: RecordedSettings
    action_units: ActionUnits = "unit_range"  # format 1 knew no others


class _Line(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    episode: Episode
    ending: Ending
    actions: list[list[float]]
    # Formats 1 to 3 have none of these.
    values: dict[NonNegativeInt, float] = {}  # the critic's, by step
    start_position: tuple[float, float] | None = None
    failure: Failure | None = None

    def to_trajectory(self, units: ActionUnits) -> Trajectory:
        """Its chunks begin at the steps that have a value."""
        actions = np.array(self.actions)
        steps = sorted(self.values)
        return Trajectory(
            self.episode,
            self.ending,
            steps=len(actions),
            chunks=np.split(actions, steps[1:]),
            values=[self.values[step] for step in steps],
            action_units=units,
            progress=EpisodeProgress(self.start_position, self.failure),
        )


class EpisodeLog:
    """Lets an evaluation continue after an interruption, and its episodes be replayed for videos."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG_FILE
        self._lock_path = folder / ".episodes.lock"

    def read_settings(self) -> dict[str, Any] | None:
        """Return the recorded settings, or None if no evaluation has begun here."""
        if not self.path.is_file():
            return None
        return dict(self._read_header()["settings"])

    def read_action_units(self) -> ActionUnits:
        return _Header.model_validate(self._read_header()).action_units

    def begin(self, settings: dict[str, Any], action_units: ActionUnits) -> None:
        """Start a new log with these settings, or make an existing one ready to continue."""
        if not self.path.exists():
            header = {"format": FORMAT, "settings": settings, "action_units": action_units}
            write_text(self.path, json.dumps(header) + "\n")
        self.drop_partial_line()

    def drop_partial_line(self) -> None:
        """Remove the unfinished last line that an interruption may have left."""
        content = self.path.read_bytes()
        if not content.endswith(b"\n"):
            whole_lines, _, _ = content.rpartition(b"\n")
            with atomic_write(self.path) as scratch:
                scratch.write_bytes((whole_lines or content) + b"\n")

    def append(self, trajectory: Trajectory, with_values: bool = False) -> None:
        assert trajectory.ending
        record: dict[str, Any] = {
            "episode": asdict(trajectory.episode),
            "ending": trajectory.ending.value,
            "actions": trajectory.actions.tolist(),
            **trajectory.progress.known_fields(),
        }
        if with_values:
            record["values"] = {step: round(value, 5) for step, value in trajectory.values_by_step.items()}
        with FileLock(self._lock_path), self.path.open("a") as file:  # ranks on other nodes append too
            file.write(json.dumps(record) + "\n")

    def read(self) -> dict[Episode, Trajectory]:
        """Return the finished episodes."""
        if self.read_settings() is None:
            raise UserError(f"{self.path} is missing. Copy the whole evaluation folder.")
        _header, *lines = self.path.read_bytes().splitlines()
        units = self.read_action_units()
        trajectories = {}
        for number, line in enumerate(lines, start=2):
            try:
                trajectory = _Line.model_validate_json(line).to_trajectory(units)
            except ValueError:
                raise UserError(
                    f"{self.path} is damaged in line {number}. Remove that line to play it again."
                ) from None
            trajectories[trajectory.episode] = trajectory
        return trajectories

    def _read_header(self) -> dict[str, Any]:
        with self.path.open("rb") as file:
            line = file.readline(_MAX_HEADER_BYTES)
        unreadable = UserError(f"{self.path} is damaged, or is not an evaluation's. Evaluate into a new folder.")
        try:
            header = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise unreadable from None
        check_format(header.get("format"), FORMAT, self.path)
        try:
            _Header.model_validate(header)
        except ValueError:
            raise unreadable from None
        return header
