"""Episodes on a user's gymnasium environment."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.gymnasium.conventions import read_ending
from vla_rl.sim.gymnasium.observations import ObservationReader, plain_info, to_rgb
from vla_rl.sim.gymnasium.seeds import start_seed
from vla_rl.sim.protocol import Ending, Episode, Feedback, World

GymEnv = gym.Env[Any, Any]


def reset_env(env: GymEnv, seed: int) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError("The environment's reset should return (observation, info), as gymnasium's do, and not gym's.")
    return result


class GymWorld(World):
    """One episode. Actions are clipped to the environment's bounds."""

    def __init__(self, env: GymEnv, seed: int, reader: ObservationReader) -> None:
        self.env = env
        self._reader = reader
        self._observation, self._info = reset_env(env, seed)
        self._reward = 0.0

    def step(self, action: np.ndarray) -> Ending | None:
        space: Any = self.env.action_space
        result = self.env.step(action.clip(space.low, space.high).astype(space.dtype))
        if len(result) != 5:
            raise UserError("The environment's step should return (observation, reward, terminated, truncated, info).")
        self._observation, reward, terminated, truncated, self._info = result
        self._reward = 0.0 if reward is None else float(np.asarray(reward).item())
        return read_ending(self._reward, terminated, truncated, self._info)

    def state(self) -> np.ndarray:
        return self._reader.state(self._observation)

    def image(self, camera: str) -> np.ndarray:
        if camera in self._reader.image_keys:
            return self._reader.image(self._observation, camera)
        frame: Any = self.env.render()
        if frame is None:
            raise UserError(
                f"The camera '{camera}' is the environment's render(), which gave nothing. "
                "Choose other cameras, or add env.arguments.render_mode=rgb_array."
            )
        return to_rgb(frame, "render()")

    def feedback(self) -> Feedback:
        instruction = self._reader.instruction(self._observation, self._info)
        return Feedback(self._reward, plain_info(self._info), instruction)

    def expert_action(self) -> np.ndarray:
        """Return the action of the environment's own `expert_action()`."""
        env_expert = self.env.get_wrapper_attr("expert_action")
        return np.array(env_expert(), np.float64)


class GymSimulator:
    """Each running episode has an environment of its own, which is reused once the episode is dropped."""

    def __init__(self, create_env: Callable[[int], GymEnv], reader: ObservationReader, large_seeds: bool) -> None:
        """`create_env` takes the number of a task."""
        self._create_env = create_env
        self._reader = reader
        self._large_seeds = large_seeds
        self._all_envs: list[GymEnv] = []
        self._idle_envs: defaultdict[int, list[GymEnv]] = defaultdict(list)  # by task

    def start(self, episode: Episode) -> GymWorld:
        idle_envs = self._idle_envs[episode.task]
        if idle_envs:
            env = idle_envs.pop()
        else:
            env = self._create_env(episode.task)
            self._all_envs.append(env)
        world = GymWorld(env, start_seed(episode, self._large_seeds), self._reader)
        weakref.finalize(world, idle_envs.append, env)
        return world

    def close(self) -> None:
        while self._all_envs:
            self._all_envs.pop().close()
