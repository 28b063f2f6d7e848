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

FORMAT = 1


class EpisodeLog:
    """Lets an evaluation continue after an interruption, and its episodes be replayed for videos."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "episodes.jsonl"
        self._lock_path = folder / ".episodes.lock"

    def read_settings(self) -> dict[str, Any] | None:
        """Return the recorded settings, or None if no evaluation has begun here."""
        if not self.path.is_file():
            return None
        with self.path.open() as file:
            header = self._parse(file.readline())
        check_format(header.get("format"), FORMAT, self.path)
        return dict(header["settings"])

    def begin(self, settings: dict[str, Any]) -> None:
        """Start a new log with these settings, or make an existing one ready to continue."""
        if not self.path.exists():
            write_text(self.path, json.dumps({"format": FORMAT, "settings": settings}) + "\n")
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
        trajectories = {}
        for line in lines:
            record = self._parse(line)
            episode = Episode(**record["episode"])
            actions = np.array(record["actions"])
            trajectories[episode] = Trajectory(episode, Ending(record["ending"]), steps=len(actions), chunks=[actions])
        return trajectories

    def _parse(self, line: str) -> dict[str, Any]:
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is damaged. Evaluate into a new folder.") from None
