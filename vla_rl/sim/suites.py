"""Finding a suite by name, and its tasks by number or name."""

from collections.abc import Sequence
from pathlib import Path

from vla_rl.errors import UserError, suggest
from vla_rl.files import shipped
from vla_rl.sim.libero import suite as libero
from vla_rl.sim.protocol import Suite
from vla_rl.sim.tabletop import suite as tabletop


def find_suite(name: str, assets: str | None = None) -> Suite:
    """`name` is `tabletop`, a LIBERO suite, or the path of a scene file or of a folder of them."""
    plain = name.lower().replace("-", "_").replace("libero_long", "libero_10")
    if plain == "tabletop":
        return tabletop.load_suite(plain, shipped("envs") / plain)
    if plain in libero.STEP_LIMITS:
        return libero.load_suite(plain, assets)
    path = Path(name).expanduser()
    if path.exists():
        return tabletop.load_suite(str(path.resolve()), path)
    raise UserError(f"'{name}' is neither a suite nor a file. {suggest(name, ['tabletop', *libero.STEP_LIMITS])}")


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
