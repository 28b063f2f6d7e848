"""LIBERO's suites, and folders of a user's BDDL task files. Their tasks are read without importing LIBERO."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.libero.assets import find_assets
from vla_rl.sim.libero.init_states import find_state_file, read_states
from vla_rl.sim.libero.protocols import PROTOCOLS
from vla_rl.sim.libero.stock import ENV_OPTIONS, import_libero, package_root
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite, Task
from vla_rl.sim.robot import LIBERO_ROBOT

STEP_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
_SCENE_PREFIX = re.compile(r"^[A-Z_]+SCENE\d+_")  # such as KITCHEN_SCENE3_
_LANGUAGE_CLAUSE = re.compile(r"^[^;\n]*\(:language\s+([^()]+)\)", re.MULTILINE)  # unless `;` makes it a comment


@dataclass(frozen=True)
class LiberoSuite(Suite):
    name: str
    tasks: tuple[Task, ...]
    bddl_files: tuple[Path, ...]  # one for each task
    state_files: tuple[Path | None, ...]  # one for each task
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

    @property
    def user_files(self) -> tuple[Path, ...]:
        if self.name in STEP_LIMITS:
            return ()
        return (*self.bddl_files, *(file for file in self.state_files if file))

    def expert(self) -> Expert:
        self.require_expert()
        return _object_expert

    def asset_folder(self) -> Path:
        return self.assets

    def build(self, task: int) -> Any:
        """Return a task's robosuite environment."""
        env_wrapper = import_libero(self.assets)
        bddl_file = self.bddl_files[task]
        try:
            env = env_wrapper.ControlEnv(str(bddl_file), **ENV_OPTIONS).env
            env._check_success()  # a mistake in the goal shows only when the goal is checked
        except Exception as error:  # LIBERO's parser raises bare exceptions, and a wrong name is a KeyError
            raise UserError(
                f"LIBERO cannot build {bddl_file}: {error!r}. Check its syntax, its names and the assets."
            ) from None

        states = self.evaluation_states(task)
        if states is not None and states.shape[1:] != env.sim.get_state().flatten().shape:
            raise UserError(f"{self.state_files[task]} does not fit {bddl_file}: it was made for other objects.")
        return env

    def evaluation_states(self, task: int) -> np.ndarray | None:
        """Return [states, 1 + nq + nv], which are the time, positions and velocities, if the task has a state file."""
        state_file = self.state_files[task]
        return read_states(state_file) if state_file else None


def _object_expert(world: Any) -> np.ndarray:
    from vla_rl.sim.libero.expert import expert_action  # importable only where LIBERO has been imported

    return expert_action(world)


def load_suite(name: str, assets: str | None, stepping: str) -> LiberoSuite:
    """Load one of the benchmark's suites."""
    root = package_root()
    # The file is run, because importing it would import its package, and torch with it.
    task_map = runpy.run_path(str(root / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"]
    task_names = task_map[name]
    return LiberoSuite(
        name=name,
        tasks=tuple(Task(task, _benchmark_instruction(task), STEP_LIMITS[name]) for task in task_names),
        bddl_files=tuple(root / "bddl_files" / name / f"{task}.bddl" for task in task_names),
        state_files=tuple(root / "init_files" / name / f"{task}.pruned_init" for task in task_names),
        assets=find_assets(assets),
        stepping=stepping,
        init_states=50,
    )


def _benchmark_instruction(task_name: str) -> str:
    """Return the file's name as words, as the benchmark does. The text inside differs in 25 of the 40 main tasks."""
    return _SCENE_PREFIX.sub("", task_name).replace("_", " ")


def load_bddl(name: str, files: list[Path], assets: str | None, stepping: str) -> LiberoSuite:
    """Load a user's tasks. Those with a state file beside them are evaluated from its states."""
    package_root()  # raises if LIBERO is not installed
    max_steps = max(STEP_LIMITS.values())
    tasks = tuple(Task(file.stem, _read_instruction(file), max_steps) for file in files)
    state_files = tuple(find_state_file(file) for file in files)
    state_counts = [len(read_states(file)) for file in state_files if file]
    return LiberoSuite(
        name=name,
        tasks=tasks,
        bddl_files=tuple(files),
        state_files=state_files,
        assets=find_assets(assets),
        stepping=stepping,
        init_states=min(state_counts, default=None),
    )


def _read_instruction(bddl_file: Path) -> str:
    text = bddl_file.read_text(encoding="utf-8-sig", errors="replace")
    clause = _LANGUAGE_CLAUSE.search(text)
    if clause is None:
        raise UserError(f"{bddl_file} has no instruction. Add (:language ...) to its problem.")
    return " ".join(clause[1].split())
