"""The worker pool as a gymnasium `VectorEnv`."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vla_rl.errors import UserError
from vla_rl.sim.gym_env import flags, make_info, make_spaces, plan_reset
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import CAMERAS, Episode, Suite, View
from vla_rl.sim.suites import find_suite, select_tasks
from vla_rl.sim.worker import Command


def make_vector_env(
    suite: str,
    task: int | str | Sequence[int | str] = 0,
    num_envs: int = 2,
    workers: int = 2,
    image_size: int = 256,
    cameras: Sequence[str] = CAMERAS,
    max_steps: int | None = None,
    assets: str | None = None,
    stepping: str = "compiled",
) -> "PoolEnv":
    """Several tasks are dealt out over the environments in turn."""
    if num_envs < 1 or workers < 1:
        raise UserError("num_envs and workers should each be at least 1.")
    found = find_suite(suite, assets, stepping)
    chosen = select_tasks(found, [task] if isinstance(task, int | str) else task)
    tasks = [chosen[index % len(chosen)] for index in range(num_envs)]
    return PoolEnv(found, tasks, View(tuple(cameras), image_size), min(workers, num_envs), max_steps)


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
        self._pool = WorkerPool(suite, view, workers, math.ceil(self.num_envs / workers))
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
        size = self._pool.suite.action_size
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
        outcomes = self._pool.ready()
        while len(outcomes) < self.num_envs:
            outcomes += self._pool.ready()
        endings = [outcome.ending for outcome in sorted(outcomes)]
        terminated, truncated = np.array([flags(ending) for ending in endings]).T
        self._ended = terminated | truncated
        shared, info = self._pool.observations, dict[str, Any]()
        for index, task in enumerate(self._tasks):
            info = self._add_info(info, make_info(self._pool.suite, task, endings[index]), index)
        images = {camera: shared.images[: self.num_envs, i].copy() for i, camera in enumerate(self._view.cameras)}
        observation = {"images": images, "state": shared.states[: self.num_envs].copy()}
        return observation, info["success"].astype(np.float64), terminated, truncated, info
