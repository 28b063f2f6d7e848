"""Any gymnasium environment as a suite: `gym:Id`, `gym:module:name` or `gym:file.py:name`.

`docs/simulators.md` says how its spaces and flags are read, and `examples/reach.py` is a worked example.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from vla_rl.errors import UserError
from vla_rl.plugins import import_user_module
from vla_rl.sim.protocol import Capabilities, Ending, Episode, Expert, Simulator, Suite, Task
from vla_rl.sim.rendering.opengl import import_triton_first
from vla_rl.sim.robot import RobotSpec, assumed_robot

PREFIX = "gym:"
_DEFAULT_STEPS = 200


def full_name(typed: str) -> str:
    """With a file's path made absolute."""
    home, _, name = typed.removeprefix(PREFIX).rpartition(":")
    return f"{PREFIX}{Path(home).expanduser().resolve()}:{name}" if home.endswith(".py") else typed


@cache
def _factory(suite: str) -> Callable[..., gym.Env[Any, Any]]:
    target = suite.removeprefix(PREFIX)
    home, _, name = target.rpartition(":")
    names = vars(import_user_module(home)) if home else {}
    return names.get(name) or partial(gym.make, name, render_mode="rgb_array")


def _make(suite: str, task: str) -> gym.Env[Any, Any]:
    factory = _factory(suite)
    return factory(task) if hasattr(factory, "tasks") else factory()


def _state(observation: Any) -> np.ndarray:
    values = observation.get("state", ()) if isinstance(observation, Mapping) else observation
    return np.array(values if np.ndim(values) < 3 else (), np.float64).ravel()


class GymWorld:
    def __init__(self, env: gym.Env[Any, Any], episode: Episode, size: int) -> None:
        self.env, self._size = env, size
        # Drawn seeds are below 2**32, so evaluation starts are never drawn.
        self._observation, _ = env.reset(
            seed=episode.seed if episode.init_state is None else 2**32 + episode.init_state
        )
        box: Any = env.action_space
        bounded = np.isfinite(box.low) & np.isfinite(box.high)
        self._low, self._high = np.where(bounded, box.low, -1), np.where(bounded, box.high, 1)

    def step(self, action: np.ndarray) -> Ending | None:
        scaled = self._low + (action.clip(-1, 1) + 1) / 2 * (self._high - self._low)
        self._observation, reward, terminated, truncated, info = self.env.step(
            scaled.astype(self.env.action_space.dtype)
        )
        if info.get("success", info.get("is_success", terminated and float(reward) > 0)):
            return Ending.SUCCESS
        return Ending.LOST if terminated else Ending.TIME_LIMIT if truncated else None

    def state(self) -> np.ndarray:
        return _state(self._observation)

    def image(self, camera: str) -> np.ndarray:
        seen = self._observation
        frame: Any = (
            seen.get("images", {}).get(camera) if isinstance(seen, Mapping) else seen if np.ndim(seen) == 3 else None
        )
        if frame is None and camera == "scene":
            frame = self.env.render()
        if frame is None:
            raise UserError(
                f"The environment gives no '{camera}' image. Use render_mode='rgb_array' and compact.cameras=[scene]."
            )
        return np.asarray(Image.fromarray(frame).resize((self._size, self._size), Image.Resampling.BILINEAR))

    def snapshot(self) -> Any:
        raise UserError("An imported environment cannot be snapshotted.")

    def restore(self, snapshot: Any) -> None:
        self.snapshot()

    def expert_action(self) -> np.ndarray:
        action: np.ndarray = self.env.get_wrapper_attr("expert_action")()
        return 2 * (action - self._low) / (self._high - self._low) - 1


class GymSimulator:
    """Each running episode has an environment of its own, which is reused once the episode is dropped."""

    def __init__(self, suite: "GymSuite", size: int) -> None:
        self._suite, self._size = suite, size
        self._made: list[gym.Env[Any, Any]] = []
        self._idle: list[list[gym.Env[Any, Any]]] = [[] for _ in suite.tasks]

    def start(self, episode: Episode) -> GymWorld:
        idle = self._idle[episode.task]
        if not idle:
            idle.append(_make(self._suite.name, self._suite.tasks[episode.task].name))
            self._made.append(idle[0])
        world = GymWorld(idle.pop(), episode, self._size)
        weakref.finalize(world, idle.append, world.env)
        return world

    def close(self) -> None:
        while self._made:
            self._made.pop().close()


@dataclass(frozen=True)
class GymSuite(Suite):
    name: str
    tasks: tuple[Task, ...]
    has_expert: bool
    robot: RobotSpec

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(snapshot=False, expert=self.has_expert)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        return GymSimulator(self, image_size)

    def expert(self) -> Expert:
        self.require_expert()
        return GymWorld.expert_action


def load_suite(name: str) -> GymSuite:
    import_triton_first()  # the environment may load Mesa into this process
    try:
        named: dict[str, str] | None = getattr(_factory(name), "tasks", None)
        env = _make(name, next(iter(named or [""])))
    except (ImportError, OSError, gym.error.Error) as error:
        raise UserError(f"{name} cannot be made: {error}. Write gym:Id, gym:module:name or gym:file.py:name.") from None
    with closing(env):
        if not isinstance(env.action_space, gym.spaces.Box) or len(env.action_space.shape) != 1:
            raise UserError(f"{name} has the action space {env.action_space}. It should be a Box with one axis.")
        observation, info = env.reset(seed=0)
        short = name.rpartition(":")[2]
        steps = (env.spec and env.spec.max_episode_steps) or getattr(env.unwrapped, "max_steps", _DEFAULT_STEPS)
        tasks = tuple(
            Task(task, text, steps) for task, text in (named or {short: info.get("instruction", short)}).items()
        )
        robot = assumed_robot(env.action_space.shape[0], len(_state(observation)))
        return GymSuite(name, tasks, env.has_wrapper_attr("expert_action"), robot)
