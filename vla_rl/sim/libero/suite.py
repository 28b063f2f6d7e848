"""LIBERO's task lists and initial states, read from hf-libero's files without importing it."""

import pickle
import re
import runpy
import zipfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.libero.assets import find_assets
from vla_rl.sim.protocol import Expert, Simulator, Task

STEP_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}


def package_root() -> Path:
    spec = find_spec("libero")
    if spec is None or not spec.submodule_search_locations:
        raise UserError("LIBERO is not installed. Install vla-rl with its `libero` extra: pip install '.[libero]'.")
    return Path(next(iter(spec.submodule_search_locations)), "libero")


@dataclass(frozen=True)
class LiberoSuite:
    name: str
    tasks: tuple[Task, ...]
    assets: Path
    stepping: str
    init_states = 50
    tasks_per_worker = 2
    settle_steps = 10
    protocols = ("openvla", "openpi", "simplevla")

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        from vla_rl.sim.libero.simulator import LiberoSimulator

        return LiberoSimulator(self, cameras, image_size)

    def expert(self) -> Expert:
        if self.name != "libero_object":
            raise UserError(f"{self.name} has no scripted expert. Start from a checkpoint by setting policy.path.")
        from vla_rl.sim.libero.expert import expert_action

        return expert_action

    def bddl_file(self, task: int) -> Path:
        return package_root() / "bddl_files" / self.name / f"{self.tasks[task].name}.bddl"

    def evaluation_states(self, task: int) -> np.ndarray:
        """[50, 1 + nq + nv]: time, positions and velocities."""
        return read_states(package_root() / "init_files" / self.name / f"{self.tasks[task].name}.pruned_init")


def load_suite(name: str, assets: str | None, stepping: str) -> LiberoSuite:
    # Importing the module would import its package, and torch with it.
    names = runpy.run_path(str(package_root() / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"][name]
    # The benchmark's instruction is the file's name. The one inside the file differs in 25 of the 40 main tasks.
    tasks = [Task(task, re.sub(r"^[A-Z_]+SCENE\d+_", "", task).replace("_", " "), STEP_LIMITS[name]) for task in names]
    return LiberoSuite(name, tuple(tasks), find_assets(assets), stepping)


class _ArrayUnpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        {("numpy", "ndarray"), ("numpy", "dtype"), ("numpy._core.multiarray", "_reconstruct"), ("_codecs", "encode")}
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in self._ALLOWED:
            raise UserError(f"An initial state file asks for {module}.{name}. Only NumPy arrays are read from it.")
        return super().find_class(module, name)


def read_states(path: Path) -> np.ndarray:
    """Read an array that `torch.save` wrote, without torch and without running anything from the file."""
    with zipfile.ZipFile(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(member) as file:
            return np.asarray(_ArrayUnpickler(file).load())
