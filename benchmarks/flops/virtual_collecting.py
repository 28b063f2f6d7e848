"""The real collector and the real pool's scheduling, on a clock that moves only by assumed costs."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Decision, Inputs, Policy
from vla_rl.rollout.collector import Collector
from vla_rl.sim.pool.base import Command
from vla_rl.sim.pool.forecast import Forecast
from vla_rl.sim.pool.worker import SlotStatus
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Ending, Episode, Suite


class Costs(NamedTuple):
    """In seconds."""

    batch: float  # of inference
    chunk: float  # simulated and rendered
    start: float  # of an episode


class Collection(NamedTuple):
    rows: int  # that episodes needed answers for
    batches: int
    seconds: float


class Clock:
    """Stands in for the `time` module."""

    def __init__(self) -> None:
        self.now = 0.0

    def perf_counter(self) -> float:
        return self.now

    monotonic = perf_counter

    def sleep(self, seconds: float) -> None:
        self.now += seconds


class _Worker:
    def __init__(self, clock: Clock, costs: Costs) -> None:
        self.pending: deque[tuple[float, list[tuple[int, Command]]]] = deque()  # each with the time of its answer
        self._clock = clock
        self._costs = costs

    def seconds(self, command: Command) -> float:
        return self._costs.start if isinstance(command, Episode) else self._costs.chunk

    def send(self, message: list[tuple[int, Command]]) -> None:
        begins = max([self._clock.now, *(time for time, _ in self.pending)])
        self.pending.append((begins + sum(self.seconds(command) for _, command in message), message))


class VirtualPool(WorkerPool):
    """Each episode lasts for the steps that `lengths` gives it, and has succeeded if that is below its limit."""

    def __init__(
        self, suite: Suite, workers: int, slots: int, lengths: Mapping[Episode, int], clock: Clock, costs: Costs
    ) -> None:
        self.suite = suite
        self.capacity = slots
        self._lengths = lengths
        self._clock = clock
        self._workers: Any = [_Worker(clock, costs) for _ in range(workers)]
        self._forecast = Forecast(workers)
        self._seconds = {"simulate": 0.0, "render": 0.0}
        self._observations: Any = SimpleNamespace(
            seconds=np.zeros((slots, 2)), images=np.zeros((slots, 1), np.uint8), states=np.zeros((slots, 1))
        )
        self._episodes: dict[int, tuple[Episode, int]] = {}  # by slot, with its steps so far

    def _receive(self, block: bool) -> list[tuple[Any, Any]]:
        busy_workers = [worker for worker in self._workers if worker.pending]
        if block:
            self._clock.now = max(self._clock.now, min(worker.pending[0][0] for worker in busy_workers))
        answers = []
        for worker in busy_workers:
            if worker.pending[0][0] <= self._clock.now:
                _, message = worker.pending.popleft()
                answers.append((worker, [self._carry_out(worker, slot, command) for slot, command in message]))
        return answers

    def _carry_out(self, worker: _Worker, slot: int, command: Command) -> SlotStatus:
        self._observations.seconds[slot, 0] = worker.seconds(command)
        if isinstance(command, Episode):
            episode, steps = command, 0
        else:
            episode, steps = self._episodes[slot]
            steps = min(steps + len(command), self._lengths[episode])
        self._episodes[slot] = (episode, steps)

        ending = None
        if steps == self._lengths[episode]:
            ending = Ending.SUCCESS if steps < episode.max_steps else Ending.TIME_LIMIT
        return SlotStatus(slot, steps, ending, "", 0.0, {}, 0)


class _TimedPolicy(Policy):
    """Computes nothing, and takes the assumed time for it."""

    action_units = "robot"
    feature_size = 1

    def __init__(self, chunk: int, clock: Clock, seconds: float) -> None:
        super().__init__()
        self.chunk = chunk
        self.batches = 0
        self._clock = clock
        self._seconds = seconds

    def tokenize(self, instruction: str) -> list[int]:
        return [0]

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        self.batches += 1
        self._clock.sleep(self._seconds)
        zeros = torch.zeros(len(rngs), 1)
        return Decision(zeros, zeros, zeros, zeros)

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        return np.zeros((len(choice), self.chunk, 1))

    score = imitation_loss = part = None  # collecting calls none of these


def collect(
    suite: Suite,
    lengths: Mapping[Episode, int],
    *,
    workers: int,
    episodes_per_worker: int,
    batch_size: int,
    chunk: int,
    has_critic: bool,
    costs: Costs,
    waits: bool = True,
) -> Collection:
    """Collect one rank's episodes. Without `waits`, a batch leaves as soon as a worker is idle, as in release 0.1.0."""
    clock = Clock()
    pool = VirtualPool(suite, workers, workers * episodes_per_worker, lengths, clock, costs)
    if not waits:
        pool.seconds_until = lambda results: math.inf
    policy = _TimedPolicy(chunk, clock, costs.batch)
    collector = Collector(pool, Agent(policy, with_value_head=has_critic), [""], batch_size)
    with mock.patch("vla_rl.rollout.collector.time", clock), mock.patch("vla_rl.sim.pool.worker_pool.time", clock):
        trajectories = collector.collect(list(lengths), temperature=1.0)

    rows = sum(len(trajectory.chunks) for trajectory in trajectories)
    if has_critic:  # it values the observation at which an episode was cut off
        rows += sum(trajectory.ending is Ending.TIME_LIMIT for trajectory in trajectories)
    return Collection(rows, policy.batches, clock.now)
