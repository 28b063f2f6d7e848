"""`episodes.jsonl`: an evaluation's settings, then a line for each finished episode, with its actions."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from vla_rl.errors import UserError
from vla_rl.files import check_format, write_text
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.units import ActionUnits

FORMAT = 2


class EpisodeLog:
    """Lets an evaluation continue after an interruption, and its episodes be replayed for videos."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "episodes.jsonl"
        self._lock_path = folder / ".episodes.lock"

    def read_settings(self) -> dict[str, Any] | None:
        """Return the recorded settings, or None if no evaluation has begun here."""
        if not self.path.is_file():
            return None
        return dict(self._read_header()["settings"])

    def read_action_units(self) -> ActionUnits:
        """Return the units of the actions. Format 1 knew only the unit range."""
        units: ActionUnits = self._read_header().get("action_units", "unit_range")
        return units

    def begin(self, settings: dict[str, Any], action_units: ActionUnits) -> None:
        """Start a new log with these settings, or make an existing one ready to continue."""
        if not self.path.exists():
            header = {"format": FORMAT, "settings": settings, "action_units": action_units}
            write_text(self.path, json.dumps(header) + "\n")
        self.drop_partial_line()

    def drop_partial_line(self) -> None:
        """Remove the unfinished last line that an interruption may have left."""
        text = self.path.read_text()
        if not text.endswith("\n"):
            last_newline = text.rindex("\n")
            write_text(self.path, text[: last_newline + 1])

    def append(self, trajectory: Trajectory) -> None:
        assert trajectory.ending
        record = {
            "episode": asdict(trajectory.episode),
            "ending": trajectory.ending.value,
            "actions": trajectory.actions.tolist(),
        }
        with FileLock(self._lock_path), self.path.open("a") as file:  # ranks on other nodes append too
            file.write(json.dumps(record) + "\n")

    def read(self) -> dict[Episode, Trajectory]:
        """Return the finished episodes."""
        if self.read_settings() is None:
            raise UserError(f"{self.path} is missing. Copy the whole evaluation folder.")
        _header, *lines = self.path.read_text().splitlines()
        units = self.read_action_units()
        trajectories = {}
        for line in lines:
            record = self._parse(line)
            episode = Episode(**record["episode"])
            actions = np.array(record["actions"])
            ending = Ending(record["ending"])
            trajectories[episode] = Trajectory(episode, ending, len(actions), chunks=[actions], action_units=units)
        return trajectories

    def _read_header(self) -> dict[str, Any]:
        with self.path.open() as file:
            header = self._parse(file.readline())
        check_format(header.get("format"), FORMAT, self.path)
        return header

    def _parse(self, line: str) -> dict[str, Any]:
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is damaged. Evaluate into a new folder.") from None
