"""Scene files: objects, regions and the tasks that use them. `docs/simulators.md` describes the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from PIL import ImageColor
from pydantic import BeforeValidator, Field, model_validator

from vla_rl.config.parsing import Section, read_yaml, validate
from vla_rl.errors import UserError, suggest
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite, Task
from vla_rl.sim.robot import LIBERO_ROBOT

FORMAT = 1
REACH = 0.3  # metres from the table's centre, along x and y
GRASPABLE = 0.06  # the widest object that the open fingers pass with room to spare
# Each predicate's arguments.
PREDICATES = {"lifted": ("object",), "on": ("object", "object"), "in": ("object", "region")}


def _rgb(color: Any) -> tuple[float, ...]:
    try:
        return tuple(channel / 255 for channel in ImageColor.getrgb(str(color))[:3])
    except ValueError:
        raise ValueError(f'{color!r} is not a colour. Use a CSS name, or "#rrggbb" in quotes.') from None


Color = Annotated[tuple[float, float, float], BeforeValidator(_rgb)]
Coordinate = Annotated[float, Field(ge=-REACH, le=REACH)]
Length = Annotated[float, Field(ge=0.002, le=REACH)]
Predicate = Annotated[tuple[str, ...], BeforeValidator(lambda text: str(text).split()), Field(min_length=1)]


class Region(Section):
    x: tuple[Coordinate, Coordinate]
    y: tuple[Coordinate, Coordinate]
    color: Color | None = None  # painted on the table when given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.x[0] > self.x[1] or self.y[0] > self.y[1]:
            raise ValueError("a range is written [low, high].")
        return self


class Object(Section):
    shape: Literal["box", "cylinder"]
    size: tuple[Length, Length, Length]  # full extents along x, y and z
    color: Color
    region: str  # where its centre is drawn at each reset
    yaw: float = Field(0, ge=0, le=180)  # drawn within plus or minus this many degrees

    @model_validator(mode="after")
    def _round(self) -> Self:
        if self.shape == "cylinder" and self.size[0] != self.size[1]:
            raise ValueError("a cylinder's size is [diameter, diameter, height].")
        return self


class TaskSpec(Section):
    instruction: str = Field(min_length=1)
    goal: tuple[Predicate, ...] = Field(min_length=1)  # all must hold at once
    max_steps: int = Field(80, ge=1)


class Scene(Section):
    format: int = Field(FORMAT, ge=1, le=FORMAT)
    regions: dict[str, Region]
    objects: dict[str, Object] = Field(min_length=1)
    tasks: dict[str, TaskSpec] = Field(min_length=1)

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name, body in self.objects.items():
            self._require("region", body.region, f"objects.{name}")
        for name, task in self.tasks.items():
            where = f"tasks.{name}.goal"
            for predicate, *arguments in task.goal:
                if predicate not in PREDICATES:
                    raise ValueError(f"{where}: there is no predicate '{predicate}'. {suggest(predicate, PREDICATES)}")
                if len(arguments) != len(PREDICATES[predicate]):
                    raise ValueError(f"{where}: write `{predicate} {' '.join(PREDICATES[predicate]).upper()}`.")
                for kind, argument in zip(PREDICATES[predicate], arguments, strict=True):
                    self._require(kind, argument, where)
                if self.objects[arguments[0]].size[1] > GRASPABLE:
                    raise ValueError(
                        f"{where}: {arguments[0]} is too wide to grasp. Keep its y size within {GRASPABLE}."
                    )
        return self

    def _require(self, kind: str, name: str, where: str) -> None:
        known = self.objects if kind == "object" else self.regions
        if name not in known:
            raise ValueError(f"{where}: there is no {kind} '{name}'. {suggest(name, known)}")


@dataclass(frozen=True)
class TabletopSuite(Suite):
    name: str
    tasks: tuple[Task, ...]
    scenes: tuple[Scene, ...]  # each task's
    robot = LIBERO_ROBOT

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(expert=True)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        from vla_rl.sim.tabletop.simulator import TabletopSimulator

        return TabletopSimulator(self, image_size if cameras else None)

    def expert(self) -> Expert:
        from vla_rl.sim.tabletop.expert import expert_action

        return expert_action


def load_suite(name: str, path: Path) -> TabletopSuite:
    """One scene file, or a folder of them. Tasks are numbered in the order of file names, then as written."""
    files = sorted(file for file in path.iterdir() if file.suffix in (".yaml", ".yml")) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{path} holds no .yaml scene and no .bddl task.")
    tasks: dict[str, tuple[Task, Scene]] = {}
    for file in files:
        scene = validate(Scene, read_yaml(file), str(file))
        for task_name, spec in scene.tasks.items():
            if task_name in tasks:
                raise UserError(f"{file}: another file of this suite also has a task '{task_name}'. Rename one.")
            tasks[task_name] = Task(task_name, spec.instruction, spec.max_steps), scene
    return TabletopSuite(name, *map(tuple, zip(*tasks.values(), strict=True)))
