"""Tabletop physics and goals. Episodes of one scene share its compiled model and renderer."""

import copy
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from vla_rl.config.fields import RendererName
from vla_rl.sim.perturbation.appearance import Appearance
from vla_rl.sim.perturbation.draw import Perturber
from vla_rl.sim.protocol import Ending, Episode, Manipulation, Task, World
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.stability import has_diverged
from vla_rl.sim.tabletop.scene import CompiledScene
from vla_rl.sim.tabletop.scene_file import Condition, Scene
from vla_rl.sim.tabletop.starts import FINGER_OPEN, sample_initial_qpos

# As in LIBERO, a full action sets a goal this far (metres, radians) from the present pose, and one step gets part way.
ACTION_SCALE = np.array([0.05, 0.05, 0.05, 0.5, 0.5, 0.5])
LIFT_HEIGHT = 0.06  # metres from the table to the underside of a lifted object
_CORNER_RADIUS = 0.02  # metres by which `on` rounds off a box's top, since an object over a corner is about to fall

# The robot's columns in `qpos` and `ctrl`. An action has the same pose columns, then one for the gripper.
_POSITION = slice(0, 3)
_ROTATION = slice(3, 6)
_POSE = slice(0, 6)
_FINGERS = slice(6, 8)
_GRIPPER = 6


class TabletopWorld(World):
    """One episode, with its own `MjData`."""

    def __init__(
        self,
        compiled: CompiledScene,
        scene: Scene,
        goal: tuple[Condition, ...],
        qpos: np.ndarray,
        appearance: Appearance | None,
    ) -> None:
        self.scene = scene
        self.goal = goal
        self._compiled = compiled
        self._appearance = appearance
        self.data: Any = mujoco.MjData(compiled.model)
        self.data.qpos[:] = qpos
        mujoco.mj_forward(compiled.model, self.data)

    def step(self, action: np.ndarray) -> Ending | None:
        data = self.data
        data.ctrl[_POSE] = data.qpos[_POSE] + ACTION_SCALE * action[_POSE].clip(-1, 1)
        data.ctrl[_FINGERS] = 0 if action[_GRIPPER] > 0 else FINGER_OPEN
        mujoco.mj_step(self._compiled.model, data, self._compiled.substeps)
        if has_diverged(data):
            return Ending.FAULT
        return Ending.SUCCESS if self.first_unmet_condition() is None else None

    def manipulation(self) -> Manipulation:
        targets = {condition[1] for condition in self.goal}
        fingers = self._compiled.finger_geoms
        return Manipulation(
            touches_target=any(not fingers.isdisjoint(self._contact_geoms(name)) for name in targets),
            holds_target=any(map(self.is_grasped, targets)),
            holds_other=any(map(self.is_grasped, self.scene.objects.keys() - targets)),
            conditions=tuple(bool(self._holds(*condition)) for condition in self.goal),
        )

    def object_position(self) -> tuple[float, float]:
        x, y, _ = self.position(self.goal[0][1]).tolist()
        return x, y

    def snapshot(self) -> Any:
        return copy.copy(self.data), self._appearance

    def restore(self, snapshot: Any) -> None:
        data, self._appearance = snapshot
        self.data = copy.copy(data)

    def state(self) -> np.ndarray:
        axis_angle = np.empty(3)
        mujoco.mju_quat2Vel(axis_angle, self.data.xquat[self._compiled.hand_body], 1)
        fingers = self.data.qpos[_FINGERS] * (1, -1)  # LIBERO's second finger opens towards negative values
        return np.concatenate([self.hand_position, axis_angle, fingers])

    def image(self, camera: str) -> np.ndarray:
        frame = self._compiled.render(self.data, camera, self._appearance)
        if self._appearance is None:
            return frame
        step = round(self.data.time * LIBERO_ROBOT.fps)
        return self._appearance.degrade(frame, camera, step)

    @property
    def hand_position(self) -> np.ndarray:
        return self.data.qpos[_POSITION]

    @property
    def hand_angles(self) -> np.ndarray:
        """The hand's hinge joints about x, y and z, in radians."""
        return self.data.qpos[_ROTATION]

    def position(self, name: str) -> np.ndarray:
        """Return the centre of an object."""
        return self.data.geom_xpos[self._compiled.object_geoms[name]]

    def rotation(self, name: str) -> np.ndarray:
        """Return the rotation matrix of an object."""
        return self.data.geom_xmat[self._compiled.object_geoms[name]].reshape(3, 3)

    def underside_height(self, name: str) -> float:
        return self.position(name)[2] - self.scene.objects[name].half_height

    def is_grasped(self, name: str) -> bool:
        return self._compiled.finger_geoms.issubset(self._contact_geoms(name))

    def first_unmet_condition(self) -> Condition | None:
        """Return the first part of the goal that does not hold, or None if the goal is reached."""
        for condition in self.goal:
            if not self._holds(*condition):
                return condition
        return None

    def _holds(self, predicate: str, name: str, target: str = "") -> bool:
        if predicate == "lifted":
            return self.underside_height(name) >= LIFT_HEIGHT and self.is_grasped(name)
        if predicate == "on":
            return self._is_above(name, target) and self._rests_on(name, self._compiled.object_geoms[target])
        x, y, _ = self.position(name)
        return self.scene.regions[target].contains(x, y) and self._rests_on(name, self._compiled.table_geom)

    def _is_above(self, name: str, target: str) -> bool:
        """Whether an object's centre is over the target's top, which is all within a radius of an inner rectangle."""
        support = self.scene.objects[target]
        half_x, half_y, _ = np.array(support.size) / 2
        radius = half_x if support.shape == "cylinder" else min(half_x, half_y, _CORNER_RADIUS)
        inner_corner = np.array([half_x - radius, half_y - radius, 0])

        offset = self.position(name) - self.position(target)
        rotation = self.rotation(target)
        nearest_inner_point = rotation @ (rotation.T @ offset).clip(-inner_corner, inner_corner)
        gap = offset - nearest_inner_point
        return offset[2] > 0 and np.hypot(*gap[:2]) <= radius

    def _rests_on(self, name: str, support_geom: int) -> bool:
        """Whether an object touches its support, and the fingers have let go of it."""
        contact_geoms = self._contact_geoms(name)
        return support_geom in contact_geoms and contact_geoms.isdisjoint(self._compiled.finger_geoms)

    def _contact_geoms(self, name: str) -> set[int]:
        """Return both geoms of every contact that an object is part of."""
        pairs = self.data.contact.geom  # [contacts, 2]
        involves_object = (pairs == self._compiled.object_geoms[name]).any(axis=1)
        return set(pairs[involves_object].ravel().tolist())


