"""Any gymnasium environment as a suite: `gym:Id`, `gym:module:name` or `gym:file.py:name`.

`docs/own_robot.md` describes the conventions, and `examples/reach.py` is a worked example. A `VectorEnv` becomes a
batched suite.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from vla_rl.errors import UserError
from vla_rl.plugins import describe_failure, import_user_module, load_plugin, parse_arguments, source_files
from vla_rl.sim.gymnasium.batch import GymVectorEnv
from vla_rl.sim.gymnasium.batched_suite import GymBatchedSuite, first_observation, stated_max_steps
from vla_rl.sim.gymnasium.conventions import describe_robot
from vla_rl.sim.gymnasium.observations import ObservationReader
from vla_rl.sim.gymnasium.options import GymOptions
from vla_rl.sim.gymnasium.seeds import takes_large_seeds
from vla_rl.sim.gymnasium.simulator import GymEnv, GymSimulator, GymWorld, reset_env
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite, Task
from vla_rl.sim.rendering.opengl import import_triton_first
from vla_rl.sim.robot import RobotSpec

PREFIX = "gym:"
_DEFAULT_MAX_STEPS = 200


@dataclass(frozen=True)
class GymSuite(Suite):
    name: str
    tasks: tuple[Task, ...]
    has_expert: bool
    robot: RobotSpec
    reader: ObservationReader
    options: GymOptions
    large_seeds: bool
    python_files: tuple[Path, ...] = ()

    public_units = "unit_range"
    square_env_images = True

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(snapshot=False, expert=self.has_expert)

    @property
    def user_files(self) -> tuple[Path, ...]:
        return self.python_files

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        def create_env(task: int) -> GymEnv:
            return _create_env(self.name, self.tasks[task].name, self.options)

        return GymSimulator(create_env, self.reader, self.large_seeds)

    def expert(self) -> Expert:
        self.require_expert()
        return GymWorld.expert_action


def absolute_name(suite_name: str) -> str:
    """Return the name with the path of its Python file, if it has one, made absolute."""
    module, env_name = _split_name(suite_name)
    if not module.endswith(".py"):
        return suite_name
    return f"{PREFIX}{Path(module).expanduser().resolve()}:{env_name}"


def load_suite(name: str, options: GymOptions) -> Suite:
    """Make the environment once, to learn its tasks and its robot."""
    import_triton_first()  # the environment may load Mesa into this process
    try:
        instructions: dict[str, str] | None = getattr(_find_factory(name), "tasks", None)  # by task
        first_task = next(iter(instructions)) if instructions else ""
        env = _create_env(name, first_task, options)
    except (ImportError, OSError, SyntaxError, gym.error.Error) as error:
        raise UserError(f"{name} cannot be made: {error}. Write gym:Id, gym:module:name or gym:file.py:name.") from None

    with closing(env):
        is_batched = isinstance(env, VectorEnv)
        space = env.single_action_space if is_batched else env.action_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise UserError(f"{name} has the action space {space}. It should be a Box with one axis.")
        observation, info = _first_reset(name, env)
        renders = _renders(env)
        reader = ObservationReader.from_example(observation, info, options, renders)
        if not instructions:
            _, env_name = _split_name(name)
            instructions = {env_name: reader.instruction(observation, info) or env_name}

        max_steps = _max_steps(env)
        tasks = tuple(Task(task, instruction, max_steps) for task, instruction in instructions.items())
        robot = describe_robot(space.low, space.high, reader, renders, env.metadata.get("render_fps"), options)
        python_files = _python_files(name, options)
        if is_batched:
            create_env = partial(_create_env, name, options=options)
            return GymBatchedSuite.from_example(name, tasks, robot, reader, create_env, env, python_files)
        has_expert = env.has_wrapper_attr("expert_action")
        return GymSuite(name, tasks, has_expert, robot, reader, options, takes_large_seeds(env), python_files)


def _python_files(suite_name: str, options: GymOptions) -> tuple[Path, ...]:
    """Return the user's modules behind an environment that has been made, so that its id is registered."""
    names = [suite_name.removeprefix(PREFIX), *options.wrapper]
    _, env_name = _split_name(suite_name)
    for spec in gym.registry.values():
        if env_name in (spec.id, spec.id.removesuffix(f"-v{spec.version}")):
            entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
            names += [_plugin_name(entry_point) for entry_point in entry_points]
    files = [file for name in names for file in source_files(name)]
    return tuple(dict.fromkeys(files))


