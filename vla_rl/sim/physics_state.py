"""Saving and restoring all that decides how MuJoCo's physics goes on."""

from typing import Any

import mujoco
import numpy as np

INTEGRATION_STATE = mujoco.mjtState.mjSTATE_INTEGRATION  # everything that MuJoCo's next step depends on


def get_physics_state(model: Any, data: Any) -> np.ndarray:
    state = np.empty(mujoco.mj_stateSize(model, INTEGRATION_STATE))
    mujoco.mj_getState(model, data, state, INTEGRATION_STATE)
    return state


def set_physics_state(model: Any, data: Any, state: np.ndarray) -> None:
    """Load a state, and recompute the poses and contacts that follow from it."""
    mujoco.mj_setState(model, data, state, INTEGRATION_STATE)
    mujoco.mj_forward(model, data)
