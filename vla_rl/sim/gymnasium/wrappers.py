"""Looking inside gymnasium's wrappers and batches."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper


def layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then what they wrap."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


@contextmanager
def all_layers(env: Any) -> Iterator[list[Any]]:
    """Give its layers, followed by those of a batch's first environment."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        yield [*layers(env), *layers(base.envs[0])]
    elif isinstance(base, AsyncVectorEnv):
        with closing(base.env_fns[0]()) as local_copy:
            yield [*layers(env), *layers(local_copy)]
    else:
        yield list(layers(env))
