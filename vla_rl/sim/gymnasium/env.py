"""One task as a gymnasium environment, in the caller's process."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vla_rl.config import schema
from vla_rl.config.parsing import validate
from vla_rl.errors import UserError, suggest
from vla_rl.sim.episode_runner import EpisodeRunner, step_info, step_reward
from vla_rl.sim.protocol import Ending, Episode, Suite, View
from vla_rl.sim.registry import find_suite, select_tasks
from vla_rl.sim.rendering.opengl import import_triton_first

_OPTIONS = ("init_state", "settle_steps", "reset_index")
_STATE_BOUND = 1e9  # gymnasium's checker warns of infinite bounds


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

    Further keyword arguments are the `env.*` keys of an installed simulator. `reset` takes the options `init_state`
    (default: draw one from the seed), `settle_steps` and `reset_index`.
    """
    loaded = load_suite(suite, assets, stepping, options)
    (task_number,) = select_tasks(loaded, [task])
    return TaskEnv(loaded, task_number, make_view(loaded, cameras, image_size), max_steps, render_mode)


def load_suite(name: str, assets: str | None, stepping: str, options: dict[str, Any]) -> Suite:
    """Load a suite, with its simulator's `env.*` keys given as arguments."""
    core_keys = options.keys() & schema.Env.model_fields.keys()
    if core_keys:
        raise UserError(f"{', '.join(sorted(core_keys))} is a key of recipes, and has no meaning here.")
    keys = {"assets": str(assets) if assets else None, "stepping": stepping, **options}
    return find_suite(name, validate(schema.Env, keys, name))


def make_view(suite: Suite, cameras: Sequence[str] | None, image_size: int) -> View:
    return View(suite.robot.cameras if cameras is None else tuple(cameras), image_size)


def make_spaces(suite: Suite, view: View) -> tuple[spaces.Dict, spaces.Box]:
    robot = suite.robot
    view.check(robot)
    images = spaces.Dict({camera: spaces.Box(0, 255, view.shape()[1:], np.uint8) for camera in view.cameras})
    state = spaces.Box(-_STATE_BOUND, _STATE_BOUND, (robot.state_size,), np.float64)
    actions = spaces.Box(np.array(robot.action_low, np.float32), np.array(robot.action_high, np.float32))
    return spaces.Dict({"images": images, "state": state}), actions


def plan_reset(suite: Suite, task: int, seed: int, max_steps: int | None, options: dict[str, Any] | None) -> Episode:
    options = {"settle_steps": suite.settle_steps} | {k: v for k, v in (options or {}).items() if v is not None}
    for key, value in options.items():
        if key not in _OPTIONS:
            raise UserError(f"reset has no option '{key}'. {suggest(key, _OPTIONS)}")
        if not isinstance(value, int | np.integer) or value < 0:
            raise UserError(f"The option {key} is {value!r}. It should be a whole number, 0 or more.")
    if suite.init_states is not None and options.get("init_state", 0) >= suite.init_states:
        raise UserError(f"{suite.name} has init states 0 to {suite.init_states - 1}, not {options['init_state']}.")
    return Episode(task, seed % 2**32, max_steps or suite.tasks[task].max_steps, **options)


def flags(ending: Ending | None) -> tuple[bool, bool]:
    """Terminated and truncated."""
    return (False, False) if ending is None else (ending.terminal, not ending.terminal)


class TaskEnv(gym.Env[dict[str, Any], np.ndarray]):
    """The reward is 1 on the step that reaches the goal, which ends the episode."""

    def __init__(self, suite: Suite, task: int, view: View, max_steps: int | None, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array") or (render_mode and not view.cameras):
            raise UserError("render_mode should be None, or 'rgb_array' with at least one camera.")
        self._suite, self._task, self._view, self._max_steps = suite, task, view, max_steps
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": suite.robot.control_hz}
        self.render_mode = render_mode
        self.observation_space, self.action_space = make_spaces(suite, view)
        import_triton_first()
        self._simulator = suite.open(view.cameras, view.size)
        self._play: EpisodeRunner | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**32)) if seed is None else seed
        self._play = EpisodeRunner(
            self._simulator, plan_reset(self._suite, self._task, seed, self._max_steps, options), self._suite.robot
        )
        return self._observe(), self._info()

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        play = self._playing()
        if np.shape(action) != self.action_space.shape:
            raise UserError(f"An action has the shape {self.action_space.shape}, not {np.shape(action)}.")
        play.step(np.asarray(action, np.float64))
        return self._observe(), step_reward(play.ending), *flags(play.ending), self._info()

    def snapshot(self) -> Any:
        """This moment, to `restore` in this environment any number of times."""
        play = self._playing()
        if not self._suite.capabilities.snapshot:
            raise UserError(f"{self._suite.name} cannot be snapshotted.")
        return copy.copy(play), play.world.snapshot()

    def restore(self, snapshot: Any) -> dict[str, Any]:
        """Returns the observation of that moment."""
        self._play = copy.copy(snapshot[0])
        self._playing().world.restore(snapshot[1])
        return self._observe()

    def render(self) -> Any:
        return self._playing().world.image(self._view.cameras[0]).copy() if self.render_mode else None

    def close(self) -> None:
        self._play = None
        self._simulator.close()

    def _playing(self) -> EpisodeRunner:
        if self._play is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._play

    def _observe(self) -> dict[str, Any]:
        world = self._playing().world
        return {"images": {camera: world.image(camera).copy() for camera in self._view.cameras}, "state": world.state()}

    def _info(self) -> dict[str, Any]:
        return {"instruction": self._suite.tasks[self._task].instruction, **step_info(self._playing().ending)}
