"""Reading YAML that people type, and checking it against a typed model with messages that name file and key."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from vla_rl.errors import UserError, suggest

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 20, 20_000


class Section(BaseModel):
    """Frozen, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)


S = TypeVar("S", bound=Section)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, which YAML drops silently, and aliases, which can make a small file enormous."""

    _depth = _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._values = self._depth + 1, self._values + 1
        if self.check_event(yaml.AliasEvent):
            self._refuse("aliases (*name) are not supported")
        if self._depth > MAX_DEPTH:
            self._refuse(f"it cannot be read as YAML beyond {MAX_DEPTH} levels of nesting")
        if self._values > MAX_VALUES:
            self._refuse(f"it cannot be read as YAML beyond {MAX_VALUES} keys and values")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _refuse(self, problem: str) -> NoReturn:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads `010` as 8, `1:30` as 90 and `2026-01-01` as a date. Numbers and dates are left as text for the
# typed model to convert.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{source}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # `!!int x` and its kin
        raise UserError(f"{source} cannot be read as YAML: {error}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, the limit for YAML files.")
    if pasted := re.search(rb"(?m)^ *(?:[\w.]+:)?\xc2\xa0", raw):  # YAML would take it for part of a word
        line = raw.count(b"\n", 0, pasted.start()) + 1
        raise UserError(f"{path}, line {line} has a no-break space, as web pages do. Type an ordinary one.")
    content = parse_yaml(raw, str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold `key: value` lines.")
    return content


def validate(model: type[S], content: dict[str, Any], source: str) -> S:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = [_explain(model, dict(problem)) for problem in error.errors()[:5]]
        raise UserError("\n".join(f"{source}: {problem}" for problem in problems)) from None


def _explain(model: type[Section], problem: dict[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {_advise(model, problem['loc'])}"
    if key == "format" and problem["type"] == "less_than_equal":
        return f"its format is {problem['input']}, which is newer than this release. Upgrade vla-rl."
    if problem["type"] == "missing":
        return f"'{key}' is required."
    if problem["type"] == "value_error":
        message = re.sub("^Value error, ", "", problem["msg"])
        return f"{key}: {message}" if key else message
    if problem["type"] == "model_type":
        return f"{key} is a section: it takes keys, not the value {problem['input']!r:.60}."
    return f"{key} is {problem['input']!r:.60}. {problem['msg']}."


def _advise(model: type[Section], location: tuple[Any, ...]) -> str:
    """For an unknown key, which may also be one of another section."""
    key, sections = str(location[-1]), {name: _siblings(model, (name, "")) for name in _sections(model)}
    if len(location) == 1 and key.partition(".")[0] in sections and "." in key:
        return "In a file, write `{0}:` and, indented below it, `{2}:`.".format(*key.partition("."))
    if homes := [f"'{name}.{key}'" for name, keys in sections.items() if key in keys]:
        return f"Did you mean {' or '.join(homes)}?"
    return suggest(key, _siblings(model, location))


def _sections(model: type[Section]) -> list[str]:
    return [name for name, field in model.model_fields.items() if isinstance(field.default, Section)]


def _siblings(model: type[Section], location: tuple[Any, ...]) -> list[str]:
    """The keys that are allowed where an unknown one was found."""
    for part in location[:-1]:
        if field := model.model_fields.get(part):
            candidates = (field.annotation, *get_args(field.annotation))
            model = next((c for c in candidates if isinstance(c, type) and issubclass(c, Section)), model)
    return model.known_keys()
