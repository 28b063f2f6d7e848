"""Meta-World's episodes. States, rewards and pixels equal those of a new stock environment with the same seed."""

import warnings
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from vla_rl.sim.metaworld.options import MetaWorldOptions
from vla_rl.sim.metaworld.scene import Scene, SceneState
from vla_rl.sim.protocol import Ending, Episode, Feedback, Task, World
from vla_rl.sim.stability import has_diverged

FIRST_EVALUATION_SEED = 2**32  # an episode's own seed is below this, so training never draws an evaluation start
_ROBOT_STATE = slice(0, 4)  # of the stock observation. The rest gives away the objects and the goal.
_TASKS_WITHOUT_OBJECT = ("reach-v3", "reach-wall-v3")  # their puck plays no part


class _Snapshot(NamedTuple):
    scene_state: SceneState
    observation: np.ndarray
    feedback: Feedback


class MetaWorldWorld(World):
    """One episode, which takes turns on its scene with the other episodes of its task."""

    def __init__(self, scene: Scene, episode: Episode) -> None:
        self._scene = scene
        self._feedback = Feedback(reward=0.0)
        if episode.init_state is None:
            self._observation = self._enter().reset(episode.seed, episode.reset_index)
        else:
            self._observation = self._enter().reset(FIRST_EVALUATION_SEED + episode.init_state, 0)

    def step(self, action: np.ndarray) -> Ending | None:
        env = self._enter().env
        self._observation, reward, _, _, info = env.step(action)
        if has_diverged(env.data):
            self._feedback = Feedback(reward=0.0)
            return Ending.FAULT
        self._feedback = Feedback(float(reward), {name: float(value) for name, value in info.items()})
        return Ending.SUCCESS if info["success"] else None

    def state(self) -> np.ndarray:
        return self._observation[_ROBOT_STATE].copy()

    def image(self, camera: str) -> np.ndarray:
        return self._enter().render(camera)

    def feedback(self) -> Feedback:
        return self._feedback

    def object_position(self) -> tuple[float, float] | None:
        """Ask the scene. For a fixture, the first stock observation holds the position of an earlier draw."""
        if self._scene.task_name in _TASKS_WITHOUT_OBJECT:
            return None
        x, y = self._enter().env._get_pos_objects()[:2].tolist()
        return x, y

    def snapshot(self) -> _Snapshot:
        return _Snapshot(self._enter().get_state(), self._observation, self._feedback)

    def restore(self, snapshot: _Snapshot) -> None:
        self._enter().set_state(snapshot.scene_state)
        self._observation = snapshot.observation
        self._feedback = snapshot.feedback

    def expert_action(self) -> np.ndarray:
        """Return the action of Meta-World's scripted policy, within the bounds."""
        expert = ENV_POLICY_MAP[self._scene.task_name]()
        with warnings.catch_warnings(action="ignore"):  # it warns of every action beyond them
            action = expert.get_action(self._observation.copy())  # some experts write to their input
        return action.astype(np.float64).clip(-1, 1)

    def _enter(self) -> Scene:
        """Make this the episode that the scene holds, and return the scene."""
        self._scene.switch_to(self)
        return self._scene


class MetaWorldSimulator:
    """A renderer is large, so a scene is kept only while an episode runs on it, or while it is the last one used."""

    def __init__(self, tasks: Sequence[Task], options: MetaWorldOptions, image_size: int) -> None:
        self._tasks = tasks
        self._options = options
        self._image_size = image_size
        self._scenes: weakref.WeakValueDictionary[int, Scene] = weakref.WeakValueDictionary()  # by task
        self._last_scene: Scene | None = None

    def start(self, episode: Episode) -> MetaWorldWorld:
        self._last_scene = self._scenes.get(episode.task)  # lets go of the last scene before another is built
        if self._last_scene is None:
            self._last_scene = Scene(self._tasks[episode.task].name, self._options, self._image_size)
            self._scenes[episode.task] = self._last_scene
        return MetaWorldWorld(self._last_scene, episode)

    def close(self) -> None:
        for scene in self._scenes.values():
            scene.close()
        self._scenes.clear()
        self._last_scene = None
