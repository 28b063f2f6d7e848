"""One small environment, and batches of it in every style. Tests load these as `gym:FILE:name`."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from examples.reach import Reach

MAX_STEPS = 7
SUCCESS, LOST, TRUNCATED, SUCCESS_WITHOUT_END, NEVER = range(5)


class Countdown(gym.Env):
    """Ends in a way, and at a step, that its seed decides. Its state, image and reward depend on all its actions."""

    max_steps = MAX_STEPS
    action_space = spaces.Box(-2, 2, (2,))
    observation_space = spaces.Dict(
        {"state": spaces.Box(-99, 99, (3,)), "pixels": spaces.Dict({"top": spaces.Box(0, 255, (8, 8, 3), np.uint8)})}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kind = int(self.np_random.integers(5))
        self.length = int(self.np_random.integers(1, MAX_STEPS + 1))
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.steps = 0
        return self.observe(), {"instruction": f"wait {self.length}", "steps": 0}

    def step(self, action):
        self.position = self.position + action
        self.steps += 1
        kind = self.kind if self.steps == self.length else NEVER
        info = {"success": kind in (SUCCESS, SUCCESS_WITHOUT_END), "steps": self.steps}
        if self.steps == 2:
            info["instruction"] = "hurry"
        return self.observe(), float(self.position[0]), kind in (SUCCESS, LOST), kind == TRUNCATED, info

    def observe(self):
        image = np.full((8, 8, 3), int(self.position[1] * 20) % 256, np.uint8)
        return {"state": np.append(self.position, np.float32(self.steps)), "pixels": {"top": image}}

    def render(self):
        return 255 - self.observe()["pixels"]["top"]


def listed(num_envs=3, mode="NextStep", processes=False):
    vector_class = AsyncVectorEnv if processes else SyncVectorEnv
    return vector_class([Countdown] * num_envs, autoreset_mode=mode, copy=False)


def wrapped(num_envs=3, mode="NextStep"):
    return gym.wrappers.vector.RecordEpisodeStatistics(listed(num_envs, mode))


def with_listed_info():
    return gym.wrappers.vector.DictInfoToList(listed())


class NestedState(Countdown):
    """Its state's parts are not in the alphabetical order that its space gives them."""

    observation_space = spaces.Dict(
        {"state": spaces.Dict({"position": spaces.Box(-99, 99, (2,)), "clock": spaces.Box(-99, 99, (1,))})}
    )

    def observe(self):
        return {"state": {"position": self.position, "clock": np.float32([self.steps])}}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def nested(processes=False):
    vector_class = AsyncVectorEnv if processes else SyncVectorEnv
    return vector_class([NestedState] * 2)


class OnTensors(VectorEnv):
    """Behaves as simulators on a GPU do: it takes only tensors, and overwrites the ones that it has returned."""

    max_steps = MAX_STEPS
    single_action_space = Countdown.action_space

    def __init__(self, num_envs=3, mode="NextStep", partial_resets=False, seed_per_env=True, final_key="final_obs"):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": mode, "partial_resets": partial_resets, "seed_per_env": seed_per_env}
        self.final_key = final_key
        self.envs = [Countdown() for _ in range(num_envs)]
        self.done = np.zeros(num_envs, bool)
        self.buffers = {}

    def reset(self, *, seed=None, options=None):
        assert self.metadata["partial_resets"] or not options
        assert self.metadata["seed_per_env"] or not isinstance(seed, list)
        mask = options["reset_mask"] if options else np.ones(self.num_envs, bool)
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed or [None] * self.num_envs
        for index in np.flatnonzero(mask):
            self.envs[index].reset(seed=seeds[index])
        self.done[mask] = False
        return self.observe("now"), {"steps": self.count_steps("now")}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.dtype == torch.float32
        with torch._C.DisableTorchFunction():  # what the simulator does itself is not the pool's traffic
            return self.simulate(actions.numpy())

    def simulate(self, actions):
        mode = AutoresetMode(self.metadata["autoreset_mode"])
        rows = []
        for env, action, done in zip(self.envs, actions, self.done, strict=True):
            if done and mode is AutoresetMode.NEXT_STEP:
                env.reset()
                rows.append((np.nan, False, False, False))
            else:
                _, reward, terminated, truncated, info = env.step(action)
                rows.append((reward, terminated, truncated, info["success"]))
        rewards, terminated, truncated, success = map(self.store, "abcd", zip(*rows, strict=True))
        self.done = (terminated | truncated).numpy()

        info = {"success": success, "steps": self.count_steps("now")}
        if mode is AutoresetMode.SAME_STEP and self.done.any():
            final_info = {"success": success, "steps": self.count_steps("final")}
            info = {self.final_key: self.observe("final"), "final_info": final_info}
            for index in np.flatnonzero(self.done):
                self.envs[index].reset()
            info |= {"success": success & ~torch.from_numpy(self.done), "steps": self.count_steps("now")}
        return self.observe("now"), rewards, terminated, truncated, info

    def observe(self, name):
        rows = [env.observe() for env in self.envs]
        state = self.store(f"{name} state", [row["state"] for row in rows])
        return {"state": state, "pixels": {"top": self.store(f"{name} top", [row["pixels"]["top"] for row in rows])}}

    def count_steps(self, name):
        return self.store(f"{name} steps", [env.steps for env in self.envs])

    def store(self, name, rows):
        values = torch.from_numpy(np.array(rows))
        return self.buffers.setdefault(name, values).copy_(values)


def reach(task, num_envs):
    return SyncVectorEnv([partial(Reach, task)] * num_envs)


reach.tasks = Reach.tasks
