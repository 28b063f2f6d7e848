"""A task's compiled robosuite scene: exact resets without rebuilding it, and snapshots of the episode on it."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import mujoco
import numpy as np

from vla_rl.sim.libero.contacts import ContactCheck
from vla_rl.sim.rendering.renderer import Renderer

_MODEL_STATE = ("body_pos", "body_quat", "site_rgba")  # resets move fixtures, and a stove glows, in the model itself
_PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION
_PLACEMENT_TRIES = 100


class Scenes(Protocol):
    """What a suite tells the simulator."""

    @property
    def stepping(self) -> str: ...

    def build(self, task: int) -> Any:
        """The robosuite environment, with soft resets and no renderer of its own."""

    def evaluation_states(self, task: int) -> np.ndarray | None: ...


class Physics(NamedTuple):
    state: np.ndarray
    model: dict[str, np.ndarray]
    controller: Any  # its goals, and its last reading
    grip: np.ndarray  # the gripper's command is integrated over substeps


@contextmanager
def _global_seed(seed: int | list[int]) -> Iterator[None]:
    """robosuite draws from NumPy's global generator, which belongs to the caller."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


class CompiledScene:
    """It holds one episode at a time."""

    def __init__(self, suite: Scenes, task: int, image_size: int | None) -> None:
        with _global_seed(0):
            self.env = suite.build(task)
        self.robot, self.model, self.data = self.env.robots[0], self.env.sim.model._model, self.env.sim.data._data
        self.occupant: weakref.ref[Any] | None = None
        self._evaluation_states = suite.evaluation_states(task)
        self._is_libero = hasattr(self.env, "object_property_initializers")
        self._samplers = list(self.env.object_property_initializers) if self._is_libero else []
        # PickPlace switches some of its own observables when it resets, so they must be there then.
        self._reset_observables = {} if self._is_libero else self.env._observables
        self._as_built = self.save().model
        self.loop = None
        if suite.stepping == "compiled":
            from vla_rl.sim.libero.control import CompiledLoop

            self.loop = CompiledLoop(self.env)
            self.env.check_contact = ContactCheck(self.model, self.data)
        self.renderer = None
        if image_size:
            # From 3.3.3 MuJoCo reads some textures as sRGB, which darkens the frames that policies were trained on.
            self.model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
            self.renderer = Renderer(self.model, image_size)
            self.renderer.options.geomgroup[0] = 0  # collision shapes
            weakref.finalize(self, self.renderer.close)  # at once, not whenever robosuite's cycles are collected

    def save(self) -> Physics:
        state = np.empty(mujoco.mj_stateSize(self.model, _PHYSICS))
        mujoco.mj_getState(self.model, self.data, state, _PHYSICS)
        model = {name: getattr(self.model, name).copy() for name in _MODEL_STATE}
        # A shallow copy will do: the controller replaces its arrays and never writes into them.
        return Physics(state, model, copy.copy(self.robot.controller), self.robot.gripper.current_action.copy())

    def load(self, physics: Physics) -> None:
        mujoco.mj_setState(self.model, self.data, physics.state, _PHYSICS)
        self._set_model(physics.model)
        self.robot.controller, self.robot.gripper.current_action = copy.copy(physics.controller), physics.grip.copy()

    def _set_model(self, state: dict[str, np.ndarray]) -> None:
        for name, values in state.items():
            getattr(self.model, name)[:] = values

    def begin(self, seed: int, reset_index: int, init_state: int | None) -> None:
        stored, sim, observables = self._evaluation_states, self.env.sim, self.env._observables
        self.env._observables = self._reset_observables | observables
        if init_state is not None and stored is None:
            self._reset([init_state, 2], 0)  # seeded by a list, a stream that no whole-number seed gives
        else:
            self._reset(seed, reset_index)
        self.env._observables = observables
        if self._is_libero:
            # LIBERO's `set_init_state`. A drawn start goes through it too, since it also moves the observation clock.
            sim.set_state_from_flattened(
                sim.get_state().flatten() if init_state is None or stored is None else stored[init_state]
            )
            sim.forward()
            self.finish_step()
            self.env._update_observables(force=True)

    def _reset(self, seed: int | list[int], reset_index: int) -> None:
        """What seeding a new stock environment and hard-resetting it `reset_index + 1` times would leave."""
        from robosuite.utils.errors import RandomizationError

        done = 0
        with _global_seed(seed):
            for attempt in range(reset_index + _PLACEMENT_TRIES):
                # Each stock reset appends another copy of the drawer and stove samplers, which shifts the stream.
                if self._is_libero:
                    self.env.object_property_initializers = self._samplers * (attempt + 2)
                self._set_model(self._as_built)
                self.robot.gripper.current_action = np.zeros(self.robot.gripper.dof)
                try:
                    self.env.reset()
                except RandomizationError:
                    continue
                if done == reset_index:
                    return
                done += 1
        raise RuntimeError(
            f"The objects could not be placed in {_PLACEMENT_TRIES} tries. Their regions may be too small."
        )

    def finish_step(self) -> bool:
        """Whether the goal holds."""
        if self._is_libero:
            self.env._post_process()
        return bool(self.env._check_success())
