"""A task's compiled robosuite scene: exact resets without rebuilding it, and snapshots of the episode on it."""

import copy
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import mujoco
import numpy as np

from vla_rl.config.fields import RendererName
from vla_rl.errors import UserError
from vla_rl.sim.libero.arm import move_hand
from vla_rl.sim.libero.contacts import ContactCheck
from vla_rl.sim.libero.manipulation import ManipulationReader
from vla_rl.sim.libero.variation import Variation
from vla_rl.sim.perturbation.draw import Perturbation
from vla_rl.sim.physics_state import INTEGRATION_STATE, get_physics_state
from vla_rl.sim.protocol import Episode
from vla_rl.sim.rendering.factory import create_renderer
from vla_rl.sim.rendering.renderer import Renderer
from vla_rl.sim.shared_scene import SharedScene

# The fields of the model that belong to an episode: resets move fixtures, and a stove glows, in the model itself.
_MUTABLE_MODEL_FIELDS = ("body_pos", "body_quat", "site_rgba")
_COLLISION_GEOM_GROUP = 0
_PLACEMENT_ATTEMPTS = 100


class SceneSource(Protocol):
    """What the simulator needs from a suite."""

    @property
    def stepping(self) -> str: ...

    @property
    def renderer(self) -> RendererName: ...

    @property
    def tasks_per_worker(self) -> int: ...

    def build(self, task: int) -> Any:
        """Return a task's robosuite environment, with soft resets and no renderer of its own."""

    def evaluation_states(self, task: int) -> np.ndarray | None:
        """Return a task's stored initial states, if it has any."""

    def scene_key(self, task: int) -> Hashable: ...

    def variation(self, task: int) -> Variation: ...

    def perturbation(self, episode: Episode) -> Perturbation | None: ...


class SceneState(NamedTuple):
    """Everything in a scene that belongs to the episode on it."""

    physics: np.ndarray
    model_fields: dict[str, np.ndarray]
    controller: Any  # robosuite's, with its goals and its last reading
    gripper_command: np.ndarray  # which is integrated over substeps


@contextmanager
def _global_seed(seed: int | list[int]) -> Iterator[None]:
    """Seed NumPy's global generator, from which robosuite draws. It belongs to the caller, so it is restored after."""
    callers_state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(callers_state)


