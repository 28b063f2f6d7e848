"""Finding a suite by name, and its tasks by number or name."""

from collections.abc import Sequence
from pathlib import Path

from vla_rl.config import schema
from vla_rl.errors import UserError, suggest
from vla_rl.files import shipped
from vla_rl.sim import imported
from vla_rl.sim.libero import suite as libero
from vla_rl.sim.libero.robosuite_tasks import RobosuiteSuite
from vla_rl.sim.protocol import Suite
from vla_rl.sim.tabletop import suite as tabletop

BUILT_IN = ("tabletop", "robosuite", *libero.STEP_LIMITS)


def suite_name(typed: str) -> str:
    """A built-in suite's usual name, or the same name with its path made absolute."""
    if typed.startswith(imported.PREFIX):
        return imported.full_name(typed)
    plain, path = typed.lower().replace("-", "_").replace("libero_long", "libero_10"), Path(typed).expanduser()
    if plain in BUILT_IN:
        return plain
    if path.exists():
        return str(path.resolve())
    raise UserError(f"'{typed}' is neither a suite nor a file. {suggest(typed, BUILT_IN)}")


def configured_suite(env: schema.Env) -> Suite:
    return find_suite(env.suite, env.assets, env.stepping)


def find_suite(typed: str, assets: str | None = None, stepping: str = "compiled") -> Suite:
    if stepping not in ("compiled", "stock"):
        raise UserError(f"stepping is '{stepping}'. Choose from: compiled, stock.")
    name = suite_name(typed)
    if name in libero.STEP_LIMITS:
        return libero.load_suite(name, assets, stepping)
    if name == "tabletop":
        return tabletop.load_suite(name, shipped("envs") / name)
    if name == "robosuite":
        return RobosuiteSuite(stepping)
    if name.startswith(imported.PREFIX):
        return imported.load_suite(name)
    path = Path(name)
    if bddl := [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.suffix == ".bddl"]:
        return libero.load_bddl(name, bddl, assets, stepping)
    return tabletop.load_suite(name, path)


def select_tasks(suite: Suite, wanted: Sequence[int | str] | None) -> list[int]:
    names = [task.name for task in suite.tasks]
    if wanted is None:
        return list(range(len(names)))
    chosen = []
    for task in wanted:
        if isinstance(task, str) and task not in names:
            raise UserError(
                f"{suite.name} has no task '{task}'. {suggest(task, names)} For every task, set env.tasks=all."
            )
        if not isinstance(task, str) and not 0 <= task < len(names):
            raise UserError(f"{suite.name} has no task {task}. Its tasks are numbered 0 to {len(names) - 1}.")
        chosen.append(names.index(task) if isinstance(task, str) else int(task))
    if len(set(chosen)) < len(chosen):
        raise UserError(f"The tasks {list(wanted)} name one task twice.")
    return chosen
