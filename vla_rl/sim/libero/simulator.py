"""LIBERO's and robosuite's tasks, with any number of episodes on one compiled scene.

States and pixels equal those of a stock environment that is seeded, hard-reset and rendered at every step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from robosuite.utils.observables import Observable

from vla_rl.sim.libero.cameras import SCENE_CAMERA, Cameras
from vla_rl.sim.libero.scene import CompiledScene, SceneSource, SceneState
from vla_rl.sim.libero.scene_cache import SceneCache
from vla_rl.sim.libero.variation import Variation
from vla_rl.sim.perturbation.appearance import Appearance
from vla_rl.sim.perturbation.draw import Perturbation
from vla_rl.sim.protocol import Ending, Episode, Manipulation, Simulator, World
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.stability import has_diverged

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
        self._camera_names = cameras
        self.cameras = Cameras()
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
        return {camera: self._renderer.new_capture() for camera in self._camera_names}

    def _capture_cameras(self) -> None:
        if self._renderer is None:
            return
        if self.captures_are_shared:
            self.captures = self._new_captures()
            self.captures_are_shared = False
        for camera, capture in self.captures.items():
            self.cameras.capture(self._renderer, self._data, camera, capture)


class _Snapshot(NamedTuple):
    scene_state: SceneState
    observable_fields: dict[str, Any]
    captures: dict[str, Any]  # by camera
    cameras: Cameras
    steps: int


class LiberoWorld(World):
    """One episode. It has its own observations, and takes turns on its scene with the other episodes of its task."""

    def __init__(
        self,
        scene: CompiledScene,
        episode: Episode,
        cameras: tuple[str, ...],
        variation: Variation,
        perturbation: Perturbation | None,
    ) -> None:
        self.scene = scene
        self._steps = 0
        self._sensor = _Sensor(scene, cameras)
        self._observable = Observable("state", self._sensor, sampling_rate=LIBERO_ROBOT.fps)
        hand_offset = perturbation.hand_offset() if perturbation and perturbation.limits.arm else None
        rng = self.enter().reset(episode, variation, hand_offset)

        appearance = None
        if perturbation:
            appearance = Appearance(perturbation, scene.model, SCENE_CAMERA, scene.table_centre)
        scene_pose = variation.camera_pose(*scene.written_pose(SCENE_CAMERA))
        self._sensor.cameras = Cameras(scene_pose, variation.sensor_noise(rng), appearance)
        if scene_pose or perturbation:
            # Observe again. robosuite's own way would move the clock that decides when later steps are observed.
            self._observable._current_observed_value = self._sensor({})

    def enter(self) -> CompiledScene:
        """Make this the episode that the scene holds, and return the scene."""
        self.scene.switch_to(self)
        self.scene.env._observables = {"state": self._observable}
        return self.scene

    def step(self, action: np.ndarray) -> Ending | None:
        scene = self.enter()
        self._apply_action(action)
        self._steps += 1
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
        return self._sensor.cameras.draw(self.scene.renderer, camera, self._sensor.captures[camera], self._steps)

    def manipulation(self) -> Manipulation | None:
        return self.enter().manipulation.read()

    def object_position(self) -> tuple[float, float] | None:
        return self.enter().manipulation.object_position()

    def snapshot(self) -> _Snapshot:
        observable_fields = {name: getattr(self._observable, name) for name in _OBSERVABLE_FIELDS}
        self._sensor.captures_are_shared = True
        scene_state = self.enter().get_state()
        return _Snapshot(scene_state, observable_fields, self._sensor.captures, self._sensor.cameras, self._steps)

    def restore(self, snapshot: _Snapshot) -> None:
        self.enter().set_state(snapshot.scene_state)
        vars(self._observable).update(snapshot.observable_fields)
        self._steps = snapshot.steps
        self._sensor.cameras = snapshot.cameras
        self._sensor.captures = snapshot.captures
        self._sensor.captures_are_shared = True


class LiberoSimulator:
    def __init__(
        self, source: SceneSource, cameras: tuple[str, ...], image_size: int, others: Sequence[Simulator] = ()
    ) -> None:
        """Share the cache of scenes, and so its limit, of any LIBERO simulator among `others`."""
        self._source = source
        self._cameras = cameras
        self._image_size = image_size if cameras else None
        caches = [other._scenes for other in others if isinstance(other, LiberoSimulator)]
        self._scenes: SceneCache = caches[0] if caches else SceneCache(source.tasks_per_worker)

    def start(self, episode: Episode) -> LiberoWorld:
        source = self._source
        build = partial(CompiledScene, source, episode.task, self._image_size)
        scene = self._scenes.get(source.scene_key(episode.task), build)
        return LiberoWorld(scene, episode, self._cameras, source.variation(episode.task), source.perturbation(episode))

    def close(self) -> None:
        self._scenes.close()
