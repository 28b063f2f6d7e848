"""Finds the shipped tabletop suite, and a user's scene files."""

from pathlib import Path

from vla_rl.files import shipped
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.protocol import Suite
from vla_rl.sim.rendering.options import RendererOptions
from vla_rl.sim.tabletop.suite import load_suite


class TabletopBackend(SimulatorBackend):
    suites = ("tabletop",)
    options = RendererOptions

    def load(self, name: str, options: RendererOptions) -> Suite:
        path = shipped("envs") / name if name in self.suites else Path(name)
        return load_suite(name, path, options.renderer)
