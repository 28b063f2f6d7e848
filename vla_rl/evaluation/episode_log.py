"""`episodes.jsonl`: an evaluation's settings, then a line for each finished episode, with its actions."""

import fcntl
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.files import check_format, write_text
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending, Episode

FORMAT = 1


class EpisodeLog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "episodes.jsonl"

    def settings(self) -> dict[str, Any] | None:
        """None when no evaluation has begun here."""
        if not self.path.is_file():
            return None
        with self.path.open() as file:
            header = self._parse(file.readline())
        check_format(header.get("format"), FORMAT, self.path)
        return dict(header["settings"])

    def begin(self, settings: dict[str, Any]) -> None:
        if not self.path.exists():
            write_text(self.path, json.dumps({"format": FORMAT, "settings": settings}) + "\n")
        self.mend()

    def mend(self) -> None:
        """Drop the half line that an interruption may have left."""
        if not (text := self.path.read_text()).endswith("\n"):
            write_text(self.path, text[: text.rindex("\n") + 1])

    def append(self, trajectory: Trajectory) -> None:
        assert trajectory.ending
        line = {
            "episode": asdict(trajectory.episode),
            "ending": trajectory.ending.value,
            "actions": trajectory.actions.tolist(),
        }
        with self.path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # ranks on other nodes append too
            file.write(json.dumps(line) + "\n")

    def read(self) -> dict[Episode, Trajectory]:
        if self.settings() is None:
            raise UserError(f"{self.path} is missing. Copy the whole evaluation folder.")
        lines = map(self._parse, self.path.read_text().splitlines()[1:])
        found = [
            Trajectory(Episode(**x["episode"]), Ending(x["ending"]), len(x["actions"]), [np.array(x["actions"])])
            for x in lines
        ]
        return {trajectory.episode: trajectory for trajectory in found}

    def _parse(self, line: str) -> dict[str, Any]:
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is damaged. Evaluate into a new folder.") from None
