"""Episodes on a user's gymnasium environment. `docs/simulators.md` says how its spaces and flags are read."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from vla_rl.errors import UserError
from vla_rl.sim.protocol import Ending, Episode

GymEnv = gym.Env[Any, Any]

_EVALUATION_SEED_OFFSET = 2**32  # an episode's own seed is below this, so training never meets an evaluation start
_NO_SNAPSHOTS = "An imported environment cannot be snapshotted."


def extract_state(observation: Any) -> np.ndarray:
    """Return an observation's state as a vector, which is empty if the observation has only images."""
    values = observation.get("state", ()) if isinstance(observation, Mapping) else observation
    is_image = np.ndim(values) >= 3
    if is_image:
        return np.empty(0)
    return np.array(values, np.float64).ravel()


def _extract_image(observation: Any, camera: str) -> np.ndarray | None:
    if isinstance(observation, Mapping):
        return observation.get("images", {}).get(camera)
    is_image = np.ndim(observation) == 3
    return observation if is_image else None


class GymWorld:
    """One episode. Its actions are in [-1, 1], and are mapped onto the environment's bounds where those are finite."""

    def __init__(self, env: GymEnv, episode: Episode, image_size: int) -> None:
        self.env = env
        self._image_size = image_size
        seed = episode.seed if episode.init_state is None else _EVALUATION_SEED_OFFSET + episode.init_state
        self._observation, _ = env.reset(seed=seed)

        action_space: Any = env.action_space
        bounded = np.isfinite(action_space.low) & np.isfinite(action_space.high)
        self._low = np.where(bounded, action_space.low, -1)
        self._high = np.where(bounded, action_space.high, 1)

    def step(self, action: np.ndarray) -> Ending | None:
        scaled = self._low + (action.clip(-1, 1) + 1) / 2 * (self._high - self._low)
        env_action = scaled.astype(self.env.action_space.dtype)
        self._observation, reward, terminated, truncated, info = self.env.step(env_action)

        ended_with_reward = terminated and float(reward) > 0
        succeeded = info.get("success", info.get("is_success", ended_with_reward))
        if succeeded:
            return Ending.SUCCESS
        if terminated:
            return Ending.LOST
        if truncated:
            return Ending.TIME_LIMIT
        return None

    def state(self) -> np.ndarray:
        return extract_state(self._observation)

    def image(self, camera: str) -> np.ndarray:
        frame: Any = _extract_image(self._observation, camera)
        if frame is None and camera == "scene":
            frame = self.env.render()
        if frame is None:
            raise UserError(
                f"The environment gives no '{camera}' image. Use render_mode='rgb_array' and compact.cameras=[scene]."
            )
        resized = Image.fromarray(frame).resize((self._image_size, self._image_size), Image.Resampling.BILINEAR)
        return np.asarray(resized)

    def snapshot(self) -> Any:
        raise UserError(_NO_SNAPSHOTS)

    def restore(self, snapshot: Any) -> None:
        raise UserError(_NO_SNAPSHOTS)

    def expert_action(self) -> np.ndarray:
        """Return the action of the environment's own `expert_action()`, mapped into [-1, 1]."""
        env_expert = self.env.get_wrapper_attr("expert_action")
        env_action: np.ndarray = env_expert()
        return 2 * (env_action - self._low) / (self._high - self._low) - 1


class GymSimulator:
    """Each running episode has an environment of its own, which is reused once the episode is dropped."""

    def __init__(self, create_env: Callable[[int], GymEnv], image_size: int) -> None:
        """`create_env` takes the number of a task."""
        self._create_env = create_env
        self._image_size = image_size
        self._all_envs: list[GymEnv] = []
        self._idle_envs: defaultdict[int, list[GymEnv]] = defaultdict(list)  # by task

    def start(self, episode: Episode) -> GymWorld:
        idle_envs = self._idle_envs[episode.task]
        if idle_envs:
            env = idle_envs.pop()
        else:
            env = self._create_env(episode.task)
            self._all_envs.append(env)
        world = GymWorld(env, episode, self._image_size)
        weakref.finalize(world, idle_envs.append, env)
        return world

    def close(self) -> None:
        while self._all_envs:
            self._all_envs.pop().close()
