"""LIBERO's suites, and folders of a user's BDDL task files. Their tasks are read without importing LIBERO."""

import re
import runpy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError, name_some
from vla_rl.sim.libero.base_suite import PandaSuite, shared_fields
from vla_rl.sim.libero.bddl import Problem, read_problem
from vla_rl.sim.libero.init_states import find_state_file, read_states, warn_of_drawn_starts
from vla_rl.sim.libero.options import LiberoOptions
from vla_rl.sim.libero.protocols import PROTOCOLS, suite_protocols
from vla_rl.sim.libero.stock import ENV_OPTIONS, import_libero, package_root
from vla_rl.sim.protocol import Capabilities, EvalProtocol, Expert, Task

STEP_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
_BOWL_TASKS = (1, 4, 8)  # of libero_goal: onto the stove, the cabinet and the plate
NO_ASSETS = Path()  # until the backend has found them, which may take a download
_SCENE_PREFIX = re.compile(r"^[A-Z_]+SCENE\d+_")  # such as KITCHEN_SCENE3_


@dataclass(frozen=True)
class LiberoSuite(PandaSuite):
    name: str
    tasks: tuple[Task, ...]
    bddl_files: tuple[Path, ...]  # one for each task
    state_files: tuple[Path | None, ...]  # one for each task
    assets: Path
    init_states: int | None
    protocols: tuple[EvalProtocol, ...] = PROTOCOLS
    settle_steps = 10
    scene_gpu_gib = 0.45
    scene_host_gib = 1.1

    def import_simulator(self) -> Any:
        return import_libero(self.assets, self.renderer)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(expert=self.name in ("libero_object", "libero_goal"))

    @property
    def user_files(self) -> tuple[Path, ...]:
        if self.name in STEP_LIMITS:
            return super().user_files
        task_files = dict.fromkeys([*self.bddl_files, *(file for file in self.state_files if file)])
        return (*task_files, *super().user_files)

    def expert(self) -> Expert:
        self.require_expert()
        return _basket_expert if self.name == "libero_object" else _bowl_expert

    def require_expert(self, tasks: Sequence[int] = ()) -> None:
        super().require_expert()
        unknown = [task for task in tasks if task not in _BOWL_TASKS]
        if self.name == "libero_goal" and unknown:
            raise UserError(
                f"libero_goal's scripted expert cannot do task {unknown[0]}. It only moves the bowl: set "
                f"env.tasks={','.join(map(str, _BOWL_TASKS))}, or start from a checkpoint by setting policy.path."
            )

    def asset_folder(self) -> Path:
        return self.assets

    def build(self, task: int) -> Any:
        return self.build_problem(task, read_problem(self.bddl_files[task]))

    def build_problem(self, task: int, problem: Problem) -> Any:
        env_wrapper = self.import_simulator()
        bddl_file = self.bddl_files[task]
        _check_installed(problem, bddl_file)
        try:
            with tempfile.NamedTemporaryFile("w", suffix=".bddl", errors="replace") as checked_copy:
                checked_copy.write(problem.text)
                checked_copy.flush()
                env = env_wrapper.ControlEnv(checked_copy.name, **ENV_OPTIONS).env
            env._check_success()  # a mistake in the goal shows only when the goal is checked
        except Exception as error:  # LIBERO raises bare exceptions, and a wrong name is a KeyError
            raise UserError(
                f"LIBERO cannot build {bddl_file}: {error!r}. Check its regions, its names and the assets. "
                "A fixture that a fork adds cannot be built."
            ) from None

        states = self.evaluation_states(task)
        state_size = env.sim.get_state().flatten().size
        if states is not None and states.shape[1] != state_size:
            raise UserError(
                f"{self.state_files[task]} does not fit {bddl_file}: it was made for other objects. "
                f"Its states have {states.shape[1]} values, and the task's have {state_size}."
            )
        return env

    def evaluation_states(self, task: int) -> np.ndarray | None:
        state_file = self.state_files[task]
        return read_states(state_file) if state_file else None


def _check_installed(problem: Problem, bddl_file: Path) -> None:
    """LIBERO's forks add rooms and objects as Python classes, which hf-libero lacks."""
    from libero.libero.envs.bddl_base_domain import TASK_MAPPING
    from libero.libero.envs.objects import OBJECTS_DICT

    if problem.name not in TASK_MAPPING:
        raise UserError(
            f"{bddl_file} has the problem '{problem.name}', which only a fork of LIBERO can build. "
            f"Choose from: {', '.join(TASK_MAPPING)}."
        )
    unknown_types = [name for name in problem.object_types if name not in OBJECTS_DICT]
    if unknown_types:
        raise UserError(
            f"{bddl_file} has objects of the type {name_some(unknown_types)}, which LIBERO lacks. "
            "Check the spelling. A fork's objects are built only by the suites libero_plus and libero_pro."
        )


def _basket_expert(world: Any) -> np.ndarray:
    from vla_rl.sim.libero.expert import basket_action  # importable only where LIBERO has been imported

    return basket_action(world)


def _bowl_expert(world: Any) -> np.ndarray:
    from vla_rl.sim.libero.expert import bowl_action

    return bowl_action(world)


@cache
def stock_tasks(suite: str) -> tuple[Task, ...]:
    # The file is run, because importing it would import its package, and torch with it.
    task_map = runpy.run_path(str(package_root() / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"]
    return tuple(Task(name, benchmark_instruction(name), STEP_LIMITS[suite]) for name in task_map[suite])


def load_suite(name: str, options: LiberoOptions) -> LiberoSuite:
    """Load one of the benchmark's suites."""
    root = package_root()
    tasks = stock_tasks(name)
    return LiberoSuite(
        name=name,
        tasks=tasks,
        bddl_files=tuple(root / "bddl_files" / name / f"{task.name}.bddl" for task in tasks),
        state_files=tuple(root / "init_files" / name / f"{task.name}.pruned_init" for task in tasks),
        assets=NO_ASSETS,
        init_states=50,
        protocols=suite_protocols(name),
        **shared_fields(options),
    )


def benchmark_instruction(task_name: str) -> str:
    """Return the file's name as words, as the benchmark does. The text inside differs in 25 of the 40 main tasks."""
    return _SCENE_PREFIX.sub("", task_name).replace("_", " ")


def load_bddl(name: str, files: list[Path], options: LiberoOptions) -> LiberoSuite:
    """Load a user's tasks. Those with a state file are evaluated from its states."""
    package_root()  # raises if LIBERO is not installed
    max_steps = max(STEP_LIMITS.values())
    tasks = tuple(Task(file.stem, read_problem(file).instruction, max_steps) for file in files)
    state_files = tuple(find_state_file(file) for file in files)
    state_counts = [len(read_states(file)) for file in dict.fromkeys(state_files) if file]
    drawn = [file for file, state_file in zip(files, state_files, strict=True) if state_file is None]
    warn_of_drawn_starts(drawn, others_have_states=bool(state_counts))
    return LiberoSuite(
        name=name,
        tasks=tasks,
        bddl_files=tuple(files),
        state_files=state_files,
        assets=NO_ASSETS,
        **shared_fields(options),
        init_states=min(state_counts, default=None),
    )
