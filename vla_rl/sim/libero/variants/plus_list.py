"""LIBERO-Plus's list of variants, and what their names say."""

import re
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, TypeAdapter

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.sim.libero.options import BASE_SUITES
from vla_rl.sim.libero.variants.copies import PLUS
from vla_rl.sim.libero.variants.python_source import read_literal

KINDS = ("camera", "robot", "language", "light", "background", "noise", "layout")  # in the order of the paper's table
CLASSIFICATION_FILE = "benchmark/task_classification.json"
_TASK_MAP_FILE = "benchmark/libero_suite_task_map.py"  # the same names in the same order, without their levels

_VIEW = r"_view_(?P<view>\d{1,3}(_\d{1,3}){4})_initstate_(?P<home>\d{1,3})(_noise_(?P<noise>\d{1,2}))?"
_SUFFIX = re.compile(
    rf"(?P<language>_language_\d+)?{_VIEW}|(?P<light>_light_\d+)|(?P<background>_(table|tb)_\d+)"
    r"|(?P<layout>_add_\d+|(_moved)?_level\d+_sample\d+)"
)
_HOMES = 500
_NOISES = 50


class Listed(BaseModel):
    name: str
    difficulty_level: int | None = Field(None, ge=1, le=5)  # 121 of the light variants have none


class View(NamedTuple):
    """The scene camera's change, in degrees."""

    orbit: int = 0
    elevation: int = 0
    distance_percent: int = 100
    pan: int = 0
    tilt: int = 0


class Changes(NamedTuple):
    """What a variant changes besides its BDDL file. 0 leaves the arm's home, and the frames, as they are."""

    view: View = View()
    home: int = 0
    noise: int = 0


class ParsedName(NamedTuple):
    task: int  # of the stock suite
    kind: str
    bddl_name: str
    changes: Changes


def read_list(root: Path) -> dict[str, list[Listed]]:
    """Return the variants of each stock suite."""
    path = root / CLASSIFICATION_FILE
    if not path.exists():
        path = root / _TASK_MAP_FILE
    if not path.exists():
        raise PLUS.wrong_folder(root, CLASSIFICATION_FILE)
    content = read_json(path) if path.suffix == ".json" else None
    try:
        if content is None:
            task_map = read_literal(path, "libero_task_map")
            content = {suite: [{"name": name} for name in task_map[suite]] for suite in BASE_SUITES}
        return {suite: TypeAdapter(list[Listed]).validate_python(content[suite]) for suite in BASE_SUITES}
    except UserError:
        raise
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} should list the variants of {', '.join(BASE_SUITES)}. {PLUS.advice}") from None


def parse_name(name: str, stock_names: list[str]) -> ParsedName | None:
    """A name is a stock task's, then a suffix. It is matched from the front, since one stock name holds `_table_`."""
    for task, stock_name in enumerate(stock_names):
        suffix = _SUFFIX.fullmatch(name, len(stock_name)) if name.startswith(stock_name) else None
        if suffix is None:
            continue
        if not suffix["view"]:
            kind = next(kind for kind in ("light", "background", "layout") if suffix[kind])
            return ParsedName(task, kind, name, Changes())
        changes = Changes(View(*map(int, suffix["view"].split("_"))), int(suffix["home"]), int(suffix["noise"] or 0))
        if changes.home > _HOMES or changes.noise > _NOISES:
            return None
        kind = "language" if suffix["language"] else _kind_of(changes)
        return ParsedName(task, kind, stock_name + (suffix["language"] or ""), changes)
    return None


def _kind_of(changes: Changes) -> str:
    if changes.noise:
        return "noise"
    return "robot" if changes.home else "camera"
