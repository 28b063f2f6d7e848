"""Finding a suite by name."""

import os
import warnings
from typing import Any

from vla_rl.config import schema
from vla_rl.config.extensions import SIMULATORS
from vla_rl.config.limits import MAX_EPISODE_STEPS
from vla_rl.config.options import FOR_RECORDS, Options, Trait
from vla_rl.errors import UserError, suggest
from vla_rl.files import expand_home
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.mixture import SuiteMixture, members_of
from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.protocol import Suite
from vla_rl.sim.robot import RobotSpec

_DEFAULT_SUITE = schema.Env().suite  # its simulator also takes the files that no other reads


def suite_names() -> list[str]:
    """Return the names of the built-in and installed suites, the default first."""
    names = [name for backend in _backends() for name in backend.suites]
    return list(dict.fromkeys([_DEFAULT_SUITE, *names]))


def split_suites(typed: str) -> list[str]:
    """Split `env.suite` at its commas, unless it is one path that holds some, alone or as in `gym:PATH:name`."""
    paths = [part for part in (typed, *typed.split(":")) if "," in part]
    if not paths or any(os.path.exists(expand_home(path)) for path in paths):  # noqa: PTH110  (as in `_resolve`)
        return [typed]
    return [name.strip() for name in typed.split(",")]


def suite_name(typed: str) -> str:
    """Return a suite's canonical name. For a user's files, that is their absolute path."""
    return ",".join(name for _, name in _resolve_all(typed))


def statistics_names(canonical: str) -> list[str]:
    """Return every name that `Suite.statistics_name` may give, without loading the suites."""
    names = [each for name in split_suites(canonical) for each in _varied_suites(name) or (name,)]
    return list(dict.fromkeys(names))


def benchmark_names(typed: str) -> list[str]:
    """Return those of the suites whose tasks are variants of others'."""
    return [suite_name(name) for name in split_suites(typed) if _varied_suites(name)]


def option_keys(typed: str) -> set[str]:
    """Return the `env.*` keys that belong to the suites' simulators."""
    return {key for backend, _ in _resolve_all(typed) for key in backend.options.model_fields}


def imports_code(name: str) -> bool:
    parts = [name, *(part.strip() for part in name.split(","))]
    return any(backend.imports_code(part) for backend in _backends() for part in parts)


def is_real_robot(typed: str) -> bool:
    """Tell without loading the suite, which would wait for the robot."""
    robot_backends = [backend for backend in _backends() if backend.real_robot]
    return any(backend.canonical_name(name) for backend in robot_backends for name in split_suites(typed))


def find_suites(typed: str, env: schema.Env) -> list[Suite]:
    """Load each of the suites that are named, with its simulator's own keys taken from `env`."""
    resolved = _resolve_all(typed)
    for backend, name in resolved:
        if "perturb" in env.unused_keys(backend.options):  # its results would be taken for perturbed ones
            raise UserError(f"{name} cannot be perturbed. env.perturb is for LIBERO's suites, robosuite and tabletop.")
    for key in env.changed_keys():
        if all(key not in backend.options.model_fields for backend, _ in resolved):
            warnings.warn(f"env.{key} has no effect on {suite_name(typed)}.", stacklevel=1)
    return [_load(backend, name, env) for backend, name in resolved]


def find_suite(typed: str, env: schema.Env | None = None) -> Suite:
    """Load a suite. Several become one."""
    if len(split_suites(typed)) > 1 and is_real_robot(typed):
        raise UserError(f"A real robot cannot train together with other suites, as in {typed}.")
    return _as_one(find_suites(typed, env or schema.Env()))


def find_robot(typed: str, env: schema.Env) -> RobotSpec | None:
    """Return a suite's robot, if that can be known without running it. Of several suites, it is the first one's."""
    (backend, name), *_ = _resolve_all(typed)
    return backend.robot(name, _options(backend, name, env))


def suite_for_planning(env: schema.Env) -> Suite:
    """Return the suite's tasks and sizes without downloading anything. It may not be playable."""
    resolved = _resolve_all(env.suite)
    return _as_one([backend.load_without_assets(name, _options(backend, name, env)) for backend, name in resolved])


def configured_suite(env: schema.Env) -> Suite:
    return find_suite(env.suite, env)


def evaluation_suite(config: schema.Config, training_suite: Suite) -> Suite:
    """Return the suite that a run is evaluated on, which `eval.renderer` and `eval.perturbed` may change."""
    if config.evaluation_env == config.env:
        return training_suite
    if not any(isinstance(suite, MujocoSuite) for suite in members_of(training_suite)):
        warnings.warn(f"eval.renderer has no effect on {training_suite.name}.", stacklevel=1)
        return training_suite
    return configured_suite(config.evaluation_env)


def episode_options(name: str, env: schema.Env) -> dict[str, Any]:
    """Return the keys of a suite's simulator that are off their defaults, and that can change how an episode goes."""
    keys = set(env.changed_keys()) - env.keys_with(Trait.MAY_CHANGE) - env.keys_with(Trait.SELECTS)
    if not keys:
        return {}
    options: dict[str, Any] = {}
    for backend, own_name in _resolve_all(name):
        own_options = _options(backend, own_name, env)
        options |= own_options.model_dump(mode="json", include=keys, exclude_defaults=True, context=FOR_RECORDS)
    return options


def without_renderer(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out the one option that changes only the frames, and those hardly. Actions replay alike under either."""
    return {key: value for key, value in options.items() if key != "renderer"}


def _varied_suites(name: str) -> tuple[str, ...]:
    benchmarks = [backend for backend in _backends() if backend.varied_suites]
    return next((backend.varied_suites for backend in benchmarks if backend.canonical_name(name)), ())


def _options(backend: SimulatorBackend, name: str, env: schema.Env) -> Options:
    return env.parse_options(backend.options, f"env.* for {name}")


def _load(backend: SimulatorBackend, name: str, env: schema.Env) -> Suite:
    suite = backend.load(name, _options(backend, name, env))
    for task in suite.tasks:
        if task.max_steps > MAX_EPISODE_STEPS and not env.max_steps:
            raise UserError(
                f"{name}: the task '{task.name}' has a step limit of {task.max_steps:,}, and the most is "
                f"{MAX_EPISODE_STEPS:,}. Lower its max_steps, or set env.max_steps."
            )
    return suite


def _as_one(suites: list[Suite]) -> Suite:
    return suites[0] if len(suites) == 1 else SuiteMixture(suites)


def _resolve_all(typed: str) -> list[tuple[SimulatorBackend, str]]:
    names = split_suites(typed)
    if "" in names:
        raise UserError(f"env.suite is '{typed}', which has a comma too many.")
    return [_resolve(name) for name in names]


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
