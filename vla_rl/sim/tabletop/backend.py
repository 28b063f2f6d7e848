"""Finds the shipped tabletop suite, and a user's scene files."""

from dataclasses import replace
from pathlib import Path

from vla_rl.files import shipped
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.perturbation.draw import Perturber
from vla_rl.sim.perturbation.options import PerturbOptions
from vla_rl.sim.protocol import Suite
from vla_rl.sim.tabletop.suite import load_suite


class TabletopBackend(SimulatorBackend):
    suites = ("tabletop",)
    options = PerturbOptions

    def load(self, name: str, options: PerturbOptions) -> Suite:
        path = shipped("envs") / name if name in self.suites else Path(name)
        suite = load_suite(name, path, options.renderer)
        return replace(suite, perturber=Perturber.load(options.perturb))
