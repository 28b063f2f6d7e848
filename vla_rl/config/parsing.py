"""Checking settings against a typed model, with messages that name the file and the key."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from pydantic.fields import FieldInfo

from vla_rl.config.limits import MAX_NUMBER
from vla_rl.config.yaml_reader import parse_yaml as parse_yaml
from vla_rl.config.yaml_reader import read_yaml as read_yaml
from vla_rl.errors import UserError, suggest

_MAX_PROBLEMS_SHOWN = 5

_Location = tuple[str | int, ...]  # pydantic's path to a value: keys and list indices


class Section(BaseModel):
    """The base of every model of settings. It is frozen, and refuses unknown keys and numbers without bound."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def known_fields(cls) -> dict[str, FieldInfo]:
        return cls.model_fields

    @field_validator("*")
    @classmethod
    def _within_limit(cls, value: Any) -> Any:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, int | float) and abs(item) > MAX_NUMBER:
                raise ValueError(f"it is beyond the limit of {MAX_NUMBER:.0e} that holds for every number.")
        return value


SectionT = TypeVar("SectionT", bound=Section)


def validate(model: type[SectionT], content: dict[str, Any], source: str) -> SectionT:
    """Build a `model` from `content`, or raise a `UserError` that has a line for each of the first few problems."""
    try:
        section = model.model_validate(content)
    except ValidationError as error:
        problems = error.errors()[:_MAX_PROBLEMS_SHOWN]
        lines = [f"{source}: {_describe_problem(model, problem)}" for problem in problems]
        raise UserError("\n".join(lines)) from None
    for key in _switches_read_as_numbers(content, section, ()):
        warnings.warn(f"{source}: {key} takes a number, so `true`, `yes` or `on` is read as 1.", stacklevel=1)
    return section


def _switches_read_as_numbers(given: Any, parsed: Any, location: _Location) -> list[str]:
    """Return the keys at which True became a number. That False becomes 0 is what its writer meant."""
    keys = []
    if given is True and type(parsed) in (int, float):
        keys.append(".".join(map(str, location)))
    elif isinstance(given, dict) and isinstance(parsed, BaseModel | dict):
        for key, value in dict(parsed).items():
            keys += _switches_read_as_numbers(given.get(key), value, (*location, key))
    elif isinstance(given, list) and isinstance(parsed, list | tuple):
        for index, (item, value) in enumerate(zip(given, parsed, strict=False)):
            keys += _switches_read_as_numbers(item, value, (*location, index))
    return keys


def _describe_problem(model: type[Section], problem: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors for the user."""
    key = ".".join(map(str, problem["loc"]))
    kind = problem["type"]
    if kind == "extra_forbidden":
        return f"unknown key '{key}'. {_suggest_key(model, problem['loc'])}"
    if key == "format" and kind == "less_than_equal":
        return f"its format is {problem['input']}, which is newer than this release. Upgrade vla-rl."
    if kind == "less_than_equal":
        return f"{key} is {problem['input']!r:.60}, above its limit of {problem['ctx']['le']:,.15g}."
    if kind == "missing":
        return f"'{key}' is required."
    if kind == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    if kind == "model_type":
        return f"{key} is a section: it takes keys, not the value {problem['input']!r:.60}."
    return f"{key} is {problem['input']!r:.60}. {problem['msg']}."


def _suggest_key(model: type[Section], location: _Location) -> str:
    """Return advice on an unknown key. It may be in the command line's form, in the wrong section, or misspelt."""
    key = str(location[-1])
    sections = [name for name, field in model.model_fields.items() if isinstance(field.default, Section)]

    prefix, dot, inner_key = key.partition(".")
    is_top_level = len(location) == 1
    if is_top_level and dot and prefix in sections:
        return f"In a file, write `{prefix}:` and, indented below it, `{inner_key}:`."

    matches = [f"'{section}.{key}'" for section in sections if key in _known_keys_at(model, (section,))]
    if matches:
        return f"Did you mean {' or '.join(matches)}?"
    return suggest(key, _known_keys_at(model, location[:-1]))


def _known_keys_at(model: type[Section], location: _Location) -> list[str]:
    """Return the keys of the innermost section on the way to `location`."""
    for key in location:
        field = model.known_fields().get(str(key))
        if field:
            model = _section_type(field.annotation) or model
    return model.known_keys()


def _section_type(annotation: Any) -> type[Section] | None:
    """Return the section that an annotation names, alone or as in `list[Section]` and `Section | None`."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, Section):
            return candidate
    return None
