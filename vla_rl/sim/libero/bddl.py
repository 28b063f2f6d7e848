"""Reading a user's BDDL task file before LIBERO does.

LIBERO's parser skips what it does not know, so a slip can leave a goal that always holds. It also passes angles to
`eval`. So it is given only a copy of what has been checked here.
"""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError, suggest
from vla_rl.files import read_limited

MAX_BYTES = 2**18
MAX_DEPTH = 20
MAX_OBJECTS = 100  # fixtures included
MAX_REGIONS = 1000

Node = Any  # a word, or a list of nodes

_TOKEN = re.compile(r"[()]|[^\s()]+")
_SECTIONS = (
    "problem",
    ":domain",
    ":language",
    ":requirements",
    ":scene_properties",
    ":regions",
    ":fixtures",
    ":objects",
    ":obj_of_interest",
    ":init",
    ":goal",
)
_REGION_ATTRIBUTES = {
    ":target": "NAME",
    ":ranges": "((X_LOW Y_LOW X_HIGH Y_HIGH))",
    ":yaw_rotation": "((LOW HIGH))",
    ":rgba": "(R G B A)",
}
# The numbers of names that each takes.
_PREDICATES = {
    "on": (2,),
    "in": (2,),
    "up": (1,),
    "open": (1,),
    "close": (1,),
    "turnon": (1,),
    "turnoff": (1,),
    "printjointstate": (1,),
    "true": (1, 2),
    "false": (1, 2),
}
_ANGLE_TERM = r"(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:np\.)?pi)"
_ANGLE = re.compile(rf"[-+]?{_ANGLE_TERM}(?:[-+*/]-?{_ANGLE_TERM})*", re.ASCII)  # such as -pi/2
_MAX_ANGLE_CHARACTERS = 100


@dataclass(frozen=True)
class Problem:
    name: str  # of the class of LIBERO's that builds its room
    instruction: str
    object_types: tuple[str, ...]  # of the movable ones
    fixture_types: tuple[str, ...]
    text: str  # for LIBERO's parser; it lacks the instruction

    def renamed(self, name: str) -> "Problem":
        return replace(self, name=name, text=self.text.replace(f"(problem {self.name})", f"(problem {name})", 1))


