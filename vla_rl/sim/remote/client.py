"""Lend a gymnasium environment, such as a real robot, to a vla-rl command that runs with env.suite=remote.

    python client.py robot.py:Robot ws://trainer:8100

This file stands alone: copy it to the robot's computer. It needs numpy, gymnasium, msgpack and websockets 15 or later.
The API key is read from VLA_RL_API_KEY.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus, InvalidURI
from websockets.sync import client as websocket_client

PROTOCOL = 1
_DEFAULT_MAX_STEPS = 200
_MOST_STEPS = 1_000_000
_STEP_LIMIT_ATTRIBUTES = ("max_steps", "max_episode_steps", "_max_episode_steps", "max_path_length")
_SUCCESS_KEYS = ("success", "is_success.task", "is_success")
_RETRY_S = 0.5
_UNREACHABLE_MS = 30_000  # how long the trainer's machine may leave data unacknowledged


class ClientError(ValueError):
    """Bad input, or the trainer's refusal. Connecting again would not help."""


def connect(
    env: gym.Env | Callable[..., gym.Env],
    url: str,
    *,
    instruction: str | None = None,
    ask: bool = False,
    api_key: str | None = None,
) -> None:
    """Play the episodes that trainers at `url` ask for, until Ctrl-C. While there is no trainer, wait for one.

    `env` is an environment, or a class or function that makes one. If that has `tasks`, a dict from names to
    instructions, it is called with a name. `instruction` is that of an environment without `tasks`.
    With `ask`, a person labels each episode at the terminal.
    """
    robot = _Robot(env, instruction, ask)
    try:
        hello = robot.describe()
        while True:
            with suppress(ConnectionClosed), ExitStack() as cleanup:
                connection = _wait_for_trainer(url, api_key or os.environ.get("VLA_RL_API_KEY"), cleanup)
                _answer_requests(connection, robot, hello)
            robot.is_playing = False
            _say("The trainer has gone.")
            time.sleep(_RETRY_S)
    finally:
        robot.close()


