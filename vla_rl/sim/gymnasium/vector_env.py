"""A pool of environments as a gymnasium `VectorEnv`."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vla_rl.config.limits import MAX_BATCH, MAX_WORKERS, check_count
from vla_rl.errors import UserError
from vla_rl.sim.gymnasium.common import (
    is_terminated,
    is_truncated,
    load_suite,
    make_episode,
    make_info,
    make_observation,
    make_spaces,
    make_view,
    sample_seed,
    to_robot_units,
)
from vla_rl.sim.pool.base import Command, PoolSettings, StepResult
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, Suite, View
from vla_rl.sim.task_selection import select_tasks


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
    """Make a gymnasium vector environment. Several tasks are dealt out over the environments in turn."""
    check_count("num_envs", num_envs, MAX_BATCH)
    check_count("workers", workers, MAX_WORKERS)
    loaded_suite = load_suite(suite, assets, stepping, max_steps, options)
    task_numbers = select_tasks(loaded_suite, [task] if isinstance(task, int | np.integer | str) else task)
    env_tasks = [task_numbers[index % len(task_numbers)] for index in range(num_envs)]
    view = make_view(loaded_suite, cameras, image_size)
    return PoolEnv(loaded_suite, env_tasks, view, min(workers, num_envs), max_steps)


class PoolEnv(VectorEnv[dict[str, Any], np.ndarray, np.ndarray]):
    """Environment i acts as `make_env` does with seed + i. One that has ended resets on the next step.

    `step` takes actions [envs, action size], or chunks [envs, n, action size], which are rendered only at their end.
    """

    def __init__(self, suite: Suite, tasks: list[int], view: View, workers: int, max_steps: int | None) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = len(tasks)
        self.single_observation_space, self.single_action_space = make_spaces(suite, view)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._tasks = tasks
        self._view = view
        self._max_steps = max_steps

        settings = PoolSettings(workers, episodes_per_worker=math.ceil(self.num_envs / workers))
        self._pool = open_pool(suite, view, settings)
        if self._pool.capacity < self.num_envs:
            self._pool.close()
            raise UserError(f"{suite.name} runs at most {self._pool.capacity} episodes at once. Lower num_envs.")
        self._rngs = [np.random.default_rng() for _ in tasks]
        self._latest: dict[int, StepResult] = {}  # by environment, in order; empty until the first reset

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """With the option `reset_mask` [envs], only those environments are reset."""
        seeds: Sequence[int | None]
        if seed is None:
            seeds = [None] * self.num_envs
        elif isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seeds = range(seed, seed + self.num_envs)
        else:
            seeds = seed
        if len(seeds) != self.num_envs:
            raise UserError(f"{len(seeds)} seeds were given for {self.num_envs} environments.")

        options = dict(options or {})
        chosen = self._envs_to_reset(options.pop("reset_mask", None))
        results = self._run_commands({index: self._next_episode(index, seeds[index], options) for index in chosen})
        return self._batch_observations(list(self._latest.values())), self._batch_infos(results)

    def step(self, actions: np.ndarray) -> tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._latest:
            raise gym.error.ResetNeeded("Call reset() first.")
        chunks = self._to_chunks(actions)
        commands: dict[int, Command] = {}
        for index, result in self._latest.items():
            commands[index] = self._next_episode(index) if result.ending else chunks[index]

        results = self._run_commands(commands)
        rewards = np.array([float(result.ending is Ending.SUCCESS) for result in results])
        terminated = np.array([is_terminated(result.ending) for result in results])
        truncated = np.array([is_truncated(result.ending) for result in results])
        return self._batch_observations(results), rewards, terminated, truncated, self._batch_infos(results)

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    def _envs_to_reset(self, reset_mask: Any) -> list[int]:
        if reset_mask is None:
            return list(range(self.num_envs))
        mask = np.asarray(reset_mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise UserError(f"reset_mask is {reset_mask!r:.60}. It should be {self.num_envs} booleans.")
        if not self._latest and not mask.all():
            raise gym.error.ResetNeeded("Reset all environments first.")
        return np.flatnonzero(mask).tolist()

    def _to_chunks(self, actions: np.ndarray) -> np.ndarray:
        """Check the actions, and return them in the robot's units as [envs, n, action size]."""
        chunks = np.asarray(actions, np.float64)
        if chunks.ndim == 2:
            chunks = chunks[:, None]
        size = self._pool.suite.robot.action_size
        shape_fits = chunks.ndim == 3 and chunks.shape[0] == self.num_envs and chunks.shape[2] == size
        if not shape_fits or not np.isfinite(chunks).all():
            raise UserError(f"Actions should be finite, [{self.num_envs}, {size}] or [{self.num_envs}, n, {size}].")
        return to_robot_units(self._pool.suite, chunks)

    def _next_episode(self, index: int, seed: int | None = None, options: dict[str, Any] | None = None) -> Episode:
        """Return an environment's next episode. A seed also seeds the generator of the episodes that follow."""
        if seed is None:
            seed = sample_seed(self._rngs[index])
        else:
            seed = int(seed)
            self._rngs[index], _ = seeding.np_random(seed)
        return make_episode(self._pool.suite, self._tasks[index], seed, self._max_steps, options)

    def _run_commands(self, commands: dict[int, Command]) -> list[StepResult]:
        """Give some environments their commands, and return their results in the order of the environments."""
        self._pool.submit(commands.items())
        results: list[StepResult] = []
        while len(results) < len(commands):
            results += self._pool.ready()
        results.sort(key=lambda result: result.slot)
        self._latest |= {result.slot: result for result in results}
        return results

    def _batch_observations(self, results: list[StepResult]) -> dict[str, Any]:
        images = {}
        for index, camera in enumerate(self._view.cameras):
            images[camera] = np.stack([result.images[index] for result in results])
        return make_observation(images, np.stack([result.state for result in results]))

    def _batch_infos(self, results: list[StepResult]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for result in results:
            info = make_info(result.instruction, result.reward, result.info)
            infos = self._add_info(infos, info, result.slot)
        return infos
