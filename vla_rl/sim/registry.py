"""Finding a suite by name, and its tasks by number or name."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from vla_rl.config import schema
from vla_rl.config.extensions import SIMULATORS
from vla_rl.config.limits import MAX_EPISODE_STEPS
from vla_rl.config.options import Trait
from vla_rl.errors import UserError, suggest
from vla_rl.files import expand_home
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.protocol import Suite
from vla_rl.sim.robot import RobotSpec

_DEFAULT_SUITE = schema.Env().suite  # its simulator also takes the files that no other reads


def suite_names() -> list[str]:
    """Return the names of the built-in and installed suites, the default first."""
    names = [name for backend in _backends() for name in backend.suites]
    return list(dict.fromkeys([_DEFAULT_SUITE, *names]))


def suite_name(typed: str) -> str:
    """Return a suite's canonical name. For a user's files, that is their absolute path."""
    _, name = _resolve(typed)
    return name


def imports_code(name: str) -> bool:
    return any(backend.imports_code(name) for backend in _backends())


def is_real_robot(typed: str) -> bool:
    """Tell without loading the suite, which would wait for the robot."""
    return any(backend.real_robot and backend.canonical_name(typed) for backend in _backends())


def find_suite(typed: str, env: schema.Env | None = None) -> Suite:
    """Load a suite, with its simulator's own keys taken from `env`."""
    env = env or schema.Env()
    backend, name = _resolve(typed)
    for key in env.unused_keys(backend.options):
        warnings.warn(f"env.{key} has no effect on {name}.", stacklevel=1)
    suite = backend.load(name, env.parse_options(backend.options, f"env.* for {name}"))
    for task in suite.tasks:
        if task.max_steps > MAX_EPISODE_STEPS and not env.max_steps:
            raise UserError(
                f"{name}: the task '{task.name}' has a step limit of {task.max_steps:,}, and the most is "
                f"{MAX_EPISODE_STEPS:,}. Lower its max_steps, or set env.max_steps."
            )
    return suite


def find_robot(typed: str, env: schema.Env) -> RobotSpec | None:
    """Return a suite's robot, if that can be known without running it."""
    backend, name = _resolve(typed)
    return backend.robot(name, env.parse_options(backend.options, f"env.* for {name}"))


def suite_for_planning(env: schema.Env) -> Suite:
    """Return the suite's tasks and sizes without downloading anything. It may not be playable."""
    backend, name = _resolve(env.suite)
    return backend.load_without_assets(name, env.parse_options(backend.options, f"env.* for {name}"))


def configured_suite(env: schema.Env) -> Suite:
    return find_suite(env.suite, env)


def evaluation_suite(config: schema.Config, training_suite: Suite) -> Suite:
    """Return the suite that a run is evaluated on, which `eval.renderer` may have drawn otherwise."""
    if config.evaluation_env == config.env:
        return training_suite
    if not isinstance(training_suite, MujocoSuite):
        warnings.warn(f"eval.renderer has no effect on {training_suite.name}.", stacklevel=1)
        return training_suite
    return configured_suite(config.evaluation_env)


def episode_options(name: str, env: schema.Env) -> dict[str, Any]:
    """Return the keys of a suite's simulator that are off their defaults, and that can change how an episode goes."""
    keys = set(env.changed_keys()) - env.keys_with(Trait.MAY_CHANGE)
    if not keys:
        return {}
    backend, _ = _resolve(name)
    options = env.parse_options(backend.options, f"env.* for {name}")
    return options.model_dump(mode="json", include=keys, exclude_defaults=True)


def without_renderer(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out the one option that changes only the frames, and those hardly. Actions replay alike under either."""
    return {key: value for key, value in options.items() if key != "renderer"}


def select_tasks(suite: Suite, wanted: Sequence[int | str] | None) -> list[int]:
    """Return the numbers of the wanted tasks. None means all of them."""
    if wanted is None:
        wanted = range(len(suite.tasks))
    numbers = [_task_number(suite, task) for task in wanted]
    if len(set(numbers)) < len(numbers):
        raise UserError(f"The tasks {list(wanted)} name one task twice.")
    suite.check_tasks(numbers)
    return numbers


def _task_number(suite: Suite, task: int | str) -> int:
    names = [known.name for known in suite.tasks]
    if not isinstance(task, str):
        if not 0 <= task < len(names):
            raise UserError(f"{suite.name} has no task {task}. Its tasks are numbered 0 to {len(names) - 1}.")
        if str(task) in names and names[task] != str(task):
            warnings.warn(
                f"Task {task} is taken by its number, so it is '{names[task]}' and not '{task}'.", stacklevel=1
            )
        return int(task)
    if task not in names:
        raise UserError(f"{suite.name} has no task '{task}'. {suggest(task, names)} For every task, set env.tasks=all.")
    return names.index(task)


def _backends() -> list[SimulatorBackend]:
    """Return the built-in backends, then the installed ones, which therefore cannot take over a built-in name."""
    built_in = SIMULATORS.built_in("backend", SimulatorBackend)
    installed = SIMULATORS.installed(SimulatorBackend).values()
    return [backend_class() for backend_class in (*built_in, *installed)]


def _resolve(typed: str) -> tuple[SimulatorBackend, str]:
    backends = _backends()
    for backend in backends:
        name = backend.canonical_name(typed)
        if name is not None:
            return backend, name

    path = expand_home(typed)
    if not os.path.exists(path):  # noqa: PTH110  (`Path.exists` raises on a name that is too long)
        raise UserError(f"'{typed}' is neither a suite nor a file. {suggest(typed, suite_names())}")
    path = path.resolve()
    for backend in backends:
        if backend.reads(path):
            return backend, str(path)
    default_backend, _ = _resolve(_DEFAULT_SUITE)
    return default_backend, str(path)