class _Robot:
    """The environment and its episode. It moves only on request, and at most one environment exists at a time."""

    def __init__(self, source: Any, instruction: str | None, ask: bool) -> None:
        self.is_playing = False
        self._ask = ask
        self._is_stopped = False  # by Ctrl-C
        self._unused_reset: tuple[Any, dict[str, Any]] | None = None
        self._create_env = None if isinstance(source, gym.Env) else source

        tasks = getattr(source, "tasks", None)
        if isinstance(tasks, property) or callable(tasks):
            tasks = None
        if tasks and self._create_env is None and not instruction:
            raise ClientError("This environment has several tasks. Pass its class, or give this one's instruction.")
        if tasks and self._create_env is not None:
            if instruction:
                raise ClientError("This environment's `tasks` give its instructions. Leave the instruction out.")
            self._tasks = dict(tasks) if isinstance(tasks, Mapping) else {name: name for name in tasks}
            self._task = next(iter(tasks))
            self._env = source(self._task)
        else:
            self._env = source if self._create_env is None else source()
            if not isinstance(self._env, gym.Env):
                raise ClientError(f"{self._env!r:.60} is not a gymnasium.Env.")
            spec = self._env.spec
            self._task = spec.id if spec else type(self._env.unwrapped).__name__
            self._tasks = {self._task: instruction or self._task}
            own_tasks = inspect.getattr_static(self._env.unwrapped, "tasks", None)
            if isinstance(own_tasks, (Mapping, list, tuple)) and own_tasks and not instruction:
                _say(f"warning: {self._task} is one task, and its `tasks` are not read. Name a class that has them.")
        self._time_limits = _time_limits(self._env)

    def describe(self) -> dict[str, Any]:
        """Describe it by its spaces. Without an observation space, reset it, and keep that for the first episode."""
        env = self._env
        parameters = inspect.signature(env.reset).parameters
        if "seed" not in parameters and not any(other.kind is other.VAR_KEYWORD for other in parameters.values()):
            raise ClientError("reset should take a `seed`, as gymnasium's do, and not gym's.")
        if not isinstance(env.action_space, gym.spaces.Box) or len(env.action_space.shape) != 1:
            raise ClientError(f"The action space is {env.action_space}. It should be a Box with one axis.")
        if getattr(env, "observation_space", None) is None:
            self._unused_reset = self._reset_env([0])  # seeded, so that evaluations still pair
            example, _ = self._unused_reset
        else:
            example = _example(env.observation_space)
        stacks = [layer for layer in _layers(env) if isinstance(layer, gym.wrappers.FrameStackObservation)]
        return {
            "protocol": PROTOCOL,
            "tasks": self._tasks,
            "max_steps": _step_limit(env),
            "action_low": env.action_space.low.tolist(),
            "action_high": env.action_space.high.tolist(),
            "render_fps": _rate(env),
            "renders": _renders(env),
            "has_expert": env.has_wrapper_attr("expert_action"),
            "stack_size": int(stacks[0].stack_size) if stacks else 1,
            "observation": _plain(example),
        }

    def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        self.is_playing = False
        if request["task"] != self._task:
            if request["task"] not in self._tasks or self._create_env is None:
                raise ClientError(f"The trainer asked for the unknown task {request['task']!r}.")
            self._env.close()
            self._task = request["task"]
            self._env = self._create_env(self._task)
            self._time_limits = _time_limits(self._env)
            self._unused_reset = None
        self._allow_steps(request["max_steps"])
        self._observation, self._info = self._unused_reset or self._reset_env(request["seeds"])
        self._unused_reset = None
        self._request = request
        self._steps_left = request["max_steps"]
        self._is_stopped = False
        self.is_playing = True
        return self._reply([], terminated=False, truncated=False)

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """Apply a chunk's actions, until the episode ends."""
        space = self._env.action_space
        actions = np.array(request["actions"], np.float64)
        if not self.is_playing or actions.shape[1:] != space.shape or not np.isfinite(actions).all():
            raise ClientError("The trainer sent actions that this robot cannot take.")

        rewards = []
        texts = []  # any step may give a new instruction, and only the last one's observation is sent
        terminated = truncated = is_over = False
        for action in actions:
            if is_over or self._is_stopped:
                break
            rounded = action if space.dtype.kind == "f" else action.round()
            result = self._env.step(rounded.clip(space.low, space.high).astype(space.dtype))
            if not (isinstance(result, (tuple, list)) and len(result) == 5 and isinstance(result[4], Mapping)):
                raise ClientError("step should return (observation, reward, terminated, truncated, info).")
            self._observation, reward, terminated, truncated, self._info = result
            rewards.append(0.0 if reward is None else _scalar(reward))
            texts.append({"observation": _texts(self._observation), "info": _texts(self._info)})
            self._steps_left -= 1
            flags = (terminated, truncated, self._stated_success(), self._info.get("abort"))
            is_over = any(_scalar(flag) not in (None, 0) for flag in flags) or self._steps_left == 0

        self.is_playing = not (is_over or self._is_stopped)
        reply = self._reply(rewards, _plain(terminated), _plain(truncated))
        reply["texts"] = texts
        if self._ask and not self.is_playing and not self._info.get("abort"):
            reply["info"].update(_ask_for_label(self._request.get("success_key") or "success"))
            ran_out_of_time = truncated or self._steps_left == 0
            reply["terminated"] = bool(terminated or not ran_out_of_time)
        return reply

    @contextmanager
    def handling_ctrl_c(self) -> Iterator[None]:
        """With `ask`, let Ctrl-C end an episode before its next action. At any other time, it quits."""

        def stop_episode(*_: Any) -> None:
            if self._is_stopped or not self.is_playing:
                raise KeyboardInterrupt
            self._is_stopped = True

        previous_handler = None
        if self._ask:
            with suppress(ValueError):  # only the main thread gets signals
                previous_handler = signal.signal(signal.SIGINT, stop_episode)
        try:
            yield
        finally:
            if previous_handler is not None:
                signal.signal(signal.SIGINT, previous_handler)

    def close(self) -> None:
        """An environment that the caller made is the caller's to close."""
        self._allow_steps(0)
        if self._create_env is not None:
            self._env.close()

    def _allow_steps(self, steps: int) -> None:
        """Keep each TimeLimit from ending an episode before `steps`, unless that is the outermost one's own limit."""
        is_as_stated = bool(self._time_limits) and self._time_limits[0][1] == steps
        for wrapper, own_limit in self._time_limits:
            wrapper._max_episode_steps = own_limit if is_as_stated else max(own_limit, steps)

    def _stated_success(self) -> Any:
        named_key = self._request.get("success_key")
        values = [_find_entry(self._info, key) for key in ([named_key] if named_key else _SUCCESS_KEYS)]
        return next((value for value in values if value is not None), None)

    def _reset_env(self, seeds: list[Any]) -> tuple[Any, dict[str, Any]]:
        try:
            result = self._env.reset(seed=seeds[0])
        except (ValueError, OverflowError, TypeError, AssertionError):
            if len(seeds) == 1:
                raise
            result = self._env.reset(seed=seeds[1])  # it has 32 bits, for NumPy's RandomState
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], (dict, type(None)))):
            raise ClientError("reset should return (observation, info), as gymnasium's do, and not gym's.")
        return result[0], result[1] or {}

    def _reply(self, rewards: list[Any], terminated: Any, truncated: Any) -> dict[str, Any]:
        reply = {
            "observation": _plain(self._observation),
            "info": _plain(self._info),
            "rewards": rewards,
            "terminated": terminated,
            "truncated": truncated,
        }
        if self._request["render"]:
            reply["render"] = _plain(self._env.render())
        if self._request["expert"] and self.is_playing:
            expert = self._env.get_wrapper_attr("expert_action")
            reply["expert_action"] = np.array(_plain(expert()), np.float64).ravel().tolist()
        return reply


