"""Predicting when a pool's workers will answer, from what their earlier commands took."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from vla_rl.sim.pool.base import Command
from vla_rl.sim.protocol import Episode

_SMOOTHING = 0.2  # the newest command's weight in the running mean


class _Expected(NamedTuple):
    """The answer to one message."""

    time: float
    is_start: list[bool]  # for each of its commands


class Forecast:
    """A worker answers its messages in order. Starting an episode and running a chunk are timed apart."""

    def __init__(self, workers: int) -> None:
        self._queues: list[deque[_Expected]] = [deque() for _ in range(workers)]
        self._mean_seconds: dict[bool, float] = {}  # by whether the command starts an episode

    def expect(self, worker: int, commands: Sequence[Command], now: float) -> None:
        """Note that a message was sent."""
        queue = self._queues[worker]
        is_start = [isinstance(command, Episode) for command in commands]
        begins = max(now, queue[-1].time) if queue else now
        duration = sum(self._mean_seconds.get(kind, math.inf) for kind in is_start)
        queue.append(_Expected(begins + duration, is_start))

    def record(self, worker: int, seconds: Sequence[float]) -> None:
        """Note that the worker's oldest message was answered, and what each of its commands took."""
        answered = self._queues[worker].popleft()
        for kind, taken in zip(answered.is_start, seconds, strict=True):
            mean = self._mean_seconds.get(kind, taken)
            self._mean_seconds[kind] = mean + _SMOOTHING * (taken - mean)

    def seconds_until(self, results: int, now: float) -> float:
        """Return how long it will be until so many more results are there. It is infinite where nothing is known."""
        answers = sorted(answer for queue in self._queues for answer in queue)
        arrived = 0
        for answer in answers:
            arrived += len(answer.is_start)
            if arrived >= results:
                return answer.time - now
        return math.inf
