"""What the cameras of one episode show."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.sim.libero.variation import SensorNoise
from vla_rl.sim.perturbation.appearance import Appearance
from vla_rl.sim.perturbation.poses import CameraPose, camera_at
from vla_rl.sim.rendering.renderer import Renderer

SCENE_CAMERA = "agentview"
_CAMERA_NAMES = {"scene": SCENE_CAMERA, "wrist": "robot0_eye_in_hand"}


@dataclass(frozen=True)
class Cameras:
    """The task's own changes come first, and what the episode drew goes on top."""

    scene_pose: CameraPose | None = None
    sensor_noise: SensorNoise | None = None
    appearance: Appearance | None = None

    def capture(self, renderer: Renderer, data: Any, camera: str, capture: Any) -> None:
        with camera_at(data.camera(SCENE_CAMERA), self.scene_pose) if self.scene_pose else nullcontext():
            if self.appearance:
                self.appearance.capture(renderer, data, _CAMERA_NAMES[camera], capture)
            else:
                renderer.capture(data, _CAMERA_NAMES[camera], capture)

    def draw(self, renderer: Renderer, camera: str, capture: Any, step: int) -> np.ndarray:
        frame = renderer.draw(capture)
        if self.sensor_noise and camera == "scene":
            frame = self.sensor_noise.corrupt(frame, step)
        if self.appearance:
            frame = self.appearance.degrade(frame, camera, step)
        return frame[::-1, ::-1]  # published policies see the raw frame turned by 180 degrees
