"""Tabletop physics and goals. Episodes of one scene share its compiled model and renderer."""

import copy
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.rendering.opengl import Renderer
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.stability import has_diverged
from vla_rl.sim.tabletop.scene import FINGER_OPEN, compile_scene, draw_start
from vla_rl.sim.tabletop.suite import Scene, TabletopSuite

# As in LIBERO, a full action sets a goal this far (metres, radians) from the present pose, and one step gets part way.
ACTION_SCALE = np.array([0.05, 0.05, 0.05, 0.5, 0.5, 0.5])
LIFT_HEIGHT = 0.06


class _Stage:
    """What the episodes of a scene share."""

    def __init__(self, scene: Scene, image_size: int | None) -> None:
        self.model = compile_scene(scene)
        self.renderer = Renderer(self.model, image_size) if image_size else None
        self.picture = self.renderer.new_scene() if self.renderer else None
        self.geoms = {name: self.model.geom(f"object {name}").id for name in scene.objects}
        self.fingers = {self.model.geom(side).id for side in ("left", "right")}
        self.table = self.model.geom("table").id
        self.hand = self.model.body("hand").id
        self.substeps = round(1 / LIBERO_ROBOT.control_hz / self.model.opt.timestep)


class TabletopWorld:
    def __init__(self, stage: _Stage, scene: Scene, goal: tuple[tuple[str, ...], ...], qpos: np.ndarray) -> None:
        self.scene, self.goal = scene, goal
        self._stage = stage
        self.data: Any = mujoco.MjData(stage.model)
        self.data.qpos[:] = qpos
        mujoco.mj_forward(stage.model, self.data)

    def step(self, action: np.ndarray) -> Ending | None:
        model, data = self._stage.model, self.data
        data.ctrl[:6] = data.qpos[:6] + ACTION_SCALE * action[:6].clip(-1, 1)
        data.ctrl[6:] = 0 if action[6] > 0 else FINGER_OPEN
        mujoco.mj_step(model, data, self._stage.substeps)
        if has_diverged(data):
            return Ending.FAULT
        return Ending.SUCCESS if all(self.holds(*predicate) for predicate in self.goal) else None

    def snapshot(self) -> Any:
        return copy.copy(self.data)

    def restore(self, snapshot: Any) -> None:
        self.data = copy.copy(snapshot)

    def state(self) -> np.ndarray:
        axis_angle = np.empty(3)
        mujoco.mju_quat2Vel(axis_angle, self.data.xquat[self._stage.hand], 1)
        return np.concatenate([self.data.qpos[:3], axis_angle, self.data.qpos[6:8] * (1, -1)])

    def image(self, camera: str) -> np.ndarray:
        assert self._stage.renderer, "the simulator was opened without cameras"
        self._stage.renderer.capture(self.data, camera, self._stage.picture)
        return self._stage.renderer.draw(self._stage.picture)[::-1]

    def position(self, name: str) -> np.ndarray:
        return self.data.geom_xpos[self._stage.geoms[name]]

    def rotation(self, name: str) -> np.ndarray:
        return self.data.geom_xmat[self._stage.geoms[name]].reshape(3, 3)

    def grasped(self, name: str) -> bool:
        return self._stage.fingers <= self._touching(name)

    def holds(self, predicate: str, name: str, target: str = "") -> bool:
        position = self.position(name)
        if predicate == "lifted":
            return bool(position[2] - self.scene.objects[name].size[2] / 2 >= LIFT_HEIGHT) and self.grasped(name)
        if predicate == "on":
            offset = position - self.position(target)
            placed = offset[2] > 0 and np.hypot(*offset[:2]) <= min(self.scene.objects[target].size[:2]) / 2
            support = self._stage.geoms[target]
        else:
            region = self.scene.regions[target]
            placed = region.x[0] <= position[0] <= region.x[1] and region.y[0] <= position[1] <= region.y[1]
            support = self._stage.table
        if not placed:
            return False
        touching = self._touching(name)
        return support in touching and not touching & self._stage.fingers

    def _touching(self, name: str) -> set[int]:
        pairs = self.data.contact.geom
        return set(pairs[(pairs == self._stage.geoms[name]).any(axis=1)].ravel().tolist())


class TabletopSimulator:
    def __init__(self, suite: TabletopSuite, image_size: int | None) -> None:
        self._suite, self._image_size = suite, image_size
        self._stages: dict[int, _Stage] = {}

    def start(self, episode: Episode) -> TabletopWorld:
        scene = self._suite.scenes[episode.task]
        if id(scene) not in self._stages:
            self._stages[id(scene)] = _Stage(scene, self._image_size)
        # Evaluation states and drawn ones come from separate random streams. Neither depends on the task, so tasks
        # that share a scene share their starts, and only the instruction tells them apart.
        key = [episode.seed, episode.reset_index, 1] if episode.init_state is None else [episode.init_state, 0, 2]
        goal = scene.tasks[self._suite.tasks[episode.task].name].goal
        return TabletopWorld(self._stages[id(scene)], scene, goal, draw_start(scene, np.random.default_rng(key)))

    def close(self) -> None:
        while self._stages:
            if renderer := self._stages.popitem()[1].renderer:
                renderer.close()
