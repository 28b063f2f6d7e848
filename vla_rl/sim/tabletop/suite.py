"""The tasks of one scene file, or of a folder of them, as a suite."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vla_rl.config.fields import RendererName
from vla_rl.config.parsing import read_yaml, validate
from vla_rl.errors import UserError
from vla_rl.sim.perturbation.suite import PerturbableSuite
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Task
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.tabletop.scene_file import Scene
from vla_rl.sim.tabletop.starts import sample_initial_qpos
from vla_rl.sim.task_files import task_files


@dataclass(frozen=True)
class TabletopSuite(PerturbableSuite):
    name: str
    tasks: tuple[Task, ...]
    scenes: tuple[Scene, ...]  # one for each task; the tasks of one file share an instance
    scene_files: tuple[Path, ...] = ()
    robot = LIBERO_ROBOT

    @property
    def user_files(self) -> tuple[Path, ...]:
        scene_files = self.scene_files if Path(self.name).is_absolute() else ()
        return (*scene_files, *super().user_files)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(expert=True)

    def check_tasks(self, tasks: Sequence[int]) -> None:
        super().check_tasks(tasks)
        for task in tasks:
            sample_initial_qpos(self.scenes[task], self.tasks[task].name, np.random.default_rng(0))

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        from vla_rl.sim.tabletop.simulator import TabletopSimulator

        return TabletopSimulator(
            self.tasks, self.scenes, image_size if cameras else None, self.renderer, self.perturber
        )

    def expert(self) -> Expert:
        from vla_rl.sim.tabletop.expert import expert_action

        return expert_action


def load_suite(name: str, path: Path, renderer: RendererName = "opengl") -> TabletopSuite:
    """Load one scene file, or a folder of them. Tasks are numbered in the order of file names, then as written."""
    tasks: dict[str, Task] = {}
    scenes = []
    files = _scene_files(path)
    for file in files:
        scene = validate(Scene, read_yaml(file), str(file))
        for task_name, spec in scene.tasks.items():
            if task_name in tasks:
                raise UserError(f"{file}: another file of this suite also has a task '{task_name}'. Rename one.")
            tasks[task_name] = Task(task_name, spec.instruction, spec.max_steps)
            scenes.append(scene)
    return TabletopSuite(name, tuple(tasks.values()), tuple(scenes), tuple(files), renderer=renderer)


def _scene_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = task_files(path, (".yaml", ".yml"))
    if not files:
        raise UserError(f"{path} holds no .yaml scene and no .bddl task. Name the folder that holds those files.")
    return files
