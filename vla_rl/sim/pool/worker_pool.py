"""A pool of worker processes. Each hosts several episodes, and one that dies or freezes is replaced."""

import errno
import math
import os
import tempfile
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

from vla_rl.errors import UserError
from vla_rl.sim.pool.base import ArgumentT, Command, EnvPool, PoolSettings, ResultT, StepResult, Usage
from vla_rl.sim.pool.forecast import Forecast
from vla_rl.sim.pool.links import ChildProcess
from vla_rl.sim.pool.supervisor import SupervisedWorker
from vla_rl.sim.pool.worker import Call, SharedObservations, SlotStatus, WorkerSetup
from vla_rl.sim.protocol import Episode, Simulator, Suite, View


def _create_anonymous_memory() -> int:
    """Return a descriptor of memory that has no name, so it cannot outlive the processes, however they end."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("vla-rl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    return descriptor


def _reserve_observations(memory_fd: int, setup: WorkerSetup) -> SharedObservations:
    """Take all of the memory now. A page that cannot be backed later would end a worker with SIGBUS."""
    size = SharedObservations.size(setup)
    try:
        if size > psutil.virtual_memory().available:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        os.ftruncate(memory_fd, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(memory_fd, 0, size)
        return SharedObservations(memory_fd, setup)
    except OSError as error:
        raise UserError(
            f"The simulators need {size / 2**20:,.1f} MiB of shared memory for {setup.slots:,} episodes at once: "
            f"{error.strerror}. Free some memory, or lower env.workers or env.episodes_per_worker."
        ) from None


def _shut_down(workers: list[SupervisedWorker], memory_fd: int) -> None:
    for worker in workers:
        worker.link.connection.close()
    for worker in workers:
        worker.link.stop()
    with suppress(OSError):
        os.close(memory_fd)


class WorkerPool(EnvPool):
    """Slot i belongs to worker i modulo the number of workers. Observations arrive through shared memory."""

    def __init__(self, suite: Suite, view: View, settings: PoolSettings) -> None:
        super().__init__(suite, view, settings.workers * settings.episodes_per_worker)
        self._faults = settings.faults
        self._seconds = {"simulate": 0.0, "render": 0.0}
        self._workers: list[SupervisedWorker] = []
        self._forecast = Forecast(settings.workers)

        setup = WorkerSetup(suite, view, self.capacity, settings.tracks_progress)
        memory_fd = _create_anonymous_memory()
        self._finalizer = weakref.finalize(self, _shut_down, self._workers, memory_fd)
        self._observations = _reserve_observations(memory_fd, setup)
        start_worker = settings.start_worker or ChildProcess
        for number in range(settings.workers):
            self._workers.append(SupervisedWorker(number, setup, memory_fd, start_worker, settings.faults))

    def worker_of(self, slot: int) -> int:
        return slot % len(self._workers)

    def is_idle(self, slot: int) -> bool:
        return not self._workers[self.worker_of(slot)].pending

    def seconds_until(self, results: int) -> float:
        return self._forecast.seconds_until(results, time.monotonic())

    def choose_slots(self, waiting: Sequence[Episode], running: Mapping[int, Episode]) -> list[int]:
        """Give the workers equal shares of the episodes, each on few scenes where a scene costs much memory."""
        free_slots: list[list[int]] = [[] for _ in self._workers]
        hosted_scenes: list[list[Hashable]] = [[] for _ in self._workers]  # an entry for each running episode
        for slot in range(self.capacity):
            if slot in running:
                hosted_scenes[self.worker_of(slot)].append(self.suite.scene_key(running[slot].task))
            else:
                free_slots[self.worker_of(slot)].append(slot)
        share = math.ceil((len(running) + len(waiting)) / len(self._workers))
        scene_limit = self.suite.tasks_per_worker

        slots = []
        for episode in waiting:
            scene = self.suite.scene_key(episode.task)
            candidates = []
            for worker, scenes in enumerate(hosted_scenes):
                if not free_slots[worker] or len(scenes) >= share:
                    continue
                if scene_limit and len({*scenes, scene}) > scene_limit:
                    continue
                opens_scene = bool(scene_limit) and scene not in scenes
                candidates.append((opens_scene, len(scenes), worker))
            if not candidates:
                break
            _, _, worker = min(candidates)
            hosted_scenes[worker].append(scene)
            slots.append(free_slots[worker].pop())
        return slots

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        messages = defaultdict(list)
        for slot, command in commands:
            messages[self.worker_of(slot)].append((slot, command))
        for number, message in messages.items():
            self._workers[number].send(message)
            self._forecast.expect(number, [command for _, command in message], time.monotonic())

    def ready(self, block: bool = True) -> list[StepResult]:
        statuses: list[SlotStatus] = []
        for _, answer in self._receive(block):
            statuses += answer
            answered_slots = [status.slot for status in answer]
            seconds = self._observations.seconds[answered_slots].sum(1).tolist()
            self._forecast.record(self.worker_of(answered_slots[0]), seconds)

        slots = [status.slot for status in statuses]
        simulate_seconds, render_seconds = self._observations.seconds[slots].sum(0).tolist()
        self._seconds["simulate"] += simulate_seconds / len(self._workers)
        self._seconds["render"] += render_seconds / len(self._workers)
        return [self._step_result(status) for status in statuses]

    def pop_usage(self) -> Usage:
        """Return a worker's mean times, and the memory of all of them."""
        seconds = self._seconds
        self._seconds = dict.fromkeys(seconds, 0.0)
        return Usage(seconds, sum(worker.link.memory_bytes() for worker in self._workers))

    def _step_result(self, status: SlotStatus) -> StepResult:
        return StepResult(
            slot=status.slot,
            steps=status.steps,
            ending=status.ending,
            images=self._observations.images[status.slot],
            state=self._observations.states[status.slot],
            instruction=status.instruction,
            reward=status.reward,
            info=status.info,
            progress=status.progress,
        )

    def map(
        self, function: Callable[[Simulator, ArgumentT], ResultT], arguments: Sequence[ArgumentT]
    ) -> Iterator[ResultT]:
        idle_workers = list(self._workers)
        unsent = deque(enumerate(arguments))
        running: dict[SupervisedWorker, int] = {}  # the index of the argument that each busy worker has
        results: dict[int, ResultT] = {}

        for next_index in range(len(arguments)):
            while next_index not in results:
                while idle_workers and unsent:
                    worker = idle_workers.pop()
                    index, argument = unsent.popleft()
                    running[worker] = index
                    worker.send(Call(function, argument))
                for worker, result in self._receive(block=True):
                    results[running.pop(worker)] = result
                    idle_workers.append(worker)
            yield results.pop(next_index)

    def _receive(self, block: bool) -> list[tuple[SupervisedWorker, Any]]:
        """Return the answers that have arrived, each with its worker. With `block`, wait for at least one."""
        while True:
            busy_workers = [worker for worker in self._workers if worker.pending]
            if not busy_workers:
                if block:
                    raise RuntimeError("Nothing was submitted, so nothing will be ready.")
                return []
            answers = self._poll(busy_workers, block)
            if answers or not block:
                return answers

    def _poll(self, busy_workers: list[SupervisedWorker], block: bool) -> list[tuple[SupervisedWorker, Any]]:
        """Read from the workers that have answered, and restart those that are past their deadline."""
        timeout_s = 0.0
        if block:
            first_deadline = min(worker.deadline for worker in busy_workers)
            timeout_s = max(0.0, first_deadline - time.monotonic())
        readable = wait([worker.link.connection for worker in busy_workers], timeout_s)
        now = time.monotonic()

        answers: list[tuple[SupervisedWorker, Any]] = []
        for worker in busy_workers:
            if worker.link.connection in readable:
                answers += [(worker, answer) for answer in worker.receive()]
            elif now >= worker.deadline:
                limit = f"{self._faults.simulator_timeout_s:g} s (faults.simulator_timeout_s)"
                worker.restart(f"A simulator worker gave no answer for {limit}.")
        return answers

    def close(self) -> None:
        self._finalizer()
