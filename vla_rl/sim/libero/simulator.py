"""LIBERO's and robosuite's tasks, with any number of episodes on one compiled scene.

States and pixels equal those of a stock environment that is seeded, hard-reset and rendered at every step.
"""

import gc
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from robosuite.utils.observables import Observable

from vla_rl.sim.libero.scene import CompiledScene, SceneSource, SceneState
from vla_rl.sim.protocol import Ending, Episode, World
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.stability import has_diverged

_CAMERA_NAMES = {"scene": "agentview", "wrist": "robot0_eye_in_hand"}
# The attributes in which robosuite's `Observable` keeps its clock and its last sample.
_OBSERVABLE_FIELDS = ("_time_since_last_sample", "_sampled", "_current_observed_value")


def quaternion_to_axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """Convert (w, x, y, z). The sign is left as it is, because published policies were trained on it that way."""
    w = min(1.0, max(-1.0, float(quaternion[0])))
    sine = math.sqrt(1 - w * w)
    if sine == 0:
        return np.zeros(3)
    return quaternion[1:] * 2 * math.acos(w) / sine


class _Sensor:
    """Returns the state and captures the cameras when robosuite samples an observation.

    In LIBERO, that is before a step's last substep. A capture is drawn only when its image is asked for.
    """

    __modality__ = "state"  # robosuite requires it of a sensor

    def __init__(self, scene: CompiledScene, cameras: tuple[str, ...]) -> None:
        self._robot = scene.robot
        self._data = scene.data
        self._renderer = scene.renderer
        self._cameras = cameras
        self._hand = scene.data.body(scene.robot.robot_model.eef_name)
        self.before_sampling: Callable[[], None] = lambda: None
        self.captures = self._new_captures()
        # MuJoCo cannot copy a capture, so a snapshot shares these, and the next sample must go into new ones.
        self.captures_are_shared = False

    def __call__(self, _cache: dict[str, Any]) -> np.ndarray:
        self.before_sampling()
        self._capture_cameras()
        position = self._data.site_xpos[self._robot.eef_site_id]
        axis_angle = quaternion_to_axis_angle(self._hand.xquat)
        fingers = self._data.qpos[self._robot._ref_gripper_joint_pos_indexes]
        return np.concatenate([position, axis_angle, fingers])

    def _new_captures(self) -> dict[str, Any]:
        if self._renderer is None:
            return {}
        return {camera: self._renderer.new_capture() for camera in self._cameras}

    def _capture_cameras(self) -> None:
        if self._renderer is None:
            return
        if self.captures_are_shared:
            self.captures = self._new_captures()
            self.captures_are_shared = False
        for camera, capture in self.captures.items():
            self._renderer.capture(self._data, _CAMERA_NAMES[camera], capture)


class _Snapshot(NamedTuple):
    scene_state: SceneState
    observable_fields: dict[str, Any]
    captures: dict[str, Any]  # by camera


class LiberoWorld(World):
    """One episode. It has its own observations, and takes turns on its scene with the other episodes of its task."""

    def __init__(self, scene: CompiledScene, episode: Episode, cameras: tuple[str, ...]) -> None:
        self.scene = scene
        self._sensor = _Sensor(scene, cameras)
        self._observable = Observable("state", self._sensor, sampling_rate=LIBERO_ROBOT.fps)
        self.enter().reset(episode)

    def enter(self) -> CompiledScene:
        """Make this the episode that the scene holds, and return the scene."""
        self.scene.switch_to(self)
        self.scene.env._observables = {"state": self._observable}
        return self.scene

    def step(self, action: np.ndarray) -> Ending | None:
        scene = self.enter()
        self._apply_action(action)
        if has_diverged(scene.data):
            return Ending.FAULT
        succeeded = scene.finish_step()
        return Ending.SUCCESS if succeeded else None

    def _apply_action(self, action: np.ndarray) -> None:
        controller = self.scene.compiled_controller
        if controller is None:
            self.scene.env.step(action)
            return

        # robosuite's own clock decides after which substep to observe. The physics runs in one go up to there, when
        # the sensor is called, and then in one go to the end.
        control_step = controller.begin_step(action)
        self._sensor.before_sampling = control_step.run_queued
        for _ in range(controller.substeps):
            control_step.queue_substep()
            self._observable.update(self.scene.env.model_timestep, {})
        control_step.run_queued()

    def state(self) -> np.ndarray:
        return self._observable.obs.copy()

    def image(self, camera: str) -> np.ndarray:
        assert self.scene.renderer, "the simulator was opened without cameras"
        frame = self.scene.renderer.draw(self._sensor.captures[camera])
        return frame[::-1, ::-1]  # published policies see the raw frame turned by 180 degrees

    def snapshot(self) -> _Snapshot:
        observable_fields = {name: getattr(self._observable, name) for name in _OBSERVABLE_FIELDS}
        self._sensor.captures_are_shared = True
        return _Snapshot(self.enter().get_state(), observable_fields, self._sensor.captures)

    def restore(self, snapshot: _Snapshot) -> None:
        self.enter().set_state(snapshot.scene_state)
        vars(self._observable).update(snapshot.observable_fields)
        self._sensor.captures = snapshot.captures
        self._sensor.captures_are_shared = True


class LiberoSimulator:
    """A scene takes over 1 GiB, so it is kept only while an episode runs on it, or while it is among the last used."""

    def __init__(self, source: SceneSource, cameras: tuple[str, ...], image_size: int) -> None:
        self._source = source
        self._cameras = cameras
        self._image_size = image_size if cameras else None
        self._scenes: weakref.WeakValueDictionary[int, CompiledScene] = weakref.WeakValueDictionary()  # by task
        self._recent_scenes: list[CompiledScene] = []  # the latest last

    def start(self, episode: Episode) -> LiberoWorld:
        scene = self._scenes.get(episode.task)
        if scene is None:
            self._make_room()
            scene = CompiledScene(self._source, episode.task, self._image_size)
            self._scenes[episode.task] = scene
        self._recent_scenes = [*(other for other in self._recent_scenes if other is not scene), scene]
        return LiberoWorld(scene, episode, self._cameras)

    def _make_room(self) -> None:
        """Let go of the scenes that were used longest ago, until one more fits. An episode may hold on to its own."""
        gc.collect()  # robosuite's objects form cycles, which would keep a dropped scene's memory
        while self._recent_scenes and len(self._scenes) >= self._source.tasks_per_worker:
            del self._recent_scenes[0]
            gc.collect()

    def close(self) -> None:
        for scene in self._scenes.values():
            if scene.renderer:
                scene.renderer.close()
        self._scenes.clear()
        self._recent_scenes.clear()
