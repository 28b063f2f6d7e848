"""A pool of environments as a gymnasium `VectorEnv`."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vla_rl.errors import UserError
from vla_rl.sim.gymnasium.env import flags, load_suite, make_spaces, make_view, plan_reset
from vla_rl.sim.pool.base import Command, PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Episode, Suite, View
from vla_rl.sim.registry import select_tasks


def make_vector_env(
    suite: str,
    task: int | str | Sequence[int | str] = 0,
    num_envs: int = 2,
    workers: int = 2,
    image_size: int = 256,
    cameras: Sequence[str] | None = None,
    max_steps: int | None = None,
    assets: str | None = None,
    stepping: str = "compiled",
    **options: Any,
) -> "PoolEnv":
    """Several tasks are dealt out over the environments in turn."""
    if num_envs < 1 or workers < 1:
        raise UserError("num_envs and workers should each be at least 1.")
    found = load_suite(suite, assets, stepping, options)
    chosen = select_tasks(found, [task] if isinstance(task, int | str) else task)
    tasks = [chosen[index % len(chosen)] for index in range(num_envs)]
    return PoolEnv(found, tasks, make_view(found, cameras, image_size), min(workers, num_envs), max_steps)


class PoolEnv(VectorEnv[dict[str, Any], np.ndarray, np.ndarray]):
    """Environment i acts as `make_env` does with seed + i. One that has ended resets on the next step.

    `step` takes actions [envs, 7], or chunks [envs, n, 7], which are rendered only at their end.
    """

    def __init__(self, suite: Suite, tasks: list[int], view: View, workers: int, max_steps: int | None) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = len(tasks)
        self.single_observation_space, self.single_action_space = make_spaces(suite, view)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._tasks, self._view, self._max_steps = tasks, view, max_steps
        self._pool = open_pool(suite, view, PoolSettings(workers, math.ceil(self.num_envs / workers)))
        if self._pool.capacity < self.num_envs:
            self._pool.close()
            raise UserError(f"{suite.name} runs at most {self._pool.capacity} episodes at once. Lower num_envs.")
        self._rngs = [seeding.np_random()[0] for _ in tasks]
        self._ended: np.ndarray | None = None

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is None or isinstance(seed, int):
            super().reset(seed=seed)
            seed = [None if seed is None else seed + index for index in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise UserError(f"{len(seed)} seeds were given for {self.num_envs} environments.")
        observation, *_, info = self._run([self._plan(index, one, options) for index, one in enumerate(seed)])
        return observation, info

    def step(self, actions: np.ndarray) -> tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if self._ended is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        chunks = np.asarray(actions, np.float64)
        chunks = chunks[:, None] if chunks.ndim == 2 else chunks
        size = self._pool.suite.robot.action_size
        if chunks.ndim != 3 or chunks.shape[::2] != (self.num_envs, size) or not np.isfinite(chunks).all():
            raise UserError(f"Actions should be finite, [{self.num_envs}, {size}] or [{self.num_envs}, n, {size}].")
        return self._run([self._plan(i, None, None) if ended else chunks[i] for i, ended in enumerate(self._ended)])

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    def _plan(self, index: int, seed: int | None, options: dict[str, Any] | None) -> Episode:
        if seed is None:
            seed = int(self._rngs[index].integers(2**32))
        else:
            self._rngs[index] = seeding.np_random(seed)[0]
        return plan_reset(self._pool.suite, self._tasks[index], seed, self._max_steps, options)

    def _run(
        self, commands: list[Command]
    ) -> tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self._pool.submit(enumerate(commands))
        results = self._pool.ready()
        while len(results) < self.num_envs:
            results += self._pool.ready()
        results.sort(key=lambda result: result.slot)

        images = {
            camera: np.stack([result.images[index] for result in results])
            for index, camera in enumerate(self._view.cameras)
        }
        observation = {"images": images, "state": np.stack([result.state for result in results])}
        rewards = np.array([result.reward for result in results])
        terminated, truncated = np.array([flags(result.ending) for result in results]).T
        self._ended = terminated | truncated
        info: dict[str, Any] = {}
        for result in results:
            info = self._add_info(info, {"instruction": result.instruction, **result.info}, result.slot)
        return observation, rewards, terminated, truncated, info
