"""Any gymnasium environment as a suite: `gym:Id`, `gym:module:name` or `gym:file.py:name`.

`docs/own_robot.md` describes the conventions, and `examples/reach.py` is a worked example. A `VectorEnv` becomes a
batched suite.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from vla_rl.errors import UserError
from vla_rl.files import expand_home
from vla_rl.plugins import (
    describe_failure,
    import_user_module,
    load_plugin,
    parse_arguments,
    source_files,
    watching_side_effects,
)
from vla_rl.sim.checks import EnvWarning, naming_env
from vla_rl.sim.gymnasium import declarations
from vla_rl.sim.gymnasium.batch import GymVectorEnv
from vla_rl.sim.gymnasium.batched_suite import GymBatchedSuite, first_observation
from vla_rl.sim.gymnasium.conventions import describe_robot
from vla_rl.sim.gymnasium.instructions import InstructionTracker
from vla_rl.sim.gymnasium.observations import ObservationReader, flatten
from vla_rl.sim.gymnasium.options import GymOptions
from vla_rl.sim.gymnasium.outcomes import SuccessReader, unpack_reset
from vla_rl.sim.gymnasium.scaled_actions import ScaledActions
from vla_rl.sim.gymnasium.seeds import takes_large_seeds
from vla_rl.sim.gymnasium.simulator import GymEnv, GymSimulator, GymWorld
from vla_rl.sim.gymnasium.wrappers import all_layers
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite, Task
from vla_rl.sim.rendering.info import RendererProbe, probe_imported_env
from vla_rl.sim.rendering.opengl import import_triton_first
from vla_rl.sim.robot import RobotSpec

PREFIX = "gym:"
_DESCRIPTION_SUFFIXES = (".xml", ".urdf", ".mjcf", ".bddl", ".yaml", ".yml", ".toml")  # which it reads, not writes
_NAME_ADVICE = "Write gym:Id, gym:module:name or gym:file.py:name."


@dataclass(frozen=True)
class GymSuite(Suite):
    name: str
    tasks: tuple[Task, ...]
    has_expert: bool
    robot: RobotSpec
    reader: ObservationReader
    options: GymOptions
    large_seeds: bool
    files: tuple[Path, ...] = ()

    public_units = "unit_range"
    square_env_images = True
    needs_probing = True

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(snapshot=False, expert=self.has_expert)

    @property
    def user_files(self) -> tuple[Path, ...]:
        return self.files

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        def create_env(task: int) -> GymEnv:
            return _create_task_env(self.name, self.options, self.robot, self.tasks[task])

        return GymSimulator(self.name, create_env, self.reader, SuccessReader(self.options), self.large_seeds)

    def renderer_probe(self) -> RendererProbe:
        return probe_imported_env if self.robot.cameras else super().renderer_probe()

    def expert(self) -> Expert:
        self.require_expert()
        return GymWorld.expert_action


def absolute_name(suite_name: str) -> str:
    """Return the name with the path of its Python file, if it has one, made absolute."""
    module, env_name = _split_name(suite_name)
    if not module.endswith(".py"):
        return suite_name
    return f"{PREFIX}{expand_home(module).resolve()}:{env_name}"


def load_suite(name: str, options: GymOptions) -> Suite:
    """Make the environment once, to learn its tasks and its robot."""
    import_triton_first()  # the environment may load Mesa into this process
    _find_factory.cache_clear()  # its file may have been edited
    with naming_env(name):
        instructions = {str(task): text for task, text in declarations.declared_tasks(_find_factory(name)).items()}
        env = _create_env(name, next(iter(instructions), ""), options)
        with closing(env):
            return _describe_suite(name, env, instructions, options)


def _describe_suite(name: str, env: Any, instructions: dict[str, str], options: GymOptions) -> Suite:
    """`instructions` is by task, and is empty if the environment lists none."""
    space = declarations.action_box(env)
    observation, info = _first_reset(name, env)
    renders = declarations.renders(env)
    with all_layers(env) as layers:
        stack_size = declarations.stack_size(layers)
        if not instructions:
            declarations.warn_of_unlisted_tasks(name, layers)
    reader = ObservationReader.from_example(observation, info, options, renders, instructions, stack_size)
    first_state = reader.state(observation)
    if not instructions:
        _, env_name = _split_name(name)
        instruction = InstructionTracker(reader.instruction_source).read(flatten(observation), info)
        instructions = {env_name: instruction or env_name}
        if not instruction and hasattr(env.unwrapped, "instruction"):
            warnings.warn(
                f"{name}: its attribute `instruction` is not read, so the instruction is '{env_name}'. "
                "Return it in the `info` of reset.",
                stacklevel=1,
            )

    declarations.warn_of_unusable_limit(name, env)
    max_steps = declarations.step_limit(env)
    tasks = tuple(Task(task, instruction, max_steps) for task, instruction in instructions.items())
    render_fps = (env.metadata or {}).get("render_fps")
    robot = describe_robot(space.low, space.high, reader, renders, render_fps, options)
    files = _find_user_files(name, env, options)
    if isinstance(env, VectorEnv):
        create_env = partial(_create_task_env, name, options, robot)
        return GymBatchedSuite.from_example(name, tasks, robot, reader, options, create_env, env, files)

    observation, _ = _first_reset(name, env)
    if not np.allclose(reader.state(observation), first_state):
        warnings.warn(
            f"{name} gave two different starts for one seed. So evaluations cannot be repeated or paired, videos "
            "show other episodes, and a group's attempts do not share their start. Draw all that is random from "
            "self.np_random, after super().reset(seed=seed).",
            stacklevel=1,
        )
    has_expert = env.has_wrapper_attr("expert_action")
    return GymSuite(name, tasks, has_expert, robot, reader, options, takes_large_seeds(env), files)


def _find_user_files(suite_name: str, env: Any, options: GymOptions) -> tuple[Path, ...]:
    """Return the user's modules that name, register, define and wrap it, and the descriptions that it is given."""
    entry_points = [suite_name.removeprefix(PREFIX), *options.wrapper, type(env.unwrapped)]
    registered = gym.registry.get(getattr(env.unwrapped.spec, "id", ""))
    if registered:
        entry_points += [registered.entry_point, *(wrapper.entry_point for wrapper in registered.additional_wrappers)]
    files = [file for entry_point in entry_points for file in source_files(_plugin_name(entry_point))]
    for value in options.arguments.values():
        if isinstance(value, str) and value.endswith(_DESCRIPTION_SUFFIXES) and Path(value).is_file():
            files.append(Path(value).resolve())
    return tuple(dict.fromkeys(files))


