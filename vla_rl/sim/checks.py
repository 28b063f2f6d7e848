"""The checks on what an environment gives, be it a single one, a batch or a remote robot, and their limits."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.plugins import describe_failure
from vla_rl.sim.arrays import to_host
from vla_rl.sim.protocol import Ending, View

LARGEST_NUMBER = 1e30  # well within float32, in which a policy computes
MAX_FRAME_SIDE = 8192  # in pixels
MAX_STATE_SIZE = 100_000
MAX_ACTION_SIZE = 4096
MAX_INSTRUCTION_CHARACTERS = 10_000


class EnvWarning(UserWarning):
    """A warning about an environment. A simulator worker passes it on to its pool's process."""


class TruncationWatch:
    """Warns, once, if an environment cuts short an episode whose step limit the user replaced."""

    def __init__(self) -> None:
        self._has_warned = False

    def note_end(self, ending: Ending | None, steps: int, limit: int, stated_limit: int) -> None:
        if ending is Ending.TIME_LIMIT and steps < limit and limit != stated_limit and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The step limit is {limit}, but the environment itself truncated an episode after {steps} steps. "
                "Only gymnasium's TimeLimit is raised for you. If it has another limit, raise that in the environment.",
                EnvWarning,
                stacklevel=1,
            )


@contextmanager
def naming_env(name: str) -> Iterator[None]:
    """Put the environment's name on a refusal, and keep its `sys.exit` from passing for the end of the job."""
    try:
        yield
    except UserError as error:
        if name in str(error):
            raise
        raise UserError(f"{name}: {error}") from None
    except SystemExit as error:
        raise UserError(f"{name} called sys.exit. It should return or raise.\n{describe_failure(error)}") from None


def as_array(value: Any) -> np.ndarray:
    """Return any value as an array on the host. What NumPy cannot read, such as ragged lists, has the type object."""
    try:
        return np.asarray(to_host(value))
    except (ValueError, TypeError, OverflowError):
        return np.array(None)


def read_numbers(value: Any, name: str) -> np.ndarray:
    """Return finite numbers as float64, in the shape that they have."""
    numbers = as_array(value)
    if numbers.dtype.kind not in "biuf":
        raise UserError(f"Its {name} is {value!r:.60}. It should be numbers.")
    numbers = numbers.astype(np.float64, copy=False)
    is_usable = np.abs(numbers) < LARGEST_NUMBER
    if not is_usable.all():
        raise UserError(
            f"Its {name} is not finite, or is beyond {LARGEST_NUMBER:g}: it holds {numbers[~is_usable][0]}."
        )
    return numbers


def read_reward(value: Any) -> float:
    """Return a step's reward. None, from an environment that has none, is 0."""
    if value is None:
        return 0.0
    numbers = read_numbers(value, "reward")
    if numbers.size != 1:
        raise UserError(f"Its reward has the shape {list(numbers.shape)}. It should be one number.")
    return float(numbers.item())


def read_flag(value: Any, name: str) -> bool:
    """Return a boolean, a 0 or a 1, alone or in an array, as a boolean. None is false."""
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    flag = as_array(value)
    if flag.size != 1 or flag.dtype.kind not in "biuf" or flag.item() not in (0, 1):
        raise UserError(f"Its {name} is {value!r:.60}. It should be True or False.")
    return bool(flag.item())


def read_expert_action(value: Any, action_size: int) -> np.ndarray:
    action = read_numbers(value, "expert_action()")
    if action.size != action_size:
        raise UserError(f"Its expert_action() gave {action.size} numbers. It should give {action_size}.")
    return action.flatten()


def observe_frame(view: View, frame: np.ndarray, camera: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return what a policy reads of a frame. `shape` is what the view makes of the robot's frames."""
    image = view.observe(frame)
    if image.shape != shape:
        raise UserError(
            f"Its camera '{camera}' gave a frame of {frame.shape[0]} x {frame.shape[1]}, and the policy's images are "
            f"{shape[0]} x {shape[1]}. Keep all frames to one aspect ratio."
        )
    return image
