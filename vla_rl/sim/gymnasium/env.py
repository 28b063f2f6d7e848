"""One task as a gymnasium environment, in the caller's process."""

import copy
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.gymnasium.common import (
    is_terminated,
    is_truncated,
    load_suite,
    make_episode,
    make_info,
    make_observation,
    make_spaces,
    make_view,
    sample_seed,
    to_robot_units,
)
from vla_rl.sim.protocol import Suite, View
from vla_rl.sim.rendering.opengl import import_triton_first
from vla_rl.sim.task_selection import select_tasks


def make_env(
    suite: str,
    task: int | str = 0,
    image_size: int = 256,
    cameras: Sequence[str] | None = None,
    max_steps: int | None = None,
    assets: str | None = None,
    render_mode: str | None = None,
    stepping: str = "compiled",
    **options: Any,
) -> "TaskEnv":
    """Make a gymnasium environment of one task. By default, it renders all of the robot's cameras.

    Further keyword arguments are the `env.*` keys of the suite's simulator. `reset` takes the options `init_state`
    (default: draw one from the seed), `settle_steps` and `reset_index`.
    """
    loaded_suite = load_suite(suite, assets, stepping, max_steps, options)
    (task_number,) = select_tasks(loaded_suite, [task])
    view = make_view(loaded_suite, cameras, image_size)
    return TaskEnv(loaded_suite, task_number, view, max_steps, render_mode)


class _Snapshot(NamedTuple):
    runner: EpisodeRunner  # a shallow copy, which keeps the step count and the ending
    world: Any  # the world's own snapshot
    env_id: uuid.UUID


class TaskEnv(gym.Env[dict[str, Any], np.ndarray]):
    """The reward is 1 on the step that reaches the goal, which ends the episode."""

    def __init__(self, suite: Suite, task: int, view: View, max_steps: int | None, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array") or (render_mode and not view.cameras):
            raise UserError("render_mode should be None, or 'rgb_array' with at least one camera.")
        self._id = uuid.uuid4()
        self._suite = suite
        self._task = task
        self._view = view
        self._max_steps = max_steps
        self.metadata = {"render_modes": ["rgb_array"] if view.cameras else [], "render_fps": suite.robot.fps}
        self.render_mode = render_mode
        self.observation_space, self.action_space = make_spaces(suite, view)

        import_triton_first()
        self._simulator = suite.open(view.cameras, view.size)
        self._runner: EpisodeRunner | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:
            seed = sample_seed(self.np_random)
        episode = make_episode(self._suite, self._task, seed, self._max_steps, options)
        self._runner = EpisodeRunner(self._simulator, episode, self._suite)
        return self._observation(), self._info()

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        runner = self._require_runner()
        if np.shape(action) != self.action_space.shape:
            raise UserError(f"An action has the shape {self.action_space.shape}, not {np.shape(action)}.")
        runner.step(to_robot_units(self._suite, np.asarray(action, np.float64)))
        ending = runner.ending
        return self._observation(), float(runner.success), is_terminated(ending), is_truncated(ending), self._info()

    def snapshot(self) -> Any:
        """Return this moment, which can be passed to `restore` of this environment any number of times."""
        runner = self._require_runner()
        if not self._suite.capabilities.snapshot:
            raise UserError(f"{self._suite.name} cannot be snapshotted.")
        return _Snapshot(copy.copy(runner), runner.world.snapshot(), self._id)

    def restore(self, snapshot: Any) -> dict[str, Any]:
        """Go back to the moment of a snapshot, and return its observation."""
        runner, world_snapshot, env_id = snapshot
        if env_id != self._id:  # the two would share one world
            raise UserError("This snapshot is of another environment. Restore it in the one that took it.")
        self._runner = copy.copy(runner)
        runner.world.restore(world_snapshot)
        return self._observation()

    def render(self) -> Any:
        if not self.render_mode:
            return None
        world = self._require_runner().world
        return self._view.fit(world.image(self._view.cameras[0])).copy()

    def close(self) -> None:
        self._runner = None
        self._simulator.close()

    def _require_runner(self) -> EpisodeRunner:
        if self._runner is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._runner

    def _observation(self) -> dict[str, Any]:
        world = self._require_runner().world
        images = {camera: self._view.fit(world.image(camera)).copy() for camera in self._view.cameras}
        return make_observation(images, world.state())

    def _info(self) -> dict[str, Any]:
        runner = self._require_runner()
        return make_info(runner.instruction, runner.reward, runner.info)
