"""A user's gymnasium `VectorEnv` as a suite. `docs/maniskill.md` describes what it may declare."""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.arrays import map_leaves, to_host
from vla_rl.sim.gymnasium.batch import (
    GymBatch,
    GymVectorEnv,
    batched_entries,
    declared_autoreset_mode,
    find_expert,
    has_sub_envs,
)
from vla_rl.sim.gymnasium.observations import ObservationReader, flatten
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.gymnasium.outcomes import SuccessReader, unpack_reset
from vla_rl.sim.gymnasium.seeds import takes_large_seeds
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.batch import Batch, info_row
from vla_rl.sim.pool.batched_pool import BatchedSuite, FirstSlotWorld
from vla_rl.sim.protocol import Capabilities, Expert, Task, View
from vla_rl.sim.robot import RobotSpec


@dataclass(frozen=True)
class GymBatchedSuite(BatchedSuite):
    name: str
    tasks: tuple[Task, ...]
    robot: RobotSpec
    reader: ObservationReader
    options: RobotOptions
    create_env: Callable[[Task], Any]
    batch_size: int
    has_expert: bool
    large_seeds: bool
    files: tuple[Path, ...] = ()

    public_units = "unit_range"
    square_env_images = True

    @classmethod
    def from_example(
        cls,
        name: str,
        tasks: tuple[Task, ...],
        robot: RobotSpec,
        reader: ObservationReader,
        options: RobotOptions,
        create_env: Callable[[Task], Any],
        env: GymVectorEnv,
        files: tuple[Path, ...],
    ) -> "GymBatchedSuite":
        """The example may be unusable afterwards."""
        if declared_autoreset_mode(env) is None:
            warnings.warn(f"{name} has no metadata['autoreset_mode'], so NEXT_STEP is assumed.", stacklevel=1)
        has_expert = find_expert(env) is not None
        large_seeds = takes_large_seeds(env)
        return cls(name, tasks, robot, reader, options, create_env, env.num_envs, has_expert, large_seeds, files)

    @property
    def user_files(self) -> tuple[Path, ...]:
        return self.files

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(replay=False, snapshot=False, expert=self.has_expert)

    def num_envs(self, settings: PoolSettings) -> int:
        return self.batch_size

    def open_batch(self, task: int, view: View, num_envs: int) -> Batch:
        env = self.create_env(self.tasks[task])
        if env.num_envs != num_envs:
            env.close()
            raise UserError(f"{self.name} made {num_envs} environments, then {env.num_envs}. Keep to one number.")
        return GymBatch(env, self.reader, SuccessReader(self.options), view.cameras, self.large_seeds)

    def expert(self) -> Expert:
        self.require_expert()
        return FirstSlotWorld.expert_action


def first_observation(env: GymVectorEnv) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reset the batch, and return its first environment's observation and `info`."""
    result: Any = env.reset(seed=0)
    if isinstance(result, tuple) and result and isinstance(result[-1], list):
        raise UserError("A batch's `info` should be a dict of batched values. Leave out the wrapper DictInfoToList.")
    observation, info = unpack_reset(result)
    for key, values in batched_entries(observation).items():
        if np.shape(values)[:1] != (env.num_envs,):
            raise UserError(f"Its observation's '{key}' should have a row for each of {env.num_envs} environments.")
    entries = {key: to_host(values[0]) for key, values in batched_entries(observation).items()}
    if has_sub_envs(env) and len(entries) > 1:
        entries = {key: entries[key] for key in _keys_of_single_env(env) if key in entries} | entries
    return entries, info_row(map_leaves(to_host, info), 0, env.num_envs)


def _keys_of_single_env(env: GymVectorEnv) -> list[str]:
    """gymnasium's batches sort an observation's keys, which would join a state's parts in another order."""
    base: Any = env.unwrapped
    single_env = base.env_fns[0]()
    with closing(single_env):
        observation, _ = single_env.reset(seed=0)
    return list(flatten(observation))
