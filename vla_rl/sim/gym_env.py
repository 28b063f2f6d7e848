"""One task as a gymnasium environment, in the caller's process."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vla_rl.errors import UserError, suggest
from vla_rl.sim.protocol import CAMERAS, CONTROL_HZ, Ending, Episode, Playthrough, Suite, View
from vla_rl.sim.rendering import import_triton_first
from vla_rl.sim.suites import find_suite, select_tasks

_OPTIONS = ("init_state", "settle_steps", "reset_index")
_STATE_BOUND = 1e9  # gymnasium's checker warns of infinite bounds


def make_env(
    suite: str,
    task: int | str = 0,
    image_size: int = 256,
    cameras: Sequence[str] = CAMERAS,
    max_steps: int | None = None,
    assets: str | None = None,
    render_mode: str | None = None,
    stepping: str = "compiled",
) -> "TaskEnv":
    """`reset` takes the options `init_state` (default: draw one from the seed), `settle_steps` and `reset_index`."""
    found = find_suite(suite, assets, stepping)
    return TaskEnv(found, select_tasks(found, [task])[0], View(tuple(cameras), image_size), max_steps, render_mode)


def make_spaces(suite: Suite, view: View) -> tuple[spaces.Dict, spaces.Box]:
    view.check()
    images = spaces.Dict({camera: spaces.Box(0, 255, view.shape()[1:], np.uint8) for camera in view.cameras})
    state = spaces.Box(-_STATE_BOUND, _STATE_BOUND, (suite.state_size,), np.float64)
    return spaces.Dict({"images": images, "state": state}), spaces.Box(-1, 1, (suite.action_size,), np.float32)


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


def make_info(suite: Suite, task: int, ending: Ending | None) -> dict[str, Any]:
    return {
        "instruction": suite.tasks[task].instruction,
        "success": ending is Ending.SUCCESS,
        "fault": ending is Ending.FAULT,
    }


class TaskEnv(gym.Env[dict[str, Any], np.ndarray]):
    """The reward is 1 on the step that reaches the goal, which ends the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": CONTROL_HZ}  # noqa: RUF012

    def __init__(self, suite: Suite, task: int, view: View, max_steps: int | None, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array") or (render_mode and not view.cameras):
            raise UserError("render_mode should be None, or 'rgb_array' with at least one camera.")
        self._suite, self._task, self._view, self._max_steps = suite, task, view, max_steps
        self.render_mode = render_mode
        self.observation_space, self.action_space = make_spaces(suite, view)
        import_triton_first()
        self._simulator = suite.open(view.cameras, view.size)
        self._play: Playthrough | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**32)) if seed is None else seed
        self._play = Playthrough(self._simulator, plan_reset(self._suite, self._task, seed, self._max_steps, options))
        return self._observe(), self._info()

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        play = self._playing()
        if np.shape(action) != self.action_space.shape:
            raise UserError(f"An action has the shape {self.action_space.shape}, not {np.shape(action)}.")
        play.step(np.asarray(action, np.float64))
        return self._observe(), float(play.success), *flags(play.ending), self._info()

    def snapshot(self) -> Any:
        """This moment, to `restore` in this environment any number of times."""
        play = self._playing()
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

    def _playing(self) -> Playthrough:
        if self._play is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._play

    def _observe(self) -> dict[str, Any]:
        world = self._playing().world
        return {"images": {camera: world.image(camera).copy() for camera in self._view.cameras}, "state": world.state()}

    def _info(self) -> dict[str, Any]:
        return make_info(self._suite, self._task, self._playing().ending)
