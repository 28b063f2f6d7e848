"""LIBERO, with any number of episodes on one compiled scene.

States and pixels equal those of a stock environment that is seeded, hard-reset and rendered at every step.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from vla_rl.sim.libero.stock import import_libero
from vla_rl.sim.libero.suite import LiberoSuite
from vla_rl.sim.protocol import CONTROL_HZ, Episode
from vla_rl.sim.rendering import Renderer

_CAMERA_NAMES = {"scene": "agentview", "wrist": "robot0_eye_in_hand"}
_MODEL_STATE = ("body_pos", "body_quat", "site_rgba")  # resets move fixtures, and a stove glows, in the model itself
_PLACEMENT_TRIES = 100


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """LIBERO draws from NumPy's global generator, which belongs to the caller."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


def axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """From (w, x, y, z). The sign is left as it is, because published policies were trained on it that way."""
    w = float(np.clip(quaternion[0], -1, 1))
    sine = math.sqrt(1 - w * w)
    return quaternion[1:] * 2 * math.acos(w) / sine if sine else np.zeros(3)


class _Stage:
    """A task's compiled scene. It holds one episode at a time, and the others wait as snapshots."""

    def __init__(self, wrappers: ModuleType, suite: LiberoSuite, task: int, image_size: int | None) -> None:
        import mujoco

        with _global_seed(0):
            self.stock = wrappers.ControlEnv(
                str(suite.bddl_file(task)),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                hard_reset=False,
                ignore_done=True,
            )
        self.env = self.stock.env
        self.robot, self.model, self.data = self.env.robots[0], self.env.sim.model._model, self.env.sim.data._data
        self.evaluation_states = suite.evaluation_states(task)
        self.current: weakref.ref[LiberoWorld] | None = None
        self._samplers = list(self.env.object_property_initializers)
        self._as_built = self.model_state()
        self.loop = None
        if suite.stepping == "compiled":
            from vla_rl.sim.libero.control import CompiledLoop

            self.loop = CompiledLoop(self.env)
        self.renderer = None
        if image_size:
            # From 3.3.3 MuJoCo reads some textures as sRGB, which darkens the frames that policies were trained on.
            self.model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
            self.renderer = Renderer(self.model, image_size)
            self.renderer.options.geomgroup[0] = 0  # collision shapes
            weakref.finalize(self, self.renderer.close)  # at once, not whenever robosuite's cycles are collected

    def model_state(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.model, name).copy() for name in _MODEL_STATE}

    def set_model_state(self, state: dict[str, np.ndarray]) -> None:
        for name, values in state.items():
            getattr(self.model, name)[:] = values

    def reset(self, seed: int, reset_index: int) -> None:
        """What seeding a new stock environment and hard-resetting it `reset_index + 1` times would leave."""
        from robosuite.utils.errors import RandomizationError

        done = 0
        with _global_seed(seed):
            for attempt in range(reset_index + _PLACEMENT_TRIES):
                # Each stock reset appends another copy of the drawer and stove samplers, which shifts the stream.
                self.env.object_property_initializers = self._samplers * (attempt + 2)
                self.set_model_state(self._as_built)
                self.robot.gripper.current_action = np.zeros(self.robot.gripper.dof)
                try:
                    self.env.reset()
                except RandomizationError:
                    continue
                if done == reset_index:
                    return
                done += 1
        raise RuntimeError(f"LIBERO could not place the objects in {_PLACEMENT_TRIES} tries.")


class _Sensor:
    """Records what an observation needs at the moment when robosuite samples one, which is before a step's last
    substep. Drawing waits until an image is asked for."""

    __modality__ = "state"

    def __init__(self, stage: _Stage, cameras: tuple[str, ...]) -> None:
        self._robot, self._data, self._renderer = stage.robot, stage.data, stage.renderer
        self.catch_up: Callable[[], None] = lambda: None  # runs the substeps that are due, where those wait
        self.scenes = {camera: stage.renderer.new_scene() for camera in cameras if stage.renderer}

    def __call__(self, _cache: dict[str, Any]) -> np.ndarray:
        self.catch_up()
        robot, data = self._robot, self._data
        for camera, scene in self.scenes.items():
            assert self._renderer
            self._renderer.capture(data, _CAMERA_NAMES[camera], scene)
        rotation = axis_angle(data.body(robot.robot_model.eef_name).xquat)
        return np.concatenate(
            [data.site_xpos[robot.eef_site_id], rotation, data.qpos[robot._ref_gripper_joint_pos_indexes]]
        )