def _plugin_name(entry_point: Any) -> str:
    """Return `module:name` for an id's entry point, which is such a text, a class or a function."""
    if isinstance(entry_point, str):
        return entry_point
    function = entry_point.func if isinstance(entry_point, partial) else entry_point
    return f"{getattr(function, '__module__', '')}:"


def _first_reset(name: str, env: GymEnv | GymVectorEnv) -> tuple[Any, Mapping[str, Any]]:
    try:
        return first_observation(env) if isinstance(env, VectorEnv) else unpack_reset(env.reset(seed=0))
    except UserError:
        raise
    except Exception as error:
        advice = "If it renders with MuJoCo and this machine has no display, set MUJOCO_GL to egl or osmesa."
        raise UserError(f"{name} failed to reset. {advice}\n{describe_failure(error)}") from None


def _split_name(suite_name: str) -> tuple[str, str]:
    """Return the module or file, which is empty for `gym:Id`, and the name of the environment."""
    module, _, env_name = suite_name.removeprefix(PREFIX).rpartition(":")
    return module, env_name


@cache
def _find_factory(suite_name: str) -> Callable[..., GymEnv]:
    """Return the module's class or function of that name. Any other name is an id, which the module may register."""
    module, env_name = _split_name(suite_name)
    try:
        factory = vars(import_user_module(module)).get(env_name) if module else None
    except (Exception, SystemExit) as error:
        advice = _NAME_ADVICE if isinstance(error, ImportError | OSError) else "Importing it failed."
        raise UserError(f"{suite_name} cannot be made. {advice}\n{describe_failure(error)}") from None
    if factory is None:
        return partial(_make_registered, env_name)
    if not callable(factory):
        raise UserError(f"'{env_name}' is {factory!r:.60}. Name a class or a function that makes the environment.")
    return factory


def _make_registered(env_id: str, /, **arguments: Any) -> GymEnv:
    """Ask for frames, unless its constructor does not take `render_mode`."""
    try:
        return gym.make(env_id, **{"render_mode": "rgb_array", **arguments})
    except TypeError as error:
        if not re.search("unexpected keyword argument 'render_mode'|takes no arguments", str(error)):
            raise
    return gym.make(env_id, **arguments)


def _create_env(suite_name: str, task_name: str, options: GymOptions) -> Any:
    """Call the factory, and wrap the result. Only a factory that lists its `tasks` is given the name of the task."""
    factory = _find_factory(suite_name)
    task = [name for name in declarations.declared_tasks(factory) if str(name) == task_name]
    try:
        with watching_side_effects(suite_name):
            env = factory(*task, **parse_arguments(factory, options.arguments))
    except gym.error.Error as error:
        raise UserError(f"{suite_name} cannot be made: {error} {_NAME_ADVICE}") from None
    except Exception as error:
        advice = " Check env.arguments." if isinstance(error, TypeError | ValueError) else ""
        if task and advice:
            advice += " Since it has `tasks`, it is called with a task's name."
        raise UserError(f"{suite_name} cannot be made.{advice}\n{describe_failure(error)}") from None

    for name in options.wrapper:
        wrapper = load_plugin(name, "env.wrapper")
        try:
            env = wrapper(env)
        except Exception as error:
            raise UserError(f"env.wrapper: {name} failed on the environment.\n{describe_failure(error)}") from None
        if not isinstance(env, gym.Env | VectorEnv):
            raise UserError(f"env.wrapper: {name} returned {env!r:.60}. It should return the wrapped environment.")
    declarations.check_api(env)
    return env


def _create_task_env(suite_name: str, options: GymOptions, robot: RobotSpec, task: Task) -> Any:
    """Make a task's environment, and check it against the first task's, which gave the robot and the step limit."""
    with naming_env(suite_name):
        env = _create_env(suite_name, task.name, options)
        space = declarations.action_box(env)
        if not (np.array_equal(space.low, robot.action_low) and np.array_equal(space.high, robot.action_high)):
            if len(space.low) != robot.action_size or isinstance(env, VectorEnv):
                env.close()
                raise UserError(f"Its task '{task.name}' has the action space {space}. All tasks need the first one's.")
            warnings.warn(
                f"{suite_name}: its task '{task.name}' has the action space {space}. Actions have the first task's "
                "bounds, in datasets too, and are scaled to these.",
                EnvWarning,
                stacklevel=1,
            )
            env = ScaledActions(env, robot)
        own_limit = declarations.step_limit(env)
    if own_limit != task.max_steps:
        warnings.warn(
            f"{suite_name}: its task '{task.name}' states a step limit of {own_limit}. All tasks have the first "
            f"one's, {task.max_steps}, unless env.max_steps gives another.",
            EnvWarning,
            stacklevel=1,
        )
    return env
