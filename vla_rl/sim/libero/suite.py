"""LIBERO's suites and folders of BDDL files: their tasks and initial states, read without importing LIBERO."""

import pickle
import re
import runpy
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.libero.assets import find_assets
from vla_rl.sim.libero.protocols import PROTOCOLS
from vla_rl.sim.libero.stock import import_libero, package_root
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite, Task
from vla_rl.sim.robot import LIBERO_ROBOT

STEP_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}


@dataclass(frozen=True)
class LiberoSuite(Suite):
    name: str
    tasks: tuple[Task, ...]
    bddl_files: tuple[Path, ...]
    state_files: tuple[Path | None, ...]
    assets: Path
    stepping: str
    init_states: int | None
    settle_steps = 10
    tasks_per_worker = 2
    protocols = PROTOCOLS
    robot = LIBERO_ROBOT

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        import_libero(self.assets)
        from vla_rl.sim.libero.simulator import LiberoSimulator

        return LiberoSimulator(self, cameras, image_size)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(expert=self.name == "libero_object")

    def expert(self) -> Expert:
        self.require_expert()
        return _object_expert

    def asset_folder(self) -> Path:
        return self.assets

    def build(self, task: int) -> Any:
        options = {"use_camera_obs": False, "has_offscreen_renderer": False, "hard_reset": False, "ignore_done": True}
        wrappers, file = import_libero(self.assets), self.bddl_files[task]
        try:
            env = wrappers.ControlEnv(str(file), **options).env
            env._check_success()
        except Exception as error:  # its parser raises bare exceptions, and a wrong name is a KeyError
            raise UserError(
                f"LIBERO cannot build {file}: {error!r}. Check its syntax, its names and the assets."
            ) from None
        states = self.evaluation_states(task)
        if states is not None and states.shape[1:] != env.sim.get_state().flatten().shape:
            raise UserError(f"{self.state_files[task]} does not fit {file}: it was made for other objects.")
        return env

    def evaluation_states(self, task: int) -> np.ndarray | None:
        """[states, 1 + nq + nv]: time, positions and velocities."""
        file = self.state_files[task]
        return read_states(file) if file else None


def _object_expert(world: Any) -> np.ndarray:
    from vla_rl.sim.libero.expert import expert_action  # importable only where LIBERO has been imported

    return expert_action(world)


def load_suite(name: str, assets: str | None, stepping: str) -> LiberoSuite:
    root = package_root()
    # Importing the module would import its package, and torch with it.
    names = runpy.run_path(str(root / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"][name]
    # The benchmark's instruction is the file's name. The one inside the file differs in 25 of the 40 main tasks.
    tasks = [Task(task, re.sub(r"^[A-Z_]+SCENE\d+_", "", task).replace("_", " "), STEP_LIMITS[name]) for task in names]
    bddl_files = tuple(root / "bddl_files" / name / f"{task}.bddl" for task in names)
    state_files = tuple(root / "init_files" / name / f"{task}.pruned_init" for task in names)
    return LiberoSuite(name, tuple(tasks), bddl_files, state_files, find_assets(assets), stepping, init_states=50)


def load_bddl(name: str, files: list[Path], assets: str | None, stepping: str) -> LiberoSuite:
    """A user's tasks. Evaluation states are read from NAME.pruned_init or NAME.init where one lies beside NAME.bddl."""
    package_root()
    tasks, state_files = [], []
    for file in files:
        language = re.search(r"^[^;\n]*\(:language\s+([^()]+)\)", file.read_text("utf-8-sig", "replace"), re.MULTILINE)
        if language is None:
            raise UserError(f"{file} has no instruction. Add (:language ...) to its problem.")
        tasks.append(Task(file.stem, " ".join(language[1].split()), max(STEP_LIMITS.values())))
        state_files.append(
            next((path for path in map(file.with_suffix, (".pruned_init", ".init")) if path.exists()), None)
        )
    count = min((len(read_states(file)) for file in state_files if file), default=None)
    return LiberoSuite(name, tuple(tasks), tuple(files), tuple(state_files), find_assets(assets), stepping, count)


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
    try:
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(member) as file:
                return np.asarray(_ArrayUnpickler(file).load())
    except (zipfile.BadZipFile, StopIteration, pickle.UnpicklingError, EOFError):
        raise UserError(f"{path} should hold a NumPy array that torch.save wrote.") from None
