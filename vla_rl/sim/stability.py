"""Noticing when MuJoCo's physics has broken down."""

from typing import Any

import mujoco

_BAD_NUMBERS = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADCTRL) + 1)


def has_diverged(data: Any) -> bool:
    """Whether it has since the last call. MuJoCo only warns, puts everything back at its origin, and carries on."""
    counts = data.warning.number[_BAD_NUMBERS]
    found = bool(counts.any())
    counts[:] = 0
    return found
