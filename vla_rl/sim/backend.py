"""How a simulator plugs in. A built-in one is a folder of `sim/` whose `backend.py` has a `SimulatorBackend`."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from vla_rl.config.options import Options
from vla_rl.sim.protocol import Suite
from vla_rl.sim.robot import RobotSpec


class SimulatorBackend(ABC):
    """Turns the names of a simulator's suites, or a user's files, into suites."""

    suites: ClassVar[tuple[str, ...]] = ()  # the names that `vla-rl list` shows
    options: ClassVar[type[Options]] = Options  # its own `env.*` keys
    varied_suites: ClassVar[tuple[str, ...]] = ()  # for a robustness benchmark: those whose tasks it varies
    # Whether it drives real robots: loading waits for one, one process runs them, and they play no trial episode.
    real_robot: ClassVar[bool] = False

    @abstractmethod
    def load(self, name: str, options: Any) -> Suite:
        """Return the suite of a canonical name, or of an absolute path that it `reads`."""

    def load_without_assets(self, name: str, options: Any) -> Suite:
        """Return a suite that need not be playable, for planning. Override it where `load` may download."""
        return self.load(name, options)

    def robot(self, name: str, options: Any) -> RobotSpec | None:
        """Return a suite's robot, for fine-tuning. Override it where loading needs more than fine-tuning should.

        None means that the robot cannot be known without running it.
        """
        return self.load(name, options).robot

    def canonical_name(self, typed: str) -> str | None:
        """Return the name under which results record one of its suites, or None if the suite is not its own."""
        spelling = typed.lower().replace("-", "_")
        return next((name for name in self.suites if name in (typed, spelling)), None)

    def reads(self, path: Path) -> bool:
        """Whether a user's file or folder holds tasks for this simulator."""
        return False

    def imports_code(self, name: str) -> bool:
        """Whether loading this suite runs code that the name chooses. A stored file may never ask for that."""
        return False
