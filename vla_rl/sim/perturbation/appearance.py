"""How a perturbed episode looks. It is applied to captures and frames, so physics and both renderers are untouched."""

from contextlib import nullcontext
from typing import Any

import mujoco
import numpy as np
from PIL import Image, ImageFilter

from vla_rl.sim.perturbation.draw import Part, Perturbation
from vla_rl.sim.perturbation.poses import UP, CameraPose, camera_at, rotation_matrix
from vla_rl.sim.rendering.capture import geom_table
from vla_rl.sim.rendering.renderer import Renderer
from vla_rl.sim.robot import LIBERO_ROBOT

_RISE_SHARE = 1 / 3  # of `camera_angle`
_TINT_SHARE = 1 / 3  # of `light`: how far a light's channels change, each by itself
_LIGHT_DEGREES = 45  # at `light=1`
_BLUR_SIDE = 256  # `blur` is in pixels of a frame this large


class Appearance:
    def __init__(self, perturbation: Perturbation, model: Any, scene_camera: str, table_centre: np.ndarray) -> None:
        limits = perturbation.limits
        self._perturbation = perturbation
        self._limits = limits
        self._scene_camera = scene_camera
        self._table_centre = table_centre

        self._camera_draws = perturbation.rng(Part.CAMERA).uniform(-1, 1, 5)
        rng = perturbation.rng(Part.LIGHT)
        lights = model.nlight + 1  # and the headlight
        brightness = 1 + limits.light * rng.uniform(-1, 1, (lights, 1))
        self._light_gains = brightness * (1 + _TINT_SHARE * limits.light * rng.uniform(-1, 1, (lights, 3)))
        self._light_turns = [_draw_rotation(rng, _LIGHT_DEGREES * limits.light) for _ in range(lights)]
        self._geom_gains = _draw_geom_gains(perturbation.rng(Part.COLOR), model, limits.color)
        self._noise, self._blur = perturbation.rng(Part.IMAGE).random(2) * (limits.noise, limits.blur)

    def capture(self, renderer: Renderer, data: Any, camera: str, capture: Any) -> None:
        """Do as `Renderer.capture` does."""
        moves = camera == self._scene_camera and (
            self._limits.camera_angle or self._limits.camera_distance or self._limits.camera_aim
        )
        view = data.camera(camera)
        with camera_at(view, self._move(CameraPose.read(view))) if moves else nullcontext():
            renderer.capture(data, camera, capture)
        if self._limits.light:
            self._relight(capture)
        if self._limits.color:
            self._recolor(capture)

    def degrade(self, frame: np.ndarray, camera: str, step: int) -> np.ndarray:
        """Blur the frame of the robot's `camera`, and add the noise of this step."""
        if self._blur:
            blur = ImageFilter.GaussianBlur(float(self._blur) * len(frame) / _BLUR_SIDE)
            frame = np.asarray(Image.fromarray(frame).filter(blur))
        if self._noise:
            rng = self._perturbation.rng(Part.PIXELS, LIBERO_ROBOT.cameras.index(camera), step)
            noisy = frame + np.float32(self._noise) * rng.standard_normal(frame.shape, np.float32)
            frame = noisy.round().clip(0, 255).astype(np.uint8)
        return frame

    def _move(self, pose: CameraPose) -> CameraPose:
        limits = self._limits
        centre = self._table_centre
        orbit, rise, distance, pan, tilt = self._camera_draws
        pose = pose.turned(pose.right, rise * _RISE_SHARE * limits.camera_angle, centre)
        pose = pose.turned(UP, orbit * limits.camera_angle, centre)
        pose = pose._replace(position=centre + (1 + distance * limits.camera_distance) * (pose.position - centre))
        pose = pose.turned(pose.right, tilt * limits.camera_aim, pose.position)
        return pose.turned(UP, pan * limits.camera_aim, pose.position)

    def _relight(self, capture: Any) -> None:
        lights = capture.lights[: capture.nlight]
        for light, gains, turn in zip(lights, self._light_gains, self._light_turns, strict=False):
            light.ambient *= gains
            light.diffuse *= gains
            light.specular *= gains
            light.dir = turn @ light.dir

    def _recolor(self, capture: Any) -> None:
        geoms = geom_table(capture)
        is_geom = geoms["objtype"] == mujoco.mjtObj.mjOBJ_GEOM.value  # the others are sites
        geoms["rgba"][is_geom, :3] *= self._geom_gains[geoms["objid"][is_geom]]


def _draw_rotation(rng: np.random.Generator, max_degrees: float) -> np.ndarray:
    axis = rng.standard_normal(3)
    return rotation_matrix(axis / np.linalg.norm(axis), rng.uniform(0, max_degrees))


def _draw_geom_gains(rng: np.random.Generator, model: Any, limit: float) -> np.ndarray:
    """Return [geoms, 3]. A body's geoms change alike. Those without a body, such as walls, each draw their own."""
    body_gains, own_gains = (1 + limit * rng.uniform(-1, 1, (count, 3)) for count in (model.nbody, model.ngeom))
    has_body = model.geom_bodyid[:, None] > 0
    return np.where(has_body, body_gains[model.geom_bodyid], own_gains)