class LiberoWorld:
    def __init__(self, stage: _Stage, episode: Episode, cameras: tuple[str, ...]) -> None:
        from robosuite.utils.observables import Observable

        self.stage = stage
        self._sensor = _Sensor(stage, cameras)
        self._observable = Observable("state", self._sensor, sampling_rate=CONTROL_HZ)
        self._snapshot: tuple[Any, ...] | None = None
        self.enter()
        stage.reset(episode.seed, episode.reset_index)
        drawn = episode.init_state is None
        stage.stock.set_init_state(
            stage.stock.get_sim_state() if drawn else stage.evaluation_states[episode.init_state]
        )

    def step(self, action: np.ndarray) -> bool:
        stage = self.enter()
        if stage.loop is None:
            return bool(stage.env.step(action)[2])
        advance, done, due = stage.loop.begin(action), 0, 0

        def catch_up() -> None:
            nonlocal done
            advance(done, due)
            done = due

        # robosuite's own clock says after which substep to observe. Physics runs in one go up to there, then on.
        self._sensor.catch_up = catch_up
        for _ in range(stage.loop.substeps):
            due += 1
            self._observable.update(stage.env.model_timestep, {})
        catch_up()
        stage.env._post_process()
        return bool(stage.env._check_success())

    def state(self) -> np.ndarray:
        return self._observable.obs.copy()

    def image(self, camera: str) -> np.ndarray:
        assert self.stage.renderer, "the simulator was opened without cameras"
        # Published policies see the raw frame turned by 180 degrees.
        return self.stage.renderer.draw(self._sensor.scenes[camera])[::-1, ::-1]

    def enter(self) -> _Stage:
        """Put this episode on the scene."""
        import mujoco

        stage, everything = self.stage, mujoco.mjtState.mjSTATE_INTEGRATION
        leaving = stage.current() if stage.current else None
        if leaving is self:
            return stage
        if leaving is not None:
            physics = np.empty(mujoco.mj_stateSize(stage.model, everything))
            mujoco.mj_getState(stage.model, stage.data, physics, everything)
            # Every reset makes a new controller, so an episode can simply keep its own.
            leaving._snapshot = physics, stage.model_state(), stage.robot.controller, stage.robot.gripper.current_action
        if self._snapshot is not None:
            physics, model_state, stage.robot.controller, stage.robot.gripper.current_action = self._snapshot
            mujoco.mj_setState(stage.model, stage.data, physics, everything)
            stage.set_model_state(model_state)
        stage.env._observables = {"state": self._observable}
        stage.current = weakref.ref(self)
        return stage


class LiberoSimulator:
    """A scene takes about 1.5 GiB, so it is kept only while an episode runs on it, or it was the last one used."""

    def __init__(self, suite: LiberoSuite, cameras: tuple[str, ...], image_size: int) -> None:
        self._wrappers = import_libero(suite.assets)
        self._suite, self._cameras, self._image_size = suite, cameras, image_size if cameras else None
        self._stages: weakref.WeakValueDictionary[int, _Stage] = weakref.WeakValueDictionary()
        self._last: _Stage | None = None

    def start(self, episode: Episode) -> LiberoWorld:
        self._last = self._stages.get(episode.task)
        if self._last is None:
            gc.collect()  # robosuite's objects form cycles, which would keep a dropped scene's memory
            self._last = self._stages[episode.task] = _Stage(
                self._wrappers, self._suite, episode.task, self._image_size
            )
        return LiberoWorld(self._last, episode, self._cameras)

    def close(self) -> None:
        for stage in self._stages.values():
            if stage.renderer:
                stage.renderer.close()
        self._stages.clear()
        self._last = None
