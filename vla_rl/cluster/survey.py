"""Asks a question in the places that were reserved for a run's processes, before those start."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray

from vla_rl.errors import WorkerError

T = TypeVar("T")


def _call(probe: Callable[[], T]) -> T:
    return probe()


def survey(probe: Callable[[], T], places: list[dict[str, Any]], timeout_s: float) -> list[T]:
    """Call `probe` once with each set of Ray's options. It sees the node and the GPU that an actor there would."""
    # Its process ends afterwards, so that no actor inherits what the probe loaded.
    task: Any = ray.remote(max_calls=1)(_call)
    calls = [task.options(**options).remote(probe) for options in places]
    try:
        return ray.get(calls, timeout=timeout_s)
    except ray.exceptions.RayError as error:
        raise WorkerError(
            f"A node did not report its hardware. Check that vla-rl is installed there.\n{error}"
        ) from None
