"""A pool of worker processes. Each hosts several episodes, and one that dies or freezes is replaced."""

import math
import os
import tempfile
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from vla_rl.sim.episode_runner import step_info, step_reward
from vla_rl.sim.pool.base import ArgumentT, Command, EnvPool, PoolSettings, ResultT, StepResult, Usage
from vla_rl.sim.pool.links import ChildProcess
from vla_rl.sim.pool.supervisor import SupervisedWorker
from vla_rl.sim.pool.worker import Call, SharedObservations, SlotStatus, WorkerSetup
from vla_rl.sim.protocol import Episode, Simulator, Suite, View


def _nameless_memory(size: int) -> int:
    """Return a descriptor of memory that has no name, so it cannot outlive the processes, however they end."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("vla-rl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def _stop(workers: list[SupervisedWorker], memory: int) -> None:
    for worker in workers:
        worker.link.connection.close()
    for worker in workers:
        worker.link.stop()
    with suppress(OSError):
        os.close(memory)


class WorkerPool(EnvPool):
    """Slot i belongs to worker i modulo the number of workers. Observations arrive through shared memory."""

    def __init__(self, suite: Suite, view: View, settings: PoolSettings) -> None:
        super().__init__(suite, view, settings.workers * settings.episodes_per_worker)
        self._faults = settings.faults
        self._instructions: dict[int, str] = {}  # by slot
        self._seconds = {"simulate": 0.0, "render": 0.0}
        self._workers: list[SupervisedWorker] = []

        setup = WorkerSetup(suite, view, self.capacity)
        memory = _nameless_memory(SharedObservations.size(setup))
        self._finalizer = weakref.finalize(self, _stop, self._workers, memory)
        self._observations = SharedObservations(memory, setup)
        start_worker = settings.start_worker or ChildProcess
        for number in range(settings.workers):
            self._workers.append(SupervisedWorker(number, setup, memory, start_worker, settings.faults))

    def worker_of(self, slot: int) -> int:
        return slot % len(self._workers)

    def is_idle(self, slot: int) -> bool:
        return not self._workers[self.worker_of(slot)].unanswered

    def choose_slots(self, waiting: Sequence[Episode], running: Mapping[int, Episode]) -> list[int]:
        """Give the workers equal shares of the episodes, each of few tasks where a task costs much memory."""
        free_slots: list[list[int]] = [[] for _ in self._workers]
        hosted_tasks: list[list[int]] = [[] for _ in self._workers]  # an entry for each running episode
        for slot in range(self.capacity):
            if slot in running:
                hosted_tasks[self.worker_of(slot)].append(running[slot].task)
            else:
                free_slots[self.worker_of(slot)].append(slot)
        share = math.ceil((len(running) + len(waiting)) / len(self._workers))
        task_limit = self.suite.tasks_per_worker

        slots = []
        for episode in waiting:
            candidates = []
            for worker, tasks in enumerate(hosted_tasks):
                if not free_slots[worker] or len(tasks) >= share:
                    continue
                if task_limit and len({*tasks, episode.task}) > task_limit:
                    continue
                opens_scene = bool(task_limit) and episode.task not in tasks
                candidates.append((opens_scene, len(tasks), worker))
            if not candidates:
                break
            _, _, worker = min(candidates)
            hosted_tasks[worker].append(episode.task)
            slots.append(free_slots[worker].pop())
        return slots

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        messages = defaultdict(list)
        for slot, command in commands:
            if isinstance(command, Episode):
                self._instructions[slot] = self.suite.tasks[command.task].instruction
            messages[self.worker_of(slot)].append((slot, command))
        for number, message in messages.items():
            self._workers[number].send(message)

    def ready(self, block: bool = True) -> list[StepResult]:
        outcomes = [outcome for _, answer in self._answers(block) for outcome in answer]
        slots = [outcome.slot for outcome in outcomes]
        simulating, rendering = self._observations.seconds[slots].sum(0).tolist()
        self._seconds["simulate"] += simulating / len(self._workers)
        self._seconds["render"] += rendering / len(self._workers)
        return [self._step_result(outcome) for outcome in outcomes]

    def pop_usage(self) -> Usage:
        """Return a worker's mean times, and the memory of all of them."""
        seconds = self._seconds
        self._seconds = dict.fromkeys(seconds, 0.0)
        return Usage(seconds, sum(worker.link.memory_bytes() for worker in self._workers))

    def _step_result(self, outcome: SlotStatus) -> StepResult:
        return StepResult(
            slot=outcome.slot,
            steps=outcome.steps,
            ending=outcome.ending,
            images=self._observations.images[outcome.slot],
            state=self._observations.states[outcome.slot],
            instruction=self._instructions[outcome.slot],
            reward=step_reward(outcome.ending),
            info=step_info(outcome.ending),
        )

    def map(
        self, function: Callable[[Simulator, ArgumentT], ResultT], arguments: Sequence[ArgumentT]
    ) -> Iterator[ResultT]:
        """Run an importable `function(simulator, argument)` on an otherwise idle pool. Results come in order."""
        idle, sent = list(self._workers), 0
        busy: dict[SupervisedWorker, int] = {}
        results: dict[int, ResultT] = {}
        for index in range(len(arguments)):
            while index not in results:
                while idle and sent < len(arguments):
                    busy[idle[-1]] = sent
                    idle.pop().send(Call(function, arguments[sent]))
                    sent += 1
                for worker, result in self._answers(block=True):
                    results[busy.pop(worker)] = result
                    idle.append(worker)
            yield results.pop(index)

    def _answers(self, block: bool) -> list[tuple[SupervisedWorker, Any]]:
        answers: list[tuple[SupervisedWorker, Any]] = []
        while busy := [worker for worker in self._workers if worker.unanswered]:
            patience = max(0, min(worker.deadline for worker in busy) - time.monotonic()) if block else 0
            readable = wait([worker.link.connection for worker in busy], patience)
            now = time.monotonic()
            for worker in busy:
                if worker.link.connection in readable:
                    answers += [(worker, answer) for answer in worker.receive()]
                elif now >= worker.deadline:
                    limit = f"{self._faults.simulator_timeout_s:g} s (faults.simulator_timeout_s)"
                    worker.replace(f"A simulator worker gave no answer for {limit}.")
            if answers or not block:
                return answers
        if block:
            raise RuntimeError("Nothing was submitted, so nothing will be ready.")
        return answers

    def close(self) -> None:
        self._finalizer()
