"""Runs episodes on a worker pool, answering whichever are ready with one batch of inference."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl.errors import UserError
from vla_rl.meter import Seconds, timing
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Inputs
from vla_rl.ranks import keep_freed_memory, threads
from vla_rl.rollout.buffer import Steps
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.worker import Command, Outcome


@dataclass
class Trajectory:
    """What happened in an episode, without its frames."""

    episode: Episode
    ending: Ending | None = None
    steps: int = 0
    chunks: list[np.ndarray] = field(default_factory=list)  # as sent to the simulator
    values: list[Any] = field(default_factory=list)  # before each chunk: a number, or a list with one for each action
    final_value: float = 0.0  # of the observation at which the step limit cut it off

    @property
    def success(self) -> bool:
        return self.ending is Ending.SUCCESS

    @property
    def actions(self) -> np.ndarray:
        """[steps, D]: those that ran."""
        return np.concatenate(self.chunks)[: self.steps]


class Usage(NamedTuple):
    """What collecting cost. `simulate` and `render` are a worker's mean, and overlap `infer` and `idle`."""

    seconds: dict[str, float]
    simulator_bytes: int


@dataclass
class _Running:
    index: int
    trajectory: Trajectory
    rng: np.random.Generator


class Collector:
    """An episode's result depends on neither the number of workers nor their timing: it has its own generator, and
    every batch has one shape, because float32 results move with the shape."""

    def __init__(self, pool: WorkerPool, agent: Agent, tasks: Sequence[int], batch_size: int) -> None:
        self._pool, self._agent, self._batch_size = pool, agent, batch_size
        prompts = agent.policy.prompts([pool.suite.tasks[task].instruction for task in tasks])
        self._prompts = dict(zip(tasks, prompts, strict=True))
        self._seconds = Seconds(float)
        keep_freed_memory()

    def usage(self) -> Usage:
        """Since it was last asked for."""
        seconds, self._seconds = dict(self._seconds), Seconds(float)
        return Usage(seconds, self._pool.memory_bytes())

    @torch.no_grad()
    def collect(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        steps: Steps | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
        finished: Callable[[Trajectory], None] = lambda trajectory: None,
        refresh: Callable[[], int] = lambda: 0,
    ) -> list[Trajectory]:
        """Run the episodes, recording what the learner needs in `steps`.

        `refresh` is called before each batch. It may change the weights, and returns their version.
        """
        trajectories = [Trajectory(episode) for episode in episodes]
        waiting = deque(_Running(index, one, one.episode.rng()) for index, one in enumerate(trajectories))
        running: dict[int, _Running] = {}
        self._pool.submit(self._start(waiting, running))
        ready: list[Outcome] = []
        done = 0
        progress(done, len(episodes))
        with threads(max(1, torch.get_num_threads() // 2)):  # the workers need cores too
            while running:
                ready += self._receive(block=not ready)
                while len(ready) < self._batch_size and not self._holds_up_a_worker(ready):
                    ready += self._receive(block=True)  # a partial batch costs as much as a full one
                batch, ended = self._take_batch(ready)
                commands = self._answer(batch, running, temperature, steps, refresh()) if batch else []
                if steps is not None and ended:
                    self._keep_final([outcome.slot for outcome in ended], running, steps)
                for slot, length, ending in ended:
                    trajectory = running.pop(slot).trajectory
                    trajectory.steps, trajectory.ending = length, ending
                    finished(trajectory)
                    done += 1
                    progress(done, len(episodes))
                self._pool.submit(commands + self._start(waiting, running) if ended and waiting else commands)
        return trajectories

    def _receive(self, block: bool) -> list[Outcome]:
        with timing(self._seconds, "idle"):
            outcomes = self._pool.ready(block)
        costs = self._pool.observations.seconds[[outcome.slot for outcome in outcomes]].sum(0) / self._pool.workers
        for name, cost in zip(("simulate", "render"), costs.tolist(), strict=True):
            self._seconds[name] += cost
        return outcomes

    def _holds_up_a_worker(self, ready: list[Outcome]) -> bool:
        return any(self._pool.is_idle(self._pool.worker_of(outcome.slot)) for outcome in ready)

    def _start(self, waiting: deque[_Running], running: dict[int, _Running]) -> list[tuple[int, Command]]:
        """Move episodes into free slots, in order. Workers get equal shares, of few tasks if those are costly."""
        pool, started = self._pool, list[tuple[int, Command]]()
        free: list[list[int]] = [[] for _ in range(pool.workers)]
        hosted: list[list[int]] = [[] for _ in range(pool.workers)]  # each running episode's task
        for slot in range(pool.slots):
            if slot in running:
                hosted[pool.worker_of(slot)].append(running[slot].trajectory.episode.task)
            else:
                free[pool.worker_of(slot)].append(slot)
        share, costly = math.ceil((len(running) + len(waiting)) / pool.workers), bool(pool.suite.tasks_per_worker)
        while waiting:
            episode = waiting[0].trajectory.episode
            offers = [
                (costly and episode.task not in tasks, len(tasks), worker)
                for worker, tasks in enumerate(hosted)
                if free[worker]
                and len(tasks) < share
                and len({*tasks, episode.task}) <= (pool.suite.tasks_per_worker or share)
            ]
            if not offers:
                break
            worker = min(offers)[-1]
            slot = free[worker].pop()
            hosted[worker].append(episode.task)
            running[slot] = waiting.popleft()
            started.append((slot, episode))
        return started

    def _take_batch(self, ready: list[Outcome]) -> tuple[list[Outcome], list[Outcome]]:
        """Remove a batch's worth of outcomes. Returns those that need inference, and those that end an episode."""
        batch: list[Outcome] = []
        ended = []
        while ready and len(batch) < self._batch_size:
            outcome = ready.pop(0)
            if outcome.ending:
                ended.append(outcome)
            # A critic also values the observation at which an episode was cut off.
            if not outcome.ending or (outcome.ending is Ending.TIME_LIMIT and self._agent.value_head is not None):
                batch.append(outcome)
        return batch, ended

    def _inputs(self, slots: list[int], running: dict[int, _Running]) -> Inputs:
        shared = self._pool.observations
        prompts = torch.stack([self._prompts[running[slot].trajectory.episode.task] for slot in slots])
        return Inputs(torch.from_numpy(shared.images[slots]), torch.from_numpy(shared.states[slots]).float(), prompts)

    def _keep_final(self, slots: list[int], running: dict[int, _Running], steps: Steps) -> None:
        """Rewards look at how an episode ended."""
        places = [(running[slot].index, len(running[slot].trajectory.chunks)) for slot in slots]
        steps.write(places, self._inputs(slots, running)._asdict())

    def _answer(
        self, batch: list[Outcome], running: dict[int, _Running], temperature: float, steps: Steps | None, version: int
    ) -> list[tuple[int, Command]]:
        policy, shared, padding = self._agent.policy, self._pool.observations, self._batch_size - len(batch)
        runs = [running[outcome.slot] for outcome in batch]
        slots = [outcome.slot for outcome in batch] + [batch[0].slot] * padding
        inputs = self._inputs(slots, running)
        rngs = [run.rng for run in runs] + [np.random.default_rng(0)] * padding
        with timing(self._seconds, "infer"):
            given = inputs.to(policy.device)
            seen = {"seen": policy.perceive(given.images)} if self._agent.reuses_vision else {}
            decision, values = self._agent.act(given._replace(images=seen.get("seen", given.images)), temperature, rngs)
            choice, logp, values = decision.choice.cpu(), decision.logp.cpu(), values.cpu()
        if not logp.isfinite().all():
            raise UserError(
                "The policy's outputs are not finite. Its weights are damaged, or the learning rate is too high."
            )
        chunks = policy.to_simulator(policy.decode(choice, shared.states[slots])[:, : policy.chunk])

        acting = [row for row, outcome in enumerate(batch) if not outcome.ending]
        if steps is not None and acting:
            places = [(runs[row].index, len(runs[row].trajectory.chunks)) for row in acting]
            columns = inputs._asdict() | seen | {"choice": choice, "old_logp": logp, "value": values}
            columns["version"] = torch.full((len(values),), version)
            steps.write(places, {key: column[acting].cpu() for key, column in columns.items()})
        for outcome, run, chunk, value in zip(batch, runs, chunks, values.tolist(), strict=False):
            if outcome.ending:
                run.trajectory.final_value = value[0] if isinstance(value, list) else value
            else:
                run.trajectory.chunks.append(chunk)
                run.trajectory.values.append(value)
        return [(slots[row], chunks[row]) for row in acting]
