"""Reinforcement learning for vision-language-action robot policies."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vla_rl.errors import UserError
    from vla_rl.policies.loading import load_policy
    from vla_rl.sim.gymnasium.env import make_env
    from vla_rl.sim.gymnasium.vector_env import make_vector_env

__version__ = "0.2.0"
__all__ = ["UserError", "load_policy", "make_env", "make_vector_env"]

# By default torch's idle OpenMP threads spin. Beside other jobs, that takes the cores from the threads that have work.
# OpenMP reads this once, when torch loads it. Every command and every Ray actor imports this package before that.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# These are imported on first use, because simulator workers and `--help` import this package and must not load torch.
_LAZY_IMPORTS = {
    "UserError": "vla_rl.errors",
    "load_policy": "vla_rl.policies.loading",
    "make_env": "vla_rl.sim.gymnasium.env",
    "make_vector_env": "vla_rl.sim.gymnasium.vector_env",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'vla_rl' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
