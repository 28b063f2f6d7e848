"""Finds gymnasium environments, named `gym:Id`, `gym:module:name` or `gym:file.py:name`."""

from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.gymnasium.options import GymOptions
from vla_rl.sim.gymnasium.suite import PREFIX, absolute_name, load_suite
from vla_rl.sim.protocol import Suite


class GymBackend(SimulatorBackend):
    options = GymOptions

    def canonical_name(self, typed: str) -> str | None:
        return absolute_name(typed) if typed.startswith(PREFIX) else None

    def imports_code(self, name: str) -> bool:
        return name.startswith(PREFIX)

    def load(self, name: str, options: GymOptions) -> Suite:
        return load_suite(name, options)
