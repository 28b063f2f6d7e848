"""Turning a scene file into a MuJoCo model, and sampling where things start."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.rendering.renderer import Renderer
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.tabletop.scene_file import Object, Region, Scene

# Lengths are in metres.
FINGER_OPEN = 0.045  # the joint position of an open finger
_HAND_START_LOW = (-0.1, -0.04, 0.13)
_HAND_START_HIGH = (-0.04, 0.04, 0.16)
_OBJECT_GAP = 0.035  # between objects at the start, which leaves room for an open finger
_PLACEMENT_ATTEMPTS = 2000


class CompiledScene:
    """The model and the renderer that the episodes of a scene share. Without an image size, there is no renderer."""

    def __init__(self, scene: Scene, image_size: int | None) -> None:
        self.model = _compile_model(scene)
        self.object_geoms = {name: self.model.geom(f"object {name}").id for name in scene.objects}
        self.finger_geoms = {self.model.geom(side).id for side in ("left", "right")}
        self.table_geom = self.model.geom("table").id
        self.hand_body = self.model.body("hand").id
        self.substeps = round(1 / LIBERO_ROBOT.fps / self.model.opt.timestep)

        self._renderer = None
        if image_size:
            self._renderer = Renderer(self.model, image_size)
            self._capture = self._renderer.new_capture()

    def render(self, data: Any, camera: str) -> np.ndarray:
        """Return an upright image of an episode's `MjData`."""
        assert self._renderer, "the simulator was opened without cameras"
        self._renderer.capture(data, camera, self._capture)
        return self._renderer.draw(self._capture)[::-1]

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()


def _compile_model(scene: Scene) -> Any:
    """Return the `MjModel` of the robot, the table and what the scene puts on it."""
    robot_xml = Path(__file__).with_name("robot.xml").read_text()
    spec = mujoco.MjSpec.from_string(robot_xml)
    for region in scene.regions.values():
        _paint_region(spec, region)
    for name, body in scene.objects.items():
        _add_object(spec, name, body)
    return spec.compile()


def _paint_region(spec: Any, region: Region) -> None:
    if region.color is None:
        return
    centre = np.mean([region.x, region.y], axis=1)
    half_size = np.ptp([region.x, region.y], axis=1) / 2
    spec.worldbody.add_site(
        type=mujoco.mjtGeom.mjGEOM_BOX, pos=[*centre, 0], size=[*(half_size + 1e-4), 5e-4], rgba=[*region.color, 1]
    )


def _add_object(spec: Any, name: str, body: Object) -> None:
    half_x, half_y, half_z = np.array(body.size) / 2
    if body.shape == "box":
        geom_type = mujoco.mjtGeom.mjGEOM_BOX
        geom_size = [half_x, half_y, half_z]
    else:
        geom_type = mujoco.mjtGeom.mjGEOM_CYLINDER
        geom_size = [half_x, half_z, 0]  # the radius and half of the height

    free_body = spec.worldbody.add_body()
    free_body.add_freejoint()
    free_body.add_geom(name=f"object {name}", type=geom_type, size=geom_size, rgba=[*body.color, 1], density=600)


def sample_initial_qpos(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return the joints of the hand (6), the fingers (2), then a free joint (7) for each object in the file's order."""
    centres = _sample_object_centres(scene, rng)
    hand_position = rng.uniform(_HAND_START_LOW, _HAND_START_HIGH)
    hand_rotation = (0, 0, 0)

    qpos = [*hand_position, *hand_rotation, FINGER_OPEN, FINGER_OPEN]
    for body, centre in zip(scene.objects.values(), centres, strict=True):
        yaw = np.radians(rng.uniform(-body.yaw, body.yaw))
        quaternion = (np.cos(yaw / 2), 0, 0, np.sin(yaw / 2))
        qpos += [*centre, body.half_height, *quaternion]
    return np.array(qpos)


def _sample_object_centres(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return [objects, 2]: a point in each object's region. All are sampled again until no two are too close."""
    bodies = list(scene.objects.values())
    regions = [scene.regions[body.region] for body in bodies]
    lows = np.array([(region.x[0], region.y[0]) for region in regions])
    highs = np.array([(region.x[1], region.y[1]) for region in regions])

    radii = np.array([max(body.size[:2]) / 2 for body in bodies])
    first, second = np.triu_indices(len(bodies), k=1)  # every pair of objects
    min_distances = radii[first] + radii[second] + _OBJECT_GAP

    for _ in range(_PLACEMENT_ATTEMPTS):
        centres = rng.uniform(lows, highs)
        distances = np.linalg.norm(centres[first] - centres[second], axis=1)
        if (distances >= min_distances).all():
            return centres
    names = ", ".join(scene.objects)
    raise UserError(f"{names} do not fit in their regions {_OBJECT_GAP} m apart. Enlarge the regions.")
