"""One task's stock environment and renderer, on which any number of episodes take turns."""

import sys
from typing import Any, NamedTuple

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from vla_rl.sim.metaworld.options import MetaWorldOptions
from vla_rl.sim.physics_state import get_physics_state, set_physics_state
from vla_rl.sim.rendering.factory import create_renderer
from vla_rl.sim.rendering.renderer import Renderer
from vla_rl.sim.shared_scene import SharedScene

_MOVED_CORNER2_POSITION = (0.75, 0.075, 0.7)  # where LeRobot and RLinf put it, nearer to the table
_UPSIDE_DOWN_CAMERAS = ("corner", "corner2", "corner3")


class SceneState(NamedTuple):
    """All that an episode changes. A reset places goals and fixtures by moving them in the model."""

    physics: np.ndarray
    body_positions: np.ndarray
    site_positions: np.ndarray
    attributes: dict[str, Any]  # of the stock environment: its goal, and what its reward remembers


class Scene(SharedScene[SceneState]):
    def __init__(self, task_name: str, options: MetaWorldOptions, image_size: int) -> None:
        super().__init__()
        self.task_name = task_name
        self.env = _make_stock_env(task_name)
        self._fresh_state = self.get_state()

        scene_camera: str = options.scene_camera
        if scene_camera == "corner2_moved":
            scene_camera = "corner2"
            self.env.model.camera(scene_camera).pos = _MOVED_CORNER2_POSITION
        self._stock_cameras = {"scene": scene_camera, "wrist": "gripperPOV"}
        self._image_size = image_size
        self._options = options
        self._renderer: Renderer | None = None  # made for the first image
        self._capture: Any = None

    def reset(self, seed: int, earlier_resets: int) -> np.ndarray:
        """Reset as a new environment would, and return the stock observation."""
        self.set_state(self._fresh_state)
        self.env.seed(seed)  # `reset` ignores its own seed
        for _ in range(earlier_resets + 1):
            observation, _ = self.env.reset()
        mujoco.mj_forward(self.env.model, self.env.data)  # or else the first frame shows the goal of another reset
        return observation

    def get_state(self) -> SceneState:
        model = self.env.model
        physics = get_physics_state(model, self.env.data)
        return SceneState(physics, model.body_pos.copy(), model.site_pos.copy(), _copy_attributes(vars(self.env)))

    def set_state(self, state: SceneState) -> None:
        model = self.env.model
        model.body_pos[:] = state.body_positions
        model.site_pos[:] = state.site_positions
        set_physics_state(model, self.env.data, state.physics)
        vars(self.env).clear()
        vars(self.env).update(_copy_attributes(state.attributes))

    def render(self, camera: str) -> np.ndarray:
        if self._renderer is None:
            fast = self._options.render_quality == "fast"
            self._renderer = create_renderer(self._options.renderer, self.env.model, self._image_size, fast)
            self._capture = self._renderer.new_capture()
        stock_camera = self._stock_cameras[camera]
        self._renderer.capture(self.env.data, stock_camera, self._capture)
        stock_frame = self._renderer.draw(self._capture)[::-1]
        return stock_frame[::-1, ::-1] if stock_camera in _UPSIDE_DOWN_CAMERAS else stock_frame

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()


def _make_stock_env(task_name: str) -> Any:
    """Return an environment that draws a new start at each reset. Meta-World's benchmarks freeze 50 of them."""
    env = ALL_V3_ENVIRONMENTS[task_name]()
    env._set_task_called = True
    env._freeze_rand_vec = False
    env.seeded_rand_vec = True
    env.max_path_length = sys.maxsize  # the step limit is the episode's

    # The experts read the goal from the observation. A policy is given only its first values.
    env._partially_observable = False
    del env.sawyer_observation_space  # cached with bounds that clip the goal to zero
    return env


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy the arrays that own their values. Some rewards rely on the others being live views of MuJoCo's memory."""
    copies = dict(attributes)
    for name, value in attributes.items():
        if isinstance(value, np.ndarray) and value.flags.owndata:
            copies[name] = value.copy()
    return copies
