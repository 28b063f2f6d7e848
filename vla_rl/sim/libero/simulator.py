"""LIBERO's and robosuite's tasks, with any number of episodes on one compiled scene.

States and pixels equal those of a stock environment that is seeded, hard-reset and rendered at every step.
"""

import gc
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from robosuite.utils.observables import Observable

from vla_rl.sim.libero.scene import CompiledScene, Physics, Scenes
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.stability import has_diverged

_CAMERA_NAMES = {"scene": "agentview", "wrist": "robot0_eye_in_hand"}
_CLOCK = ("_time_since_last_sample", "_sampled", "_current_observed_value")


def axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """From (w, x, y, z). The sign is left as it is, because published policies were trained on it that way."""
    w = min(1.0, max(-1.0, float(quaternion[0])))
    sine = math.sqrt(1 - w * w)
    return quaternion[1:] * 2 * math.acos(w) / sine if sine else np.zeros(3)


class _Sensor:
    """Records what an observation needs at the moment when robosuite samples one, which in LIBERO is before a step's
    last substep. Drawing waits until an image is asked for."""

    __modality__ = "state"

    def __init__(self, stage: CompiledScene, cameras: tuple[str, ...]) -> None:
        self._robot, self._data, self._renderer = stage.robot, stage.data, stage.renderer
        self._hand = stage.data.body(stage.robot.robot_model.eef_name)
        self.catch_up: Callable[[], None] = lambda: None  # runs the substeps that are due, where those wait
        self.scenes = {camera: stage.renderer.new_capture() for camera in cameras if stage.renderer}
        self.lent = False  # a snapshot holds these scenes, which MuJoCo cannot copy, so the next capture needs new ones

    def __call__(self, _cache: dict[str, Any]) -> np.ndarray:
        self.catch_up()
        robot, data = self._robot, self._data
        if self._renderer:
            if self.lent:
                self.scenes, self.lent = {camera: self._renderer.new_capture() for camera in self.scenes}, False
            for camera, scene in self.scenes.items():
                self._renderer.capture(data, _CAMERA_NAMES[camera], scene)
        fingers = data.qpos[robot._ref_gripper_joint_pos_indexes]
        return np.concatenate([data.site_xpos[robot.eef_site_id], axis_angle(self._hand.xquat), fingers])


class LiberoWorld:
    def __init__(self, stage: CompiledScene, episode: Episode, cameras: tuple[str, ...]) -> None:
        self.scene = stage
        self._sensor = _Sensor(stage, cameras)
        self._observable = Observable("state", self._sensor, sampling_rate=LIBERO_ROBOT.control_hz)
        self._parked: Physics | None = None  # while another episode has the stage
        self.enter().begin(episode.seed, episode.reset_index, episode.init_state)

    def enter(self) -> CompiledScene:
        """Put this episode on the stage."""
        stage = self.scene
        leaving = stage.occupant() if stage.occupant else None
        if leaving is not self:
            if leaving is not None:
                leaving._parked = stage.save()
            if self._parked is not None:
                stage.load(self._parked)
            stage.env._observables = {"state": self._observable}
            stage.occupant = weakref.ref(self)
        return stage

    def step(self, action: np.ndarray) -> Ending | None:
        stage = self.enter()
        if stage.loop is None:
            stage.env.step(action)
        else:
            self._run_substeps(stage.loop.begin(action), stage.loop.substeps)
        if has_diverged(stage.data):
            return Ending.FAULT
        return Ending.SUCCESS if stage.finish_step() else None

    def _run_substeps(self, advance: Callable[[int, int], None], count: int) -> None:
        """robosuite's own clock says after which substep to observe. Physics runs in one go up to there, then on."""
        done = due = 0

        def catch_up() -> None:
            nonlocal done
            advance(done, due)
            done = due

        self._sensor.catch_up = catch_up
        for _ in range(count):
            due += 1
            self._observable.update(self.scene.env.model_timestep, {})
        catch_up()

    def state(self) -> np.ndarray:
        return self._observable.obs.copy()

    def image(self, camera: str) -> np.ndarray:
        assert self.scene.renderer, "the simulator was opened without cameras"
        # Published policies see the raw frame turned by 180 degrees.
        return self.scene.renderer.draw(self._sensor.scenes[camera])[::-1, ::-1]

    def snapshot(self) -> Any:
        clock = {name: getattr(self._observable, name) for name in _CLOCK}
        self._sensor.lent = True
        return self.enter().save(), clock, self._sensor.scenes

    def restore(self, snapshot: Any) -> None:
        physics, clock, scenes = snapshot
        self.enter().load(physics)
        vars(self._observable).update(clock)
        self._sensor.scenes, self._sensor.lent = scenes, True


class LiberoSimulator:
    """A scene takes over 1 GiB, so it is kept only while an episode runs on it, or it was the last one used."""

    def __init__(self, suite: Scenes, cameras: tuple[str, ...], image_size: int) -> None:
        self._suite, self._cameras, self._image_size = suite, cameras, image_size if cameras else None
        self._stages: weakref.WeakValueDictionary[int, CompiledScene] = weakref.WeakValueDictionary()
        self._last: CompiledScene | None = None

    def start(self, episode: Episode) -> LiberoWorld:
        self._last = self._stages.get(episode.task)
        if self._last is None:
            gc.collect()  # robosuite's objects form cycles, which would keep a dropped scene's memory
            self._last = self._stages[episode.task] = CompiledScene(self._suite, episode.task, self._image_size)
        return LiberoWorld(self._last, episode, self._cameras)

    def close(self) -> None:
        for stage in self._stages.values():
            if stage.renderer:
                stage.renderer.close()
        self._stages.clear()
        self._last = None
