"""Scene files: objects, regions and the tasks that use them. `docs/simulators.md` describes the format."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vla_rl.config.parsing import Section
from vla_rl.errors import suggest

FORMAT = 1
REACH = 0.3  # metres from the table's centre, along x and y
MAX_GRASP_WIDTH = 0.06  # metres: the widest object that the open fingers pass with room to spare
MAX_OBJECTS = 100
MAX_REGIONS = 1000
PREDICATE_ARGUMENTS = {"lifted": ("object",), "on": ("object", "object"), "in": ("object", "region")}


def _parse_color(color: Any) -> tuple[float, ...]:
    """Return red, green and blue, each from 0 to 1."""
    try:
        channels = ImageColor.getrgb(str(color))
    except (ValueError, OverflowError):
        raise ValueError(f'{color!r} is not a colour. Use a CSS name, or "#rrggbb" in quotes.') from None
    return tuple(channel / 255 for channel in channels[:3])


def _split_words(text: Any) -> list[str]:
    words = text if isinstance(text, list) else str(text).split()
    return ["on" if word is True else str(word) for word in words]  # YAML reads a lone `on` as true


def _with_plain_spaces(text: str) -> str:
    """Text from a web page has no-break spaces, which a tokenizer would read as other words."""
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _as_list(goal: Any) -> Any:
    return [goal] if isinstance(goal, str) else goal


Color = Annotated[tuple[float, float, float], BeforeValidator(_parse_color)]
Coordinate = Annotated[float, Field(ge=-REACH, le=REACH)]
Length = Annotated[float, Field(ge=0.002, le=REACH)]
# A predicate and its arguments, such as ("on", "red_block", "plate").
Condition = Annotated[tuple[str, ...], BeforeValidator(_split_words), Field(min_length=1)]


class Region(Section):
    x: tuple[Coordinate, Coordinate]
    y: tuple[Coordinate, Coordinate]
    color: Color | None = None  # painted on the table when given

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.x[0] > self.x[1] or self.y[0] > self.y[1]:
            raise ValueError("a range is written [low, high].")
        return self

    def contains(self, x: float, y: float) -> bool:
        return self.x[0] <= x <= self.x[1] and self.y[0] <= y <= self.y[1]


class Object(Section):
    shape: Literal["box", "cylinder"]
    size: tuple[Length, Length, Length]  # full extents along x, y and z
    color: Color
    region: str  # where its centre is sampled at each reset
    yaw: float = Field(0, ge=0, le=180)  # sampled within plus or minus this many degrees

    @model_validator(mode="after")
    def _check_cylinder(self) -> Self:
        if self.shape == "cylinder" and self.size[0] != self.size[1]:
            raise ValueError("a cylinder's size is [diameter, diameter, height].")
        return self

    @property
    def half_height(self) -> float:
        return self.size[2] / 2


class TaskSpec(Section):
    instruction: Annotated[str, AfterValidator(_with_plain_spaces)] = Field(min_length=1)
    goal: Annotated[tuple[Condition, ...], BeforeValidator(_as_list)] = Field(min_length=1)  # all must hold at once
    max_steps: int = Field(80, ge=1)


class Scene(Section):
    format: int = Field(FORMAT, ge=1, le=FORMAT)
    regions: dict[str, Region] = Field(max_length=MAX_REGIONS)
    objects: dict[str, Object] = Field(min_length=1, max_length=MAX_OBJECTS)
    tasks: dict[str, TaskSpec] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, body in self.objects.items():
            self._check_name("region", body.region, f"objects.{name}")
        for name, task in self.tasks.items():
            for condition in task.goal:
                self._check_condition(condition, f"tasks.{name}.goal")
        return self

    def _check_condition(self, condition: Condition, key: str) -> None:
        predicate, *arguments = condition
        if predicate not in PREDICATE_ARGUMENTS:
            raise ValueError(f"{key}: there is no predicate '{predicate}'. {suggest(predicate, PREDICATE_ARGUMENTS)}")

        kinds = PREDICATE_ARGUMENTS[predicate]
        if len(arguments) != len(kinds):
            raise ValueError(f"{key}: write `{predicate} {' '.join(kinds).upper()}`.")
        for kind, argument in zip(kinds, arguments, strict=True):
            self._check_name(kind, argument, key)

        moved_object = arguments[0]
        if predicate == "on" and arguments[1] == moved_object:
            raise ValueError(f"{key}: {moved_object} cannot be on itself.")
        if self.objects[moved_object].size[1] > MAX_GRASP_WIDTH:
            raise ValueError(f"{key}: {moved_object} is too wide to grasp. Keep its y size within {MAX_GRASP_WIDTH}.")

    def _check_name(self, kind: str, name: str, key: str) -> None:
        known_names: Collection[str] = self.objects if kind == "object" else self.regions
        if name not in known_names:
            raise ValueError(f"{key}: there is no {kind} '{name}'. {suggest(name, known_names)}")
