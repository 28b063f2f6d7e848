"""What a gymnasium environment says of itself before it runs: its tasks, its actions and its step limit."""

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from vla_rl.config.limits import MAX_EPISODE_STEPS
from vla_rl.errors import UserError
from vla_rl.sim.gymnasium.batch import has_sub_envs
from vla_rl.sim.gymnasium.outcomes import OLD_API_ADVICE
from vla_rl.sim.gymnasium.wrappers import layers

DEFAULT_MAX_STEPS = 200
# Ours; two of gymnasium's, which environments copy from TimeLimit; and Meta-World's.
_STEP_LIMIT_ATTRIBUTES = ("max_steps", "max_episode_steps", "_max_episode_steps", "max_path_length")
_REGISTERED_LIMIT = "registered max_episode_steps"
_MAX_TASKS = 100_000


def declared_tasks(factory: Any) -> dict[Any, str]:
    """Return each instruction by the name that the factory takes. In a list of tasks, a name is its own instruction."""
    tasks = getattr(factory, "tasks", None)
    if tasks is None or isinstance(tasks, property) or callable(tasks):
        return {}
    is_listed = isinstance(tasks, Sequence) and not isinstance(tasks, str)
    if (is_listed or isinstance(tasks, Mapping)) and len(tasks) <= _MAX_TASKS:
        instructions = tasks if is_listed else tasks.values()
        if all(isinstance(instruction, str) for instruction in instructions):
            return dict(zip(tasks, instructions, strict=True))
    raise UserError(
        f"Its `tasks` is {tasks!r:.60}. It should be a dict from names to instructions, or a list of names, "
        f"with up to {_MAX_TASKS:,} of them."
    )


def warn_of_unlisted_tasks(name: str, env_layers: list[Any]) -> None:
    """Warn if an environment has `tasks` although what made it, such as a registered id, lists none."""
    for layer in env_layers:
        tasks = inspect.getattr_static(layer, "tasks", None)
        if isinstance(tasks, Mapping | list | tuple) and tasks:
            warnings.warn(
                f"{name} is one task: the `tasks` of its {type(layer).__name__} are not read. To have them all, name a "
                "class or function that has `tasks` itself and takes a task's name, as in gym:module:name.",
                stacklevel=1,
            )
            return


def stack_size(env_layers: list[Any]) -> int:
    """Return how many frames gymnasium's wrapper stacks, or 1."""
    return next((layer.stack_size for layer in env_layers if isinstance(layer, gym.wrappers.FrameStackObservation)), 1)


def check_api(env: Any) -> None:
    if not isinstance(env, gym.Env | VectorEnv):
        advice = OLD_API_ADVICE if hasattr(env, "step") else "Return the environment."
        raise UserError(f"It made {env!r:.60}, which is not a gymnasium.Env. {advice}")
    parameters = inspect.signature(env.reset).parameters
    if "seed" not in parameters and not any(other.kind is other.VAR_KEYWORD for other in parameters.values()):
        raise UserError(f"Its reset should take a `seed`, as gymnasium's do, and not gym's. {OLD_API_ADVICE}")


def action_box(env: Any) -> gym.spaces.Box:
    """Return the action space of one environment."""
    space = getattr(env, "single_action_space" if isinstance(env, VectorEnv) else "action_space", None)
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
        raise UserError(f"It has the action space {space!s:.200}. It should be a Box with one axis.")
    return space


def renders(env: Any) -> bool:
    """Whether it, or a wrapper, has a `render` of its own. Calling it may need OpenGL, which workers set up."""
    if isinstance(env, VectorEnv):
        base = env.unwrapped
        return renders(base.envs[0]) if isinstance(base, SyncVectorEnv) else env.render_mode == "rgb_array"
    while isinstance(env, gym.Wrapper):
        if type(env).render is not gym.Wrapper.render and not type(env).__module__.startswith("gymnasium."):
            return True
        env = env.env
    return type(env).render is not gym.Env.render


def step_limit(env: Any) -> int:
    """Return the first usable limit that it states."""
    usable = (math.ceil(limit) for name, limit in _stated_step_limits(env) if _is_step_limit(name, limit))
    return next(usable, DEFAULT_MAX_STEPS)


def warn_of_unusable_limit(suite_name: str, env: Any) -> None:
    """None and infinity plainly state no limit, and need no warning."""
    for name, limit in _stated_step_limits(env):
        if _is_step_limit(name, limit):
            return
        if not (limit is None or callable(limit) or (isinstance(limit, Real) and limit == math.inf)):
            warnings.warn(
                f"{suite_name}: its {name} is {limit!r:.60}, which is not read. The step limit is {step_limit(env)}, "
                "unless env.max_steps gives another.",
                stacklevel=1,
            )
            return


def _is_step_limit(name: str, limit: Any) -> bool:
    """A registered limit or a `max_steps` that is too large is refused later. Any other stands for none."""
    if isinstance(limit, np.ndarray) and limit.ndim == 0:
        limit = limit.item()
    if not isinstance(limit, Real) or not 1 <= float(limit) < math.inf:
        return False
    return float(limit) <= MAX_EPISODE_STEPS or name in (_REGISTERED_LIMIT, "max_steps")


def _stated_step_limits(env: Any) -> Iterator[tuple[str, Any]]:
    """Yield its registered limit, then its wrappers' from the outside in, then its own or its sub-environments'."""
    yield _REGISTERED_LIMIT, env.spec and env.spec.max_episode_steps
    for layer in layers(env):
        yield from ((name, getattr(layer, name, None)) for name in _STEP_LIMIT_ATTRIBUTES)
    if isinstance(env, VectorEnv) and has_sub_envs(env):
        base: Any = env.unwrapped
        for name in ("_max_episode_steps", *_STEP_LIMIT_ATTRIBUTES):  # a TimeLimit comes first
            if all(base.call("has_wrapper_attr", name)):
                yield name, base.get_attr(name)[0]
