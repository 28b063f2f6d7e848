"""Episodes on ManiSkill's CPU physics."""

import gc
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from vla_rl.sim.maniskill.installation import load_maniskill
from vla_rl.sim.maniskill.scene import Scene, read_info, to_maniskill_actions
from vla_rl.sim.maniskill.tasks import Setup
from vla_rl.sim.protocol import Ending, Episode, Feedback, World


class ManiSkillWorld(World):
    """One episode. Its scene is rebuilt first, because PhysX carries contacts over from an earlier one."""

    def __init__(self, setup: Setup, scene: Scene, episode: Episode) -> None:
        self.scene = scene
        self._setup = setup
        self._info = scene.reset([episode], rebuild=True)
        self._reward = 0.0
        self._frames: dict[str, Any] | None = None  # of this moment, once they have been asked for

    def step(self, action: np.ndarray) -> Ending | None:
        rewards, terminated, self._info = self.scene.step(to_maniskill_actions(self._setup, action[None]))
        self._frames = None
        self._reward = float(rewards)
        if self._info["success"]:
            return Ending.SUCCESS
        return Ending.LOST if terminated else None

    def state(self) -> np.ndarray:
        return np.concatenate([part[0].numpy() for part in self.scene.state_parts()], dtype=np.float64)

    def image(self, camera: str) -> np.ndarray:
        if self._frames is None:
            self._frames = self.scene.render()
        return self._frames[camera][0].cpu().numpy()

    def feedback(self) -> Feedback:
        return Feedback(self._reward, read_info(self._info, 0, num_envs=1))


class ManiSkillSimulator:
    """Each running episode has a scene of its own, which is reused once the episode is dropped."""

    def __init__(self, setup: Setup, cameras: tuple[str, ...], image_size: int) -> None:
        self._setup = setup
        self._cameras = cameras
        self._image_size = image_size
        self._all_scenes: list[Scene] = []
        self._idle_scenes: defaultdict[int, list[Scene]] = defaultdict(list)  # by task

        load_maniskill()
        # ManiSkill collects garbage whenever it rebuilds a scene. Most of that time would go to the imported modules.
        gc.collect()
        gc.freeze()

    def start(self, episode: Episode) -> ManiSkillWorld:
        idle_scenes = self._idle_scenes[episode.task]
        if idle_scenes:
            scene = idle_scenes.pop()
        else:
            scene = Scene(self._setup, episode.task, self._cameras, self._image_size)
            self._all_scenes.append(scene)
        world = ManiSkillWorld(self._setup, scene, episode)
        weakref.finalize(world, idle_scenes.append, scene)
        return world

    def close(self) -> None:
        while self._all_scenes:
            self._all_scenes.pop().close()
        gc.unfreeze()
