"""What `make_env` and `make_vector_env` share: their arguments, spaces, reset options and end flags."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vla_rl.config import schema
from vla_rl.config.limits import MAX_EPISODE_STEPS
from vla_rl.config.parsing import validate
from vla_rl.errors import UserError, suggest
from vla_rl.sim.protocol import Ending, Episode, Suite, View
from vla_rl.sim.registry import find_suite, split_suites
from vla_rl.sim.units import convert_actions

_RESET_OPTIONS = ("init_state", "settle_steps", "reset_index")
_STATE_BOUND = 1e9  # gymnasium's checker warns of infinite bounds


def load_suite(name: str, assets: str | None, stepping: str, max_steps: int | None, options: dict[str, Any]) -> Suite:
    """Load a suite, with its simulator's `env.*` keys given as arguments."""
    core_keys = options.keys() & schema.Env.model_fields.keys()
    if core_keys:
        raise UserError(f"{', '.join(sorted(core_keys))} is a key of recipes, and has no meaning here.")
    keys = {"assets": str(assets) if assets else None, "stepping": stepping, **options}
    if max_steps:  # it only lets the suite state any limit of its own, since nothing here is sized by it
        keys["max_steps"] = min(max_steps, MAX_EPISODE_STEPS)
    if len(split_suites(name)) > 1:
        raise UserError(f"'{name}' names several suites. Make an environment of each.")
    return find_suite(name, validate(schema.Env, keys, name))


def make_view(suite: Suite, cameras: Sequence[str] | None, image_size: int) -> View:
    """Return a view of the given cameras. None means all of the robot's."""
    if isinstance(cameras, str):
        cameras = [cameras]
    chosen = suite.robot.cameras if cameras is None else tuple(cameras)
    return View(chosen, image_size, keep_aspect=not suite.square_env_images)


def make_spaces(suite: Suite, view: View) -> tuple[spaces.Dict, spaces.Box]:
    """Return the observation space and the action space of one environment."""
    robot = suite.robot
    view.check(robot)
    image_shape = view.shape(robot)[1:]
    images = spaces.Dict({camera: spaces.Box(0, 255, image_shape, np.uint8) for camera in view.cameras})
    state = spaces.Box(-_STATE_BOUND, _STATE_BOUND, (robot.state_size,), np.float64)
    actions = spaces.Box(np.array(robot.action_low, np.float32), np.array(robot.action_high, np.float32))
    if suite.public_units == "unit_range":
        actions = spaces.Box(-1, 1, (robot.action_size,))
    return spaces.Dict({"images": images, "state": state} if view.cameras else {"state": state}), actions


class _StateOnly(dict[str, Any]):
    """An observation without cameras. gymnasium allows no empty space, yet `observation["images"]` is still {}."""

    def __missing__(self, key: str) -> dict[str, np.ndarray]:
        if key != "images":
            raise KeyError(key)
        return {}


def make_observation(images: dict[str, np.ndarray], state: np.ndarray) -> dict[str, Any]:
    return {"images": images, "state": state} if images else _StateOnly(state=state)


def to_robot_units(suite: Suite, actions: np.ndarray) -> np.ndarray:
    return convert_actions(actions, suite.public_units, "robot", suite.robot)


def make_info(instruction: str, env_reward: float, info: dict[str, Any]) -> dict[str, Any]:
    """Return the `info` of a step. Its reward is the success, so the environment's own goes here."""
    return info | {"instruction": instruction, "env_reward": env_reward}


def sample_seed(rng: np.random.Generator) -> int:
    """Return the seed of an episode whose reset was given none."""
    return int(rng.integers(2**32))


def make_episode(suite: Suite, task: int, seed: int, max_steps: int | None, options: dict[str, Any] | None) -> Episode:
    """Return the episode that a call of `reset` asks for. An option of None keeps its default."""
    settings: dict[str, Any] = {"settle_steps": suite.settle_steps}
    if options:
        settings |= {key: value for key, value in options.items() if value is not None}
    _check_reset_options(suite, settings)
    return Episode(task, seed % 2**32, max_steps or suite.tasks[task].max_steps, **settings)


def _check_reset_options(suite: Suite, options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key not in _RESET_OPTIONS:
            raise UserError(f"reset has no option '{key}'. {suggest(key, _RESET_OPTIONS)}")
        if not isinstance(value, int | np.integer) or value < 0:
            raise UserError(f"The option {key} is {value!r}. It should be a whole number, 0 or more.")
        if key != "init_state" and value > MAX_EPISODE_STEPS:
            raise UserError(f"The option {key} is {value}, above its limit of {MAX_EPISODE_STEPS:,}.")
    if suite.init_states is not None and options.get("init_state", 0) >= suite.init_states:
        raise UserError(f"{suite.name} has init states 0 to {suite.init_states - 1}, not {options['init_state']}.")


def is_terminated(ending: Ending | None) -> bool:
    return ending is not None and ending.terminal


def is_truncated(ending: Ending | None) -> bool:
    return ending is not None and not ending.terminal