def read_problem(path: Path) -> Problem:
    data = read_limited(path, MAX_BYTES, "BDDL files")
    try:
        return _check_problem(_parse(data.decode("utf-8-sig", errors="replace")), path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _parse(text: str) -> list[Node]:
    """Return the file's lists. As in LIBERO, `;` begins a comment."""
    if "\0" in text:
        raise UserError("it is not UTF-8 text. Save it as UTF-8.")
    open_lists: list[list[Node]] = [[]]
    opening_lines = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        for token in _TOKEN.findall(line.partition(";")[0]):
            if token == "(":
                open_lists.append([])
                opening_lines.append(number)
                if len(opening_lines) > MAX_DEPTH:
                    raise UserError(f"line {number} is nested more than {MAX_DEPTH} deep. A `)` may be missing.")
            elif token != ")":
                open_lists[-1].append(token)
            elif opening_lines:
                opening_lines.pop()
                finished = open_lists.pop()
                open_lists[-1].append(finished)
            else:
                raise UserError(f"line {number} has a `)` too many.")
    if opening_lines:
        raise UserError(f"the `(` on line {opening_lines[-1]} is never closed. Note that `;` begins a comment.")
    return open_lists[0]


def _check_problem(nodes: list[Node], path: Path) -> Problem:
    if len(nodes) != 1 or _head(nodes[0]) != "define":
        raise UserError("it should be one list, (define (problem ...) ...). Check its parentheses.")
    written = _by_head(nodes[0][1:], "section")
    for name in [name for name in written if name not in _SECTIONS]:
        warnings.warn(f"{path}: ({name:.60} ...) has no effect. {suggest(name[:60], _SECTIONS)}", stacklevel=1)
        del written[name]
    instruction = " ".join(map(_format, written.pop(":language", ())))
    if not instruction:
        raise UserError("it has no instruction. Add (:language ...) to its problem.")
    sections = {name: _lowered(nodes) for name, nodes in written.items()}
    for required in ("problem", ":goal"):
        if not sections.get(required):
            raise UserError(f"it has no ({required} ...).")

    fixtures = _names_by_type(sections.get(":fixtures", []), ":fixtures")
    objects = _names_by_type(sections.get(":objects", []), ":objects")
    things = [name for names in (*fixtures.values(), *objects.values()) for name in names]
    if len(things) > MAX_OBJECTS:
        raise UserError(f"it has {len(things)} objects and fixtures, and the limit is {MAX_OBJECTS}.")
    regions = sections.get(":regions", [])
    if len(regions) > MAX_REGIONS:
        raise UserError(f"it has {len(regions)} regions, and the limit is {MAX_REGIONS}.")
    known_names = {*things, *map(_check_region, regions)}

    goal = list(_conditions(sections[":goal"]))
    if not goal:
        raise UserError("its :goal has no condition, so it would always hold.")
    for condition in goal:
        _check_condition(condition, known_names, ":goal")
    for condition in sections.get(":init", []):
        try:
            _check_condition(condition, known_names, ":init")
        except UserError as error:
            warnings.warn(f"{path}: {error} LIBERO skips it or fails on it.", stacklevel=1)

    sections |= {":fixtures": _typed_list(fixtures), ":objects": _typed_list(objects), ":goal": [["and", *goal]]}
    text = _format(["define", *([name, *content] for name, content in sections.items())])
    return Problem(_format(sections["problem"][-1]), instruction, tuple(objects), tuple(fixtures), text)


def _by_head(nodes: list[Node], kind: str) -> dict[str, list[Node]]:
    """Return what follows the first word of each list, by that word."""
    contents: dict[str, list[Node]] = {}
    for node in nodes:
        head = _head(node)
        if not head:
            raise UserError(f"'{_format(node):.60}' is no {kind}. Check the parentheses around it.")
        if head in contents:
            raise UserError(f"the {kind} {head} is given twice, and LIBERO would drop one. Join them.")
        contents[head] = node[1:]
    return contents


def _names_by_type(words: list[Node], section: str) -> dict[str, list[str]]:
    """Read `a b - type c - type`. LIBERO itself keeps only the last line of each type."""
    by_type: dict[str, list[str]] = {}
    names: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word != "-":
            names.append(word)
            continue
        type_name = next(remaining, None)
        if not all(isinstance(name, str) for name in (*names, type_name)):
            raise UserError(f"{section} should have lines such as `plate_1 - plate`.")
        by_type.setdefault(str(type_name), []).extend(names)
        names = []
    if names:
        raise UserError(f"{section}: {_format(names[0]):.60} has no type. Write it as in `plate_1 - plate`.")
    return {type_name: list(dict.fromkeys(names)) for type_name, names in by_type.items()}


def _typed_list(by_type: dict[str, list[str]]) -> list[str]:
    return [word for type_name, names in by_type.items() for word in (*names, "-", type_name)]


def _check_region(region: Node) -> str:
    """Return the name by which conditions refer to it."""
    name = _head(region)
    if not name:
        raise UserError(f":regions has {_format(region):.60}. Write (NAME (:target ...) (:ranges ...)).")
    attributes = _by_head(region[1:], f"attribute of the region {name:.60}")
    target = attributes.pop(":target", [])
    if len(target) != 1 or not isinstance(target[0], str):
        raise UserError(f"the region {name:.60} should have one (:target NAME).")

    for attribute, content in attributes.items():
        if attribute not in _REGION_ATTRIBUTES:
            raise UserError(f"the region {name:.60} has {attribute:.60}. {suggest(attribute[:60], _REGION_ATTRIBUTES)}")
        if not _is_well_formed(attribute, content):
            form = _REGION_ATTRIBUTES[attribute]
            raise UserError(f"the region {name:.60} should have ({attribute} {form}), in numbers.")
    return f"{target[0]}_{name}"


def _is_well_formed(attribute: str, content: list[Node]) -> bool:
    if len(content) != 1 or not isinstance(content[0], list):
        return False
    rows = content if attribute == ":rgba" else content[0]
    length, is_value = (2, _is_angle) if attribute == ":yaw_rotation" else (4, _is_number)
    return all(isinstance(row, list) and len(row) == length and all(map(is_value, row)) for row in rows)


def _is_number(word: Node) -> bool:
    try:
        return math.isfinite(float(word))
    except (TypeError, ValueError):
        return False


def _is_angle(word: Node) -> bool:
    return isinstance(word, str) and len(word) <= _MAX_ANGLE_CHARACTERS and bool(_ANGLE.fullmatch(word))


def _conditions(nodes: list[Node]) -> Iterator[Node]:
    """Yield all that must hold. Of several conditions without an `And`, LIBERO itself checks only the first."""
    for node in nodes:
        if _head(node) == "and":
            yield from _conditions(node[1:])
        else:
            yield node


def _check_condition(condition: Node, known_names: set[str], section: str) -> None:
    predicate = _head(condition)
    where = f"{section} has {_format(condition):.100}"
    if predicate not in _PREDICATES:
        raise UserError(f"{where}, whose predicate LIBERO lacks. {suggest(predicate[:60], _PREDICATES)}")
    names = [_format(name) for name in condition[1:]]
    if len(names) not in _PREDICATES[predicate]:
        raise UserError(f"{where}, but '{predicate}' takes {_PREDICATES[predicate][0]} names.")
    for name in names:
        if name not in known_names:
            advice = suggest(name[:100], sorted(known_names)) if section == ":goal" else ""
            raise UserError(f"{where}, but there is no object or region '{name:.100}'. {advice:.300}".rstrip())


def _head(node: Node) -> str:
    """Return a list's first word in lower case, or nothing."""
    has_head = isinstance(node, list) and node and isinstance(node[0], str)
    return node[0].lower() if has_head else ""


def _lowered(node: Node) -> Node:
    return node.lower() if isinstance(node, str) else [_lowered(child) for child in node]


def _format(node: Node) -> str:
    return node if isinstance(node, str) else f"({' '.join(map(_format, node))})"
