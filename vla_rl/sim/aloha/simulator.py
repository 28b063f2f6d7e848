"""gym-aloha's episodes. States, rewards and pixels equal those of a stock environment with the same seed.

The stock environment renders three cameras at every step. Here a frame is rendered only when it is asked for.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from dm_control.rl.control import PhysicsError
from gym_aloha.env import AlohaEnv
from gym_aloha.tasks.sim import BOX_POSE
from gym_aloha.utils import sample_box_pose, sample_insertion_pose

from vla_rl.sim.aloha.options import AlohaOptions
from vla_rl.sim.physics_state import get_physics_state, set_physics_state
from vla_rl.sim.protocol import Ending, Episode, Feedback, Task, World
from vla_rl.sim.rendering.factory import create_renderer
from vla_rl.sim.rendering.renderer import Renderer

StartSeed = int | list[int]
_OBJECT_POSITION = slice(17, 19)  # of the cube or the peg, in the physics state: after the time and the arms' 16 joints


class _Snapshot(NamedTuple):
    """All there is to an episode. Nothing changes it, so it is its own snapshot."""

    physics: np.ndarray
    joints: np.ndarray
    reward: float  # the stage that the contacts show, from 0 to 4


class Scene:
    """One task's stock environment and renderer. Each call loads the moment that it is about."""

    def __init__(self, task_name: str, frame_size: tuple[int, int], options: AlohaOptions) -> None:
        self._task_name = task_name
        self._env = AlohaEnv(task_name)._env  # dm_control's environment
        self._env.task.get_observation = self._env.task.get_qpos  # in place of the one that renders
        self._model = self._env.physics.model.ptr
        self._data = self._env.physics.data.ptr
        self.success_reward = self._env.task.max_reward

        self._frame_size = frame_size
        self._options = options
        self._renderer: Renderer | None = None  # made for the first image
        self._capture: Any = None

    def reset(self, seed: StartSeed) -> _Snapshot:
        # The task reads its objects' poses from this global list.
        if self._task_name == "transfer_cube":
            BOX_POSE[0] = sample_box_pose(seed)
        else:
            BOX_POSE[0] = np.concatenate(sample_insertion_pose(seed))
        joints = self._env.reset().observation
        return _Snapshot(get_physics_state(self._model, self._data), joints, 0.0)

    def step(self, moment: _Snapshot, action: np.ndarray) -> _Snapshot:
        set_physics_state(self._model, self._data, moment.physics)
        self._data.warning.number[:] = 0  # dm_control sees a fault by a rise in these counts, which a fault sets to 1
        time_step = self._env.step(action)
        return _Snapshot(get_physics_state(self._model, self._data), time_step.observation, float(time_step.reward))

    def render(self, moment: _Snapshot, camera: str) -> np.ndarray:
        if self._renderer is None:
            fast = self._options.render_quality == "fast"
            self._renderer = create_renderer(self._options.renderer, self._model, self._frame_size, fast)
            self._capture = self._renderer.new_capture()
        set_physics_state(self._model, self._data, moment.physics)
        self._renderer.capture(self._data, camera, self._capture)
        return self._renderer.draw(self._capture)[::-1]

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()


class AlohaWorld(World):
    def __init__(self, scene: Scene, episode: Episode) -> None:
        self._scene = scene
        self._moment = scene.reset(_start_seed(episode))

    def step(self, action: np.ndarray) -> Ending | None:
        try:
            self._moment = self._scene.step(self._moment, action)
        except PhysicsError:
            self._moment = self._moment._replace(reward=0.0)
            return Ending.FAULT
        return Ending.SUCCESS if self._moment.reward == self._scene.success_reward else None

    def state(self) -> np.ndarray:
        return self._moment.joints.copy()

    def image(self, camera: str) -> np.ndarray:
        return self._scene.render(self._moment, camera)

    def feedback(self) -> Feedback:
        return Feedback(self._moment.reward)

    def object_position(self) -> tuple[float, float]:
        x, y = self._moment.physics[_OBJECT_POSITION].tolist()
        return x, y

    def snapshot(self) -> _Snapshot:
        return self._moment

    def restore(self, snapshot: _Snapshot) -> None:
        self._moment = snapshot


class AlohaSimulator:
    """Builds each task's scene when an episode first needs it."""

    def __init__(self, tasks: Sequence[Task], frame_size: tuple[int, int], options: AlohaOptions) -> None:
        self._tasks = tasks
        self._frame_size = frame_size
        self._options = options
        self._scenes: dict[int, Scene] = {}  # by task

    def start(self, episode: Episode) -> AlohaWorld:
        if episode.task not in self._scenes:
            self._scenes[episode.task] = Scene(self._tasks[episode.task].name, self._frame_size, self._options)
        return AlohaWorld(self._scenes[episode.task], episode)

    def close(self) -> None:
        while self._scenes:
            _, scene = self._scenes.popitem()
            scene.close()


def _start_seed(episode: Episode) -> StartSeed:
    """Return the seed of an episode's start. A list gives a random stream that no whole number gives."""
    if episode.init_state is not None:
        return [episode.init_state, 0]
    if episode.reset_index:
        return [episode.seed, episode.reset_index]
    return episode.seed
