"""The largest jobs that are accepted. They lie far above real use, and docs/limits.md states them.

A key that sizes memory or work has its own upper limit, beside its default. This file has the limits that several keys
share, and those on products.
"""

import math
from collections.abc import Mapping
from numbers import Integral

from vla_rl.errors import UserError

MAX_NUMBER = 10**18  # the magnitude of any setting: it fits an int64, and the product of two fits a float32
MAX_EPISODES = 10**6  # of one iteration, evaluation or recording
MAX_EPISODE_STEPS = 10**6
MAX_ITERATION_STEPS = 10**8  # advantages are computed for all of an iteration's possible steps at once
MAX_STORED_STEPS = 10**9  # of the buffer, an evaluation or a recording
MAX_BATCH = 2**16  # observations that are simulated, or acted on, at once
MAX_TRAINING_BATCH = 10**6
MAX_WORKERS = 1024
MAX_RANKS = 4096


def check_count(name: str, value: object, limit: int) -> None:
    """Refuse a flag or an argument that is not a whole number from 1 to `limit`."""
    if not isinstance(value, Integral) or not 1 <= int(value) <= limit:
        raise UserError(f"{name} is {value!r:.60}. It should be a whole number from 1 to {limit:,}.")


def check_product(factors: Mapping[str, int], limit: int, unit: str) -> None:
    """Refuse factors whose product is above `limit`. The message names those that are above 1."""
    product = math.prod(factors.values())
    if product > limit:
        terms = " x ".join(f"{name} ({value:,})" for name, value in factors.items() if value > 1)
        raise UserError(f"{terms} is {product:,} {unit}, above the limit of {limit:,}. Lower one of them.")


def check_episodes(factors: Mapping[str, int], max_steps: int) -> None:
    """Refuse an evaluation or a recording that is too large. The product of `factors` is its number of episodes."""
    check_product(factors, MAX_EPISODES, "episodes")
    check_product({**factors, "the step limit": max_steps}, MAX_STORED_STEPS, "steps")
