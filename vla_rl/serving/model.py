"""The policy that is served: a fixed checkpoint, or a run's newest adapter."""

import warnings
from pathlib import Path

import numpy as np

from vla_rl.config import schema
from vla_rl.config.recipes import is_run
from vla_rl.errors import UserError
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter
from vla_rl.policies.registry import open_weights
from vla_rl.runtime.devices import choose_device
from vla_rl.sim.registry import find_robot, imports_code
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.units import convert_actions, units_coincide


class ServedPolicy:
    """Use it from one thread: `refresh` changes the weights in place, so that the base is never loaded twice."""

    def __init__(self, name: str, options: schema.Policy, suite: str | None, device: str) -> None:
        """`name` is a checkpoint's folder or hub name, or the folder of a run to follow."""
        self._latest_link: Path | None = None
        self._current_save: Path | None = None
        self._rejected_save: Path | None = None  # remembered so that it is warned of only once

        path = Path(name).expanduser()
        if is_run(path):
            self._latest_link = path / "latest"
            if not self._latest_link.is_dir():
                raise UserError(f"The run in {path} has no save yet.")
            self._current_save = self._latest_link.resolve()
            self._rejected_save = self._current_save
            self._checkpoint = Checkpoint.find(self._current_save / "adapter")
        else:
            self._checkpoint = Checkpoint.find(name)
        self.policy = self._checkpoint.load(options, suite, choose_device(device))

    @property
    def version(self) -> str | None:
        """The name of the save that is served, which is its iteration. A fixed checkpoint has none."""
        return self._current_save.name if self._current_save else None

    def find_action_bounds(self, env: schema.Env) -> None:
        """Make ready for `to_simulator`. A policy in the unit range needs its robot's bounds, or else `env.suite`'s."""
        policy = self.policy
        if policy.action_units == "robot" or (policy.robot and not policy.robot.bounds_measured):
            return
        trained_on = self._checkpoint.card.suite
        if "suite" in env.model_fields_set:
            robot = find_robot(env.suite, env)
            if robot and not units_coincide(robot):
                policy.check_robot(env.suite, robot)
                policy.robot = robot
        elif policy.action_size != LIBERO_ROBOT.action_size or imports_code(trained_on or ""):
            warnings.warn(
                "The checkpoint does not record its robot's bounds, so actions run from -1 to 1. For the robot's "
                f"units, add env.suite={trained_on or 'NAME'}.",
                stacklevel=1,
            )

    def to_simulator(self, actions: np.ndarray) -> np.ndarray:
        """Return what the robot would get in training and evaluation."""
        policy = self.policy
        robot = policy.robot
        actions = policy.to_simulator(actions)
        if robot is None or robot.bounds_measured:
            return actions
        actions = convert_actions(actions, policy.action_units, "robot", robot)
        return actions if robot.clips_actions else actions.clip(robot.action_low, robot.action_high)

    def refresh(self) -> bool:
        """Load the run's newest save, and return whether the weights changed. An unreadable save changes nothing."""
        if self._latest_link is None:
            return False
        save = self._latest_link.resolve()
        if save in (self._current_save, self._rejected_save):
            return False
        try:
            self._load_adapter(save / "adapter")
        except (UserError, OSError) as error:
            warnings.warn(f"Still serving {self.version}: {save} cannot be used. {error}", stacklevel=1)
            self._rejected_save = save
            return False
        self._current_save = save
        return True

    def _load_adapter(self, folder: Path) -> None:
        adapter = Adapter(folder)
        base_folder = self._checkpoint.folder
        adapter.check(base_folder, open_weights(base_folder))

        first_adapter = self._checkpoint.adapter
        assert first_adapter
        if adapter.weights.specs != first_adapter.weights.specs or adapter.scale != first_adapter.scale:
            raise UserError("It trains other layers than the first one did. Restart the server.")
        adapter.attach(self.policy)
