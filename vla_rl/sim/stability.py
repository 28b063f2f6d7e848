"""Noticing when MuJoCo's physics has broken down."""

from typing import Any

import mujoco

# MuJoCo's warnings of a NaN, infinite or huge number in the positions, velocities, accelerations or controls.
_BAD_NUMBER_WARNINGS = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADCTRL) + 1)


def has_diverged(data: Any) -> bool:
    """Return whether the physics has diverged since the last call, and clear MuJoCo's count of it.

    MuJoCo raises no error for that. It only warns, puts everything back at its origin, and carries on.
    """
    counts = data.warning.number[_BAD_NUMBER_WARNINGS]
    diverged = bool(counts.any())
    counts[:] = 0
    return diverged