class TabletopSimulator:
    """Compiles each scene when an episode first needs it. `scenes` holds the scene of each task."""

    def __init__(
        self,
        tasks: Sequence[Task],
        scenes: Sequence[Scene],
        image_size: int | None,
        renderer: RendererName,
        perturber: Perturber,
    ) -> None:
        self._tasks = tasks
        self._scenes = scenes
        self._image_size = image_size
        self._renderer = renderer
        self._perturber = perturber
        self._compiled_scenes: dict[int, CompiledScene] = {}  # by the `id` of the scene, which is not hashable

    def start(self, episode: Episode) -> TabletopWorld:
        scene = self._scenes[episode.task]
        if id(scene) not in self._compiled_scenes:
            self._compiled_scenes[id(scene)] = CompiledScene(scene, self._image_size, self._renderer)
        compiled = self._compiled_scenes[id(scene)]
        task = self._tasks[episode.task]
        qpos = sample_initial_qpos(scene, task.name, _initial_state_rng(episode))

        appearance = None
        perturbation = self._perturber.draw(task, episode)
        if perturbation:
            qpos[_POSITION] += perturbation.hand_offset()
            appearance = Appearance(perturbation, compiled.model, "scene", table_centre=np.zeros(3))
        return TabletopWorld(compiled, scene, scene.tasks[task.name].goal, qpos, appearance)

    def close(self) -> None:
        while self._compiled_scenes:
            _, compiled = self._compiled_scenes.popitem()
            compiled.close()


def _initial_state_rng(episode: Episode) -> np.random.Generator:
    """Return the generator of an episode's start. Evaluation states and sampled ones come from separate streams.

    Neither depends on the task, so tasks that share a scene share their starts, and only the instruction tells them
    apart.
    """
    if episode.init_state is None:
        return np.random.default_rng([episode.seed, episode.reset_index, 1])
    return np.random.default_rng([episode.init_state, 0, 2])
