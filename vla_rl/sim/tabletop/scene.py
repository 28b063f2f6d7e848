"""Turning a scene file into a MuJoCo model."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.config.fields import RendererName
from vla_rl.sim.perturbation.appearance import Appearance
from vla_rl.sim.rendering.factory import create_renderer
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.tabletop.scene_file import Object, Region, Scene


class CompiledScene:
    """The model and the renderer that the episodes of a scene share. Without an image size, there is no renderer."""

    def __init__(self, scene: Scene, image_size: int | None, renderer: RendererName = "opengl") -> None:
        self.model = _compile_model(scene)
        self.object_geoms = {name: self.model.geom(f"object {name}").id for name in scene.objects}
        self.finger_geoms = {self.model.geom(side).id for side in ("left", "right")}
        self.table_geom = self.model.geom("table").id
        self.hand_body = self.model.body("hand").id
        self.substeps = round(1 / LIBERO_ROBOT.fps / self.model.opt.timestep)

        self._renderer = None
        if image_size:
            self._renderer = create_renderer(renderer, self.model, image_size)
            self._capture = self._renderer.new_capture()

    def render(self, data: Any, camera: str, appearance: Appearance | None = None) -> np.ndarray:
        """Return an upright image of an episode's `MjData`."""
        assert self._renderer, "the simulator was opened without cameras"
        if appearance:
            appearance.capture(self._renderer, data, camera, self._capture)
        else:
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
