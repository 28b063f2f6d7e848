"""Environments for a client to lend. Each logs what is done to it, a JSON line a call, in the file `ROBOT_LOG`."""

import ctypes
import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np


def log(*event):
    if "ROBOT_LOG" in os.environ:
        with Path(os.environ["ROBOT_LOG"]).open("a") as file:
            file.write(json.dumps(event) + "\n")


class Dial(gym.Env):
    """Turn two joints, in radians, until the first passes a mark. The instruction changes on the way."""

    tasks = {"up": "go right", "down": "go left"}  # noqa: RUF012
    max_steps = 7
    metadata = {"render_fps": 10.0}  # noqa: RUF012
    action_space = gym.spaces.Box(np.float32([-0.5, 0]), np.float32([0.5, 2]))
    # A declared space sorts its keys, and the observations below do not.
    observation_space = gym.spaces.Dict(
        {
            "pixels": gym.spaces.Dict({"top": gym.spaces.Box(0, 255, (18, 24, 3), np.uint8)}),
            "state": gym.spaces.Dict({"joints": gym.spaces.Box(-9, 9, (2,)), "count": gym.spaces.Box(0, 99, (1,))}),
        }
    )

    def __init__(self, task):
        self.sign = 1 if task == "up" else -1
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        log("reset", seed)
        self.episodes += 1
        self.steps = 0
        self.joints = self.np_random.uniform(-0.3, 0.3, 2).astype(np.float32)
        return self.observe(), {"driver": object()}

    def step(self, action):
        log("step", action.tolist())
        self.steps += 1
        self.joints = self.joints + action
        progress = self.sign * self.joints[0]
        info = {"success": progress > 0.4, "progress": progress, "joints": self.joints}
        if self.steps == 3:
            info["instruction"] = "right left"
        return self.observe(), progress, bool(progress < -0.7), False, info

    def observe(self):
        top = np.full((18, 24, 3), 30 * self.steps, np.uint8)
        top[:4] = np.clip(128 + 100 * self.joints[0], 0, 255)
        return {"pixels": {"top": top}, "state": {"joints": self.joints, "count": np.float32([self.steps])}}

    def render(self):
        return self.observe()["pixels"]["top"][::-1, :20]

    def expert_action(self):
        return np.array([0.15 * self.sign, 1.0])


class Aborted(Dial):
    """A person stops every episode whose number is in `ROBOT_ABORTS`: an odd one at its reset, others at once."""

    def is_aborted(self):
        return self.episodes in json.loads(os.environ["ROBOT_ABORTS"])

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        return observation, info | {"abort": self.is_aborted() and self.episodes % 2 == 1}

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"abort": self.is_aborted()}


class Endless(Dial):
    def step(self, action):
        observation, *_ = super().step(action)
        return observation, 0.0, False, False, {}


class Interrupted(Endless):
    """Ctrl-C is pressed during the second step of its second episode."""

    def __init__(self, task):
        super().__init__(task)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore the signal

    def step(self, action):
        if (self.episodes, self.steps) == (2, 1):
            os.kill(os.getpid(), signal.SIGINT)
        return super().step(action)


class Stuck(Dial):
    """Its reset holds Python's lock, as a driver may, for longer than a websocket's usual 20 + 20 s."""

    def reset(self, **arguments):
        ctypes.PyDLL(None).sleep(45)
        return super().reset(**arguments)


class Spaceless(Dial):
    observation_space = None


class Killed(gym.Wrapper):
    """Its process is killed in the third step of the episode `ROBOT_DIES_IN`."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        self.steps = 0
        return super().reset(**arguments)

    def step(self, action):
        self.steps += 1
        if (str(self.episodes), self.steps) == (os.environ.get("ROBOT_DIES_IN"), 3):
            log("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Logged(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        log("reset", seed)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        log("step", action.tolist())
        return super().step(action)


def tabletop():
    import vla_rl

    return Killed(Logged(vla_rl.make_env("tabletop", image_size=32, max_steps=10)))
