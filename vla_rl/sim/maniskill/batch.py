"""Episodes on ManiSkill's GPU physics, where one scene holds all the environments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vla_rl.sim.arrays import Array, Device
from vla_rl.sim.maniskill.scene import Scene, read_info, to_maniskill_actions
from vla_rl.sim.maniskill.tasks import Setup
from vla_rl.sim.pool.batch import Batch, Reading, Transition
from vla_rl.sim.protocol import Episode


class ManiSkillBatch(Batch):
    """It does without partial resets, because a Bridge task's reset steps the physics of every environment."""

    def __init__(self, setup: Setup, scene: Scene, cameras: tuple[str, ...]) -> None:
        self._setup = setup
        self._scene = scene
        self._cameras = cameras
        self._info: dict[str, Any] = {}
        self.renders_on_demand = bool(cameras)
        self.seeds_each_start = setup.is_bridge  # the other tasks draw all layouts from the first seed

    def reset(self, episodes: Mapping[int, Episode]) -> None:
        filler = next(iter(episodes.values()))
        all_episodes = [episodes.get(env, filler) for env in range(self._scene.num_envs)]
        self._info = self._scene.reset(all_episodes, rebuild=False)
        self.device = Device(self._info["success"])

    def upload(self, actions: np.ndarray) -> Array:
        return self.device.upload(to_maniskill_actions(self._setup, actions))

    def step(self, actions: Array) -> Transition:
        rewards, terminated, self._info = self._scene.step(actions)
        never = terminated.new_zeros(terminated.shape)  # the pool counts the steps
        return Transition(self.device.numbers(rewards), self._info["success"], terminated, truncated=never)

    def observation(self) -> dict[str, Array]:
        frames = self._scene.render() if self._cameras else {}
        return frames | {f"state.{index}": part for index, part in enumerate(self._scene.state_parts())}

    def info(self) -> dict[str, Any]:
        return self._info

    def read(self, env: int, observation: dict[str, np.ndarray], info: dict[str, Any]) -> Reading:
        state_parts = [values for key, values in observation.items() if key not in self._cameras]
        return Reading(
            frames=[observation[camera] for camera in self._cameras],
            state=np.concatenate(state_parts, dtype=np.float64),
            instruction=None,
            info=read_info(info, env, self._scene.num_envs),
        )

    def close(self) -> None:
        self._scene.close()
