"""From `env.tasks` to the numbers of tasks."""

import warnings
from collections.abc import Sequence

from vla_rl.errors import UserError, suggest
from vla_rl.sim.mixture import SuiteMixture, suite_label
from vla_rl.sim.protocol import Suite

Wanted = Sequence[int | str] | None  # None means all

_MAX_NAMES_COMPARED = 200  # for a spelling hint


def select_tasks(suite: Suite, wanted: Wanted) -> list[int]:
    """Return the numbers of the wanted tasks."""
    if isinstance(suite, SuiteMixture):
        return suite.join_tasks(select_in_each(suite.members, wanted))
    numbers = suite.default_tasks() if wanted is None else _task_numbers(suite, wanted)
    if len(set(numbers)) < len(numbers):
        raise UserError(f"The tasks {list(wanted or ())} name one task twice.")
    suite.check_tasks(numbers)
    return numbers


def select_in_each(suites: Sequence[Suite], wanted: Wanted) -> list[list[int]]:
    """Return each suite's tasks. `SUITE/TASK` counts for one suite, a number for all, and a name for those with it."""
    if wanted is None or len(suites) == 1:
        return [select_tasks(suite, wanted) for suite in suites]
    names = [{task.name for task in suite.tasks} for suite in suites]
    wanted_in_each: list[list[int | str]] = [[] for _ in suites]
    for task in wanted:
        label, own_task = _split_label(task, suites)
        owners = [index for index, suite in enumerate(suites) if label == suite_label(suite)]
        owners = owners or [index for index in range(len(suites)) if task in names[index]]
        for index in owners or range(len(suites)):
            is_number = label and str(own_task).isdecimal() and own_task not in names[index]
            wanted_in_each[index].append(int(own_task) if is_number else own_task)

    for suite, own_wanted in zip(suites, wanted_in_each, strict=True):
        if not own_wanted:
            raise UserError(f"env.tasks names no task of {suite.name}. Add one, as in {suite_label(suite)}/0.")
    return [select_tasks(suite, own_wanted) for suite, own_wanted in zip(suites, wanted_in_each, strict=True)]


def _split_label(task: int | str, suites: Sequence[Suite]) -> tuple[str | None, int | str]:
    label, slash, own_task = str(task).partition("/")
    return (label, own_task) if slash and label in map(suite_label, suites) else (None, task)


def _task_numbers(suite: Suite, wanted: Sequence[int | str]) -> list[int]:
    numbers_by_name: dict[str, int] = {}
    for number, task in enumerate(suite.tasks):
        numbers_by_name.setdefault(task.name, number)
    return [_task_number(suite, task, numbers_by_name) for task in wanted]


def _task_number(suite: Suite, task: int | str, numbers_by_name: dict[str, int]) -> int:
    if not isinstance(task, str):
        if not 0 <= task < len(suite.tasks):
            raise UserError(f"{suite.name} has no task {task}. Its tasks are numbered 0 to {len(suite.tasks) - 1}.")
        name = suite.tasks[task].name
        if str(task) in numbers_by_name and name != str(task):
            warnings.warn(f"Task {task} is taken by its number, so it is '{name}' and not '{task}'.", stacklevel=1)
        return int(task)
    if task not in numbers_by_name:
        is_short_list = len(numbers_by_name) <= _MAX_NAMES_COMPARED
        hint = suggest(task, numbers_by_name) if is_short_list else f"`vla-rl list {suite.name}` shows them."
        raise UserError(f"{suite.name} has no task '{task}'. {hint} For every task, set env.tasks=all.")
    return numbers_by_name[task]