def _ask_for_label(success_key: str) -> dict[str, bool]:
    labels = {"s": {success_key: True}, "f": {success_key: False}, "a": {"abort": True}}
    while True:
        try:
            answer = input("The episode is over. [s]uccess, [f]ailure or [a]bort? ")
        except EOFError:
            raise ClientError("Asking for labels needs a terminal.") from None
        letter = answer.strip().lower()[:1]
        if letter in labels:
            return labels[letter]


# The connection.


def _wait_for_trainer(url: str, api_key: str | None, cleanup: ExitStack) -> websocket_client.ClientConnection:
    """Pings have no deadline, since a trainer may be busy. They still find a machine that is gone, through TCP."""
    headers = {"Authorization": f"Api-Key {api_key}"} if api_key else {}
    _say(f"Waiting for a trainer at {url}")
    while True:
        try:
            connection = websocket_client.connect(
                url, additional_headers=headers, compression=None, proxy=None, ping_timeout=None
            )
            return cleanup.enter_context(connection)
        except InvalidURI:
            raise ClientError(f"'{url}' is not an address such as ws://trainer:8100.") from None
        except InvalidStatus as error:
            status = error.response.status_code
            if status < 500:  # a proxy answers 502 while there is no trainer
                raise ClientError(f"{url} answered {status}. Check the address and VLA_RL_API_KEY.") from None
        except (OSError, InvalidHandshake, ConnectionClosed):
            pass
        time.sleep(_RETRY_S)


def _answer_requests(connection: websocket_client.ClientConnection, robot: _Robot, hello: dict[str, Any]) -> None:
    with suppress(AttributeError, OSError):  # only Linux has this option; others give up in their own time
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MS)
    greeting = _receive(connection)
    if greeting.get("protocol") != PROTOCOL:
        raise ClientError("That is not a trainer with env.suite=remote, or it has another release's client.py.")
    _send(connection, hello, greeting["max_message_bytes"])
    _say("Connected.")
    with robot.handling_ctrl_c():
        while True:
            request = _receive(connection)
            reply = robot.reset(request) if request["type"] == "reset" else robot.step(request)
            _send(connection, reply, greeting["max_message_bytes"])


def _receive(connection: websocket_client.ClientConnection) -> dict[str, Any]:
    message = connection.recv()
    if isinstance(message, str):
        raise ClientError(f"The trainer turned this robot away. {message}")
    return dict(msgpack.unpackb(message))


def _send(connection: websocket_client.ClientConnection, content: dict[str, Any], max_bytes: int) -> None:
    message = msgpack.packb(content, default=_pack_array)
    if len(message) > max_bytes:
        size = f"{len(message) / 2**20:.3g} MiB"
        raise ClientError(f"A message has {size}. Send smaller images, or raise the trainer's env.max_message_mib.")
    connection.send(message)


def _pack_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _say(text: str) -> None:
    sys.stderr.write(f"{text}\n")


# From an environment's values to those that a message can hold.


def _plain(value: Any) -> Any:
    """Copy the numbers, texts and arrays in a value. Any other object becomes None."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, (str, bytes)):
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if hasattr(value, "detach"):  # a tensor, on any device
        value = value.detach().cpu()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind not in "biufU":
            return None
        return array.item() if isinstance(value, np.generic) else array.copy()
    return value if type(value) in (bool, int, float) else None


def _scalar(value: Any) -> Any:
    """Return one number, alone or in an array, as a float. Anything else is left for the trainer to refuse."""
    plain = _plain(value)
    if isinstance(plain, list) and len(plain) == 1:
        plain = plain[0]
    is_number = isinstance(plain, (int, float)) or (isinstance(plain, np.ndarray) and plain.dtype.kind != "U")
    if is_number and np.size(plain) == 1:
        return float(np.asarray(plain).item())
    return plain.tolist() if isinstance(plain, np.ndarray) else plain


def _find_entry(info: Mapping[str, Any], key: str) -> Any:
    """The key's dots may lead into nested dicts."""
    outer_key, _, inner_key = key.partition(".")
    if key not in info and inner_key and isinstance(info.get(outer_key), Mapping):
        return _find_entry(info[outer_key], inner_key)
    return info.get(key)