class CompiledScene(SharedScene[SceneState]):
    """A robosuite environment that is built once. It holds one episode at a time, and episodes take turns on it."""

    def __init__(self, source: SceneSource, task: int, image_size: int | None) -> None:
        super().__init__()
        with _global_seed(0):
            self.env = source.build(task)
        self.robot = self.env.robots[0]
        self.model = self.env.sim.model._model
        self.data = self.env.sim.data._data
        self._evaluation_states = source.evaluation_states(task)
        self._initial_model_fields = self._copy_model_fields()
        self._stock_home = np.array(self.robot.init_qpos)

        self._is_libero = hasattr(self.env, "object_property_initializers")
        self._property_samplers = list(self.env.object_property_initializers) if self._is_libero else []
        # robosuite's PickPlace switches some of its own observables when it resets, so they must be there then.
        self._reset_observables = {} if self._is_libero else self.env._observables

        self.compiled_controller = None
        if source.stepping == "compiled":
            from vla_rl.sim.libero.control import CompiledController

            self.compiled_controller = CompiledController(self.env)
            self.env.check_contact = ContactCheck(self.model, self.data)
        self.renderer = self._create_renderer(source.renderer, image_size) if image_size else None

    def _create_renderer(self, name: RendererName, image_size: int) -> Renderer:
        # From 3.3.3 MuJoCo reads some textures as sRGB, which darkens the frames that policies were trained on.
        self.model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
        renderer = create_renderer(name, self.model, image_size)
        renderer.options.geomgroup[_COLLISION_GEOM_GROUP] = 0  # hides them
        # Free it as soon as the scene is dropped, not whenever robosuite's reference cycles are collected.
        weakref.finalize(self, renderer.close)
        return renderer

    def get_state(self) -> SceneState:
        return SceneState(
            physics=get_physics_state(self.model, self.data),
            model_fields=self._copy_model_fields(),
            # A shallow copy will do: the controller replaces its arrays and never writes into them.
            controller=copy.copy(self.robot.controller),
            gripper_command=self.robot.gripper.current_action.copy(),
        )

    def set_state(self, state: SceneState) -> None:
        mujoco.mj_setState(self.model, self.data, state.physics, INTEGRATION_STATE)
        self._set_model_fields(state.model_fields)
        self.robot.controller = copy.copy(state.controller)
        self.robot.gripper.current_action = state.gripper_command.copy()

    def _copy_model_fields(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.model, name).copy() for name in _MUTABLE_MODEL_FIELDS}

    def _set_model_fields(self, fields: dict[str, np.ndarray]) -> None:
        for name, values in fields.items():
            getattr(self.model, name)[:] = values

    @cached_property
    def manipulation(self) -> ManipulationReader:
        return ManipulationReader(self.env, self._is_libero)

    @property
    def table_centre(self) -> np.ndarray:
        names = ("workspace_offset", "table_offset", "bin1_pos")  # LIBERO's, then robosuite's
        return np.array(next(getattr(self.env, name) for name in names if hasattr(self.env, name)), float)

    def written_pose(self, camera: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a camera's position and quaternion as the XML has them. Compiling normalises the quaternion."""
        element = self.env.model.worldbody.find(f"./camera[@name='{camera}']")
        position, quaternion = (np.array(element.get(key).split(), float) for key in ("pos", "quat"))
        return position, quaternion

    def reset(self, episode: Episode, variation: Variation, hand_offset: np.ndarray | None) -> np.random.RandomState:
        """Put the scene in an episode's initial state. Return the rest of the random stream that placed its objects."""
        observables = self.env._observables
        self.env._observables = self._reset_observables | observables
        self.robot.init_qpos = variation.home(self._stock_home)
        stored_state = None
        if episode.init_state is None:
            rng = self._replay_resets(episode.seed, episode.reset_index)
        elif self._evaluation_states is None:
            # The evaluation state is sampled. Seeding with a list gives a stream that no whole-number seed gives.
            rng = self._replay_resets([episode.init_state, 2], reset_index=0)
        else:
            rng = self._replay_resets(episode.seed, episode.reset_index)
            stored_state = self._evaluation_states[episode.init_state]
        self.env._observables = observables

        if self._is_libero:
            self._set_init_state(stored_state)
        if hand_offset is not None:
            move_hand(self.robot, self.model, self.data, hand_offset)
        return rng

    def _set_init_state(self, stored_state: np.ndarray | None) -> None:
        """Do LIBERO's `set_init_state`. A sampled start needs it too, because it also moves the observation clock."""
        sim = self.env.sim
        state = sim.get_state().flatten() if stored_state is None else stored_state
        sim.set_state_from_flattened(state)
        sim.forward()
        self.finish_step()
        self.env._update_observables(force=True)

    def _replay_resets(self, seed: int | list[int], reset_index: int) -> np.random.RandomState:
        """Leave the scene as seeding a new stock environment and hard-resetting it `reset_index + 1` times would."""
        finished_resets = 0
        with _global_seed(seed):
            for attempt in range(reset_index + _PLACEMENT_ATTEMPTS):
                if self._try_reset(attempt):
                    finished_resets += 1
                if finished_resets > reset_index:
                    rest_of_stream = np.random.RandomState()
                    rest_of_stream.set_state(np.random.get_state())
                    return rest_of_stream
        raise UserError(
            f"The objects could not be placed in {_PLACEMENT_ATTEMPTS} tries. Their regions may be too small."
        )

    def _try_reset(self, attempt: int) -> bool:
        """Reset the environment once, and return whether its objects could be placed."""
        from robosuite.utils.errors import RandomizationError

        if self._is_libero:
            # Each stock reset appends another copy of the drawer and stove samplers, which shifts the random stream.
            self.env.object_property_initializers = self._property_samplers * (attempt + 2)
        self._set_model_fields(self._initial_model_fields)
        self.robot.gripper.current_action = np.zeros(self.robot.gripper.dof)
        try:
            self.env.reset()
        except RandomizationError:
            return False
        return True

    def finish_step(self) -> bool:
        """Do what the environment does after a step's physics, and return whether the goal holds."""
        if self._is_libero:
            self.env._post_process()
        return bool(self.env._check_success())