def _plugin_name(entry_point: Any) -> str:
    """Return `module:name` for an id's entry point, which is such a text, a class or a function."""
    if isinstance(entry_point, str):
        return entry_point
    function = entry_point.func if isinstance(entry_point, partial) else entry_point
    return f"{getattr(function, '__module__', '')}:"


def _first_reset(name: str, env: GymEnv | GymVectorEnv) -> tuple[Any, dict[str, Any]]:
    try:
        return first_observation(env) if isinstance(env, VectorEnv) else reset_env(env, seed=0)
    except UserError:
        raise
    except Exception as error:
        advice = "If it renders with MuJoCo and this machine has no display, set MUJOCO_GL to egl or osmesa."
        raise UserError(f"{name} failed to reset. {advice}\n{describe_failure(error)}") from None


def _renders(env: GymEnv | GymVectorEnv) -> bool:
    """Whether it, or a wrapper, has a `render` of its own. Calling it may need OpenGL, which workers set up."""
    if isinstance(env, VectorEnv):
        base = env.unwrapped
        return _renders(base.envs[0]) if isinstance(base, SyncVectorEnv) else env.render_mode == "rgb_array"
    while isinstance(env, gym.Wrapper):
        if type(env).render is not gym.Wrapper.render and not type(env).__module__.startswith("gymnasium."):
            return True
        env = env.env
    return type(env).render is not gym.Env.render


def _split_name(suite_name: str) -> tuple[str, str]:
    """Return the module or file, which is empty for `gym:Id`, and the name of the environment."""
    module, _, env_name = suite_name.removeprefix(PREFIX).rpartition(":")
    return module, env_name


@cache
def _find_factory(suite_name: str) -> Callable[..., GymEnv]:
    """Return the module's class or function of that name. Any other name is an id, which the module may register."""
    module, env_name = _split_name(suite_name)
    if module:
        factory = vars(import_user_module(module)).get(env_name)
        if factory:
            return factory
    return partial(gym.make, env_name, render_mode="rgb_array")


def _create_env(suite_name: str, task_name: str, options: GymOptions) -> Any:
    """Call the factory, and wrap the result. Only a factory that lists its `tasks` is given the name of the task."""
    factory = _find_factory(suite_name)
    task = [task_name] if hasattr(factory, "tasks") else []
    try:
        env = factory(*task, **parse_arguments(factory, options.arguments))
    except (TypeError, ValueError) as error:
        raise UserError(f"{suite_name} cannot be made. Check env.arguments.\n{describe_failure(error)}") from None

    for name in options.wrapper:
        wrapper = load_plugin(name, "env.wrapper")
        try:
            env = wrapper(env)
        except Exception as error:
            raise UserError(f"env.wrapper: {name} failed on the environment.\n{describe_failure(error)}") from None
        if not isinstance(env, gym.Env | VectorEnv):
            raise UserError(f"env.wrapper: {name} returned {env!r:.60}. It should return the wrapped environment.")
    return env


def _max_steps(env: GymEnv | GymVectorEnv) -> int:
    if isinstance(env, VectorEnv):
        return stated_max_steps(env) or _DEFAULT_MAX_STEPS
    if env.spec and env.spec.max_episode_steps:
        return env.spec.max_episode_steps
    return getattr(env.unwrapped, "max_steps", _DEFAULT_MAX_STEPS)