def _texts(value: Any) -> Any:
    """Return a value with nothing left in it but its texts."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, (list, tuple)):
        is_lone_text = len(value) == 1 and isinstance(value[0], (str, bytes))
        value = value[0] if is_lone_text else dict(enumerate(value))
    if isinstance(value, Mapping):
        texts = {str(key): _texts(item) for key, item in value.items()}
        return {key: item for key, item in texts.items() if item}
    return _plain(value) if isinstance(value, (str, bytes)) else None


def _example(space: gym.Space) -> Any:
    """Return an observation with the keys, shapes and types that a space declares."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _example(part) for key, part in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_example(part) for part in space.spaces)
    if isinstance(space, gym.spaces.Box):
        return np.zeros(space.shape, space.dtype)
    return space.sample()


def _layers(env: gym.Env) -> list[Any]:
    """Return its wrappers from the outside in, and then what they wrap."""
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _time_limits(env: gym.Env) -> list[tuple[Any, int]]:
    """Return each TimeLimit wrapper, with its limit."""
    return [(layer, layer._max_episode_steps) for layer in _layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def _step_limit(env: gym.Env) -> int:
    """Return its registered limit, or else its wrappers' from the outside in, or else its own."""
    limits = [("max_episode_steps", env.spec and env.spec.max_episode_steps)]
    limits += [(name, getattr(layer, name, None)) for layer in _layers(env) for name in _STEP_LIMIT_ATTRIBUTES]
    for name, stated in limits:
        limit = _scalar(stated)
        if isinstance(limit, float) and 1 <= limit <= _MOST_STEPS:
            return math.ceil(limit)
        if limit not in (None, math.inf):
            _say(f"warning: its {name} is {stated!r:.60}, which is not read. The trainer's env.max_steps sets a limit.")
    return _DEFAULT_MAX_STEPS


def _rate(env: gym.Env) -> float | None:
    fps = (env.metadata or {}).get("render_fps")
    with suppress(TypeError, ValueError):
        if 0 <= float(fps or 0) < math.inf:
            return float(fps or 0) or None
    _say(f"warning: its metadata['render_fps'] is {fps!r:.60}, which is not read.")
    return None


def _renders(env: gym.Env) -> bool:
    """Whether it, or a wrapper, has a `render` of its own."""
    while isinstance(env, gym.Wrapper):
        if type(env).render is not gym.Wrapper.render and not type(env).__module__.startswith("gymnasium."):
            return True
        env = env.env
    return type(env).render is not gym.Env.render


# The command.


def _find_env(name: str) -> Any:
    """Return a module's class, function or environment. Any other name is an id, which the module may register."""
    location, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if location.endswith(".py"):
        folder = Path(location).resolve().parent
        location = Path(location).stem
    sys.path.insert(0, str(folder))
    try:
        members = vars(importlib.import_module(location)) if location else {}
        if attribute in members:
            return members[attribute]
        gym.spec(attribute)
    except (ImportError, gym.error.Error) as error:
        raise ClientError(f"{name} cannot be made: {error} Write Id, module:name or file.py:name.") from None
    return partial(gym.make, attribute, render_mode="rgb_array")


def main() -> int:
    parser = argparse.ArgumentParser(description="Lend a gymnasium environment to vla-rl's env.suite=remote.")
    parser.add_argument("env", metavar="ENV", help="a gymnasium id, module:name or file.py:name")
    parser.add_argument("url", metavar="URL", help="where the trainer listens, as in ws://trainer:8100")
    parser.add_argument("--instruction", help="for an environment that gives none")
    parser.add_argument("--ask", action="store_true", help="ask for each episode's outcome; Ctrl-C ends an episode")
    arguments = parser.parse_args()
    try:
        connect(_find_env(arguments.env), arguments.url, instruction=arguments.instruction, ask=arguments.ask)
    except ClientError as error:
        _say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        _say("Stopped.")
    return 130


if __name__ == "__main__":
    sys.exit(main())
