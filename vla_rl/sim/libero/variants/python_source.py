"""Reading what LIBERO's and its forks' Python files declare, without running them."""

import ast
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.errors import UserError, name_some
from vla_rl.files import read_limited
from vla_rl.sim.libero.bddl import Problem
from vla_rl.sim.libero.stock import package_root

_MAX_BYTES = 2**24
_CLASS = re.compile(r"^class (\w+)\((\w+)\):", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


class ClassText(NamedTuple):
    base: str
    body: str


def read_literal(path: Path, variable: str) -> Any:
    """Return the literal that a file assigns to a variable."""
    source = read_limited(path, _MAX_BYTES, "Python files")
    try:
        assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
        values = [node.value for node in assignments if ast.unparse(node.targets[0]) == variable]
        return ast.literal_eval(values[-1])
    except (SyntaxError, ValueError, TypeError, IndexError, RecursionError, MemoryError):
        raise UserError(f"{path} should give {variable} as a plain literal. Restore the file.") from None


def read_classes(path: Path) -> dict[str, ClassText]:
    """LIBERO-Plus's rooms take 160,000 lines, whose syntax trees would take seconds to build."""
    source = read_limited(path, _MAX_BYTES, "Python files").decode(errors="replace")
    _, *parts = _CLASS.split(_COMMENT.sub("", source))
    return {name: ClassText(base, body) for name, base, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)}


def object_type(class_name: str) -> str:
    """Return the name by which BDDL files know a class. `CanOfSoda_1` is `can_of_soda__1`."""
    return re.sub(r"(?<!^)(?=[A-Z0-9])", "_", class_name).lower()


def check_object_types(problem: Problem, bddl_file: Path, added_types: Collection[str]) -> None:
    """Refuse an unknown object now, and not hours later, when its scene is built."""
    unknown = [name for name in problem.object_types if name not in _stock_types() and name not in added_types]
    if unknown:
        raise UserError(f"{bddl_file} has objects of the unknown type {name_some(unknown)}. Restore the file.")


@cache
def _stock_types() -> set[str]:
    files = (package_root() / "envs" / "objects").glob("*.py")
    return {object_type(name) for file in files for name in read_classes(file)}
