"""Finds LIBERO's and robosuite's suites, the robustness benchmarks, and a user's BDDL files."""

from dataclasses import replace
from pathlib import Path

from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.libero.assets import find_assets
from vla_rl.sim.libero.base_suite import shared_fields
from vla_rl.sim.libero.options import BASE_SUITES, LiberoOptions, PlusOptions, ProOptions
from vla_rl.sim.libero.robosuite_tasks import RobosuiteSuite
from vla_rl.sim.libero.suite import NO_ASSETS, STEP_LIMITS, LiberoSuite, load_bddl, load_suite
from vla_rl.sim.libero.variants import plus, pro
from vla_rl.sim.libero.variants.copies import PLUS, PRO
from vla_rl.sim.protocol import Suite
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec
from vla_rl.sim.task_files import task_files


class LiberoBackend(SimulatorBackend):
    suites = (RobosuiteSuite.name, *STEP_LIMITS)
    options = LiberoOptions

    def canonical_name(self, typed: str) -> str | None:
        spelling = typed.lower().replace("-", "_")
        return super().canonical_name("libero_10" if spelling == "libero_long" else spelling)

    def reads(self, path: Path) -> bool:
        return bool(_bddl_files(path))

    def robot(self, name: str, options: LiberoOptions) -> RobotSpec:
        return LIBERO_ROBOT

    def load(self, name: str, options: LiberoOptions) -> Suite:
        suite = self.load_without_assets(name, options)
        if isinstance(suite, LiberoSuite):
            return replace(suite, assets=find_assets(options.assets))
        return suite

    def load_without_assets(self, name: str, options: LiberoOptions) -> Suite:
        if name == RobosuiteSuite.name:
            return RobosuiteSuite(**shared_fields(options))
        if name in STEP_LIMITS:
            return load_suite(name, options)
        return load_bddl(name, _bddl_files(Path(name)), options)


class PlusBackend(SimulatorBackend):
    suites = (plus.NAME,)
    options = PlusOptions
    varied_suites = BASE_SUITES

    def robot(self, name: str, options: PlusOptions) -> RobotSpec:
        return LIBERO_ROBOT

    def load(self, name: str, options: PlusOptions) -> Suite:
        PLUS.find_root(options.plus_dir)  # before a download
        return plus.load_plus(options, find_assets(options.assets))

    def load_without_assets(self, name: str, options: PlusOptions) -> Suite:
        return plus.load_plus(options, NO_ASSETS)


class ProBackend(SimulatorBackend):
    suites = (pro.NAME,)
    options = ProOptions
    varied_suites = BASE_SUITES

    def robot(self, name: str, options: ProOptions) -> RobotSpec:
        return LIBERO_ROBOT

    def load(self, name: str, options: ProOptions) -> Suite:
        PRO.find_root(options.pro_dir)  # before a download
        return pro.load_pro(options, find_assets(options.assets))

    def load_without_assets(self, name: str, options: ProOptions) -> Suite:
        return pro.load_pro(options, NO_ASSETS)


def _bddl_files(path: Path) -> list[Path]:
    return task_files(path, (".bddl",))
