"""Episodes on a user's gymnasium environment."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.checks import TruncationWatch, naming_env, read_expert_action, read_reward
from vla_rl.sim.gymnasium.conventions import fit_actions
from vla_rl.sim.gymnasium.declarations import step_limit
from vla_rl.sim.gymnasium.instructions import InstructionTracker
from vla_rl.sim.gymnasium.observations import ObservationReader, flatten, plain_info, to_rgb
from vla_rl.sim.gymnasium.outcomes import SuccessReader, unpack_reset, unpack_step
from vla_rl.sim.gymnasium.seeds import start_seed
from vla_rl.sim.gymnasium.time_limits import TimeLimits
from vla_rl.sim.protocol import Ending, Episode, Feedback, World

GymEnv = gym.Env[Any, Any]


class _Instance(NamedTuple):
    """An environment, and the limits that it was made with."""

    env: GymEnv
    stated_limit: int
    time_limits: TimeLimits


class GymWorld(World):
    """One episode of the environment called `name`. Actions are clipped to its bounds."""

    def __init__(
        self,
        name: str,
        instance: _Instance,
        seed: int,
        max_steps: int,
        reader: ObservationReader,
        success: SuccessReader,
        truncations: TruncationWatch,
    ) -> None:
        self.env = instance.env
        self._name = name
        self._reader = reader
        self._success = success
        self._truncations = truncations
        self._instructions = InstructionTracker(reader.instruction_source)
        self._stated_limit = instance.stated_limit
        self._max_steps = max_steps
        self._steps = 0
        self._reward = 0.0
        self._was_rewarded = False
        instance.time_limits.allow(max_steps)
        with naming_env(name):
            self._observation, self._info = unpack_reset(self.env.reset(seed=seed))

    def step(self, action: np.ndarray) -> Ending | None:
        with naming_env(self._name):
            result = self.env.step(fit_actions(action, self.env.action_space))
            self._observation, reward, terminated, truncated, self._info = unpack_step(result)
            self._reward = read_reward(reward)
            ending = self._success.read_ending(self._reward, terminated, truncated, self._info, self._was_rewarded)
        self._was_rewarded |= self._reward > 0
        self._steps += 1
        if ending or self._steps == self._max_steps:
            self._success.note_episode_end()
            self._truncations.note_end(ending, self._steps, self._max_steps, self._stated_limit)
        return ending

    def state(self) -> np.ndarray:
        with naming_env(self._name):
            return self._reader.state(self._observation)

    def image(self, camera: str) -> np.ndarray:
        with naming_env(self._name):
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
        with naming_env(self._name):
            instruction = self._instructions.read(flatten(self._observation), self._info)
        return Feedback(self._reward, plain_info(self._info), instruction)

    def expert_action(self) -> np.ndarray:
        """Return the action of the environment's own `expert_action()`."""
        env_expert = self.env.get_wrapper_attr("expert_action")
        space: Any = self.env.action_space
        with naming_env(self._name):
            return read_expert_action(env_expert(), len(space.low))


class GymSimulator:
    """Each running episode has an environment of its own, which is reused once the episode is dropped."""

    def __init__(
        self,
        name: str,
        create_env: Callable[[int], GymEnv],
        reader: ObservationReader,
        success: SuccessReader,
        large_seeds: bool,
    ) -> None:
        """`create_env` takes the number of a task."""
        self._name = name
        self._create_env = create_env
        self._reader = reader
        self._success = success
        self._large_seeds = large_seeds
        self._truncations = TruncationWatch()
        self._all_envs: list[GymEnv] = []
        self._idle_envs: defaultdict[int, list[_Instance]] = defaultdict(list)  # by task

    def start(self, episode: Episode) -> GymWorld:
        idle_envs = self._idle_envs[episode.task]
        if idle_envs:
            instance = idle_envs.pop()
        else:
            env = self._create_env(episode.task)
            self._all_envs.append(env)
            instance = _Instance(env, step_limit(env), TimeLimits(env))
        seed = start_seed(episode, self._large_seeds)
        max_steps = episode.settle_steps + episode.max_steps
        world = GymWorld(self._name, instance, seed, max_steps, self._reader, self._success, self._truncations)
        weakref.finalize(world, idle_envs.append, instance)
        return world

    def close(self) -> None:
        while self._all_envs:
            with naming_env(self._name):
                self._all_envs.pop().close()
