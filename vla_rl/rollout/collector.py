"""Runs episodes on a pool of environments, and answers whichever are ready with one batch of inference."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from vla_rl.errors import UserError
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Inputs, Policy
from vla_rl.policies.prefix_cache import PrefixOutput, row_bytes, split_rows
from vla_rl.policies.prompts import PromptCache
from vla_rl.policies.task_statistics import TaskStatistics, translate_state
from vla_rl.rollout.storage import ROBOT_STATE, RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.devices import keep_freed_memory, torch_threads
from vla_rl.runtime.profiling import Seconds, timing
from vla_rl.sim.pool.base import Command, EnvPool, StepResult, Usage
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.units import convert_actions

Progress = Callable[[int, int], None]  # is told how many are done, and of how many
OnResult = Callable[[Episode, StepResult], None]

_LARGE_POLICY = 10**7  # parameters
_POLLS_PER_WAIT = 50


def no_progress(done: int, total: int) -> None:
    pass


@dataclass
class _Rollout:
    """An episode that waits or runs."""

    index: int
    trajectory: Trajectory
    rng: np.random.Generator

    @property
    def position(self) -> tuple[int, int]:
        """Where in the storage its next row goes."""
        return self.index, len(self.trajectory.chunks)


class Collector:
    """Plays episodes with an agent.

    An episode's result depends on neither the pool's size nor its timing. It has its own generator, and every batch
    has one shape, because float32 results move with the shape. The exception is an instruction that is longer than
    any task's: it widens its batch, which can change the last digits of the others' results.
    """

    def __init__(
        self,
        pool: EnvPool,
        agent: Agent,
        instructions: Sequence[str],
        batch_size: int,
        prefix_bytes: float = math.inf,
        statistics: TaskStatistics | None = None,
    ) -> None:
        """`instructions` are those of the tasks; episodes may give others too.

        Each episode may store `prefix_bytes` of the frozen prefix's output. Without `statistics`, all tasks use the
        policy's own.
        """
        self._pool = pool
        self._agent = agent
        self._batch_size = batch_size
        self._prefix_bytes = prefix_bytes
        self._inference_seconds = 0.0  # of the last batch
        self._prompts = PromptCache(agent.policy, instructions)
        self._other_policies = statistics.other_policies(agent.policy) if statistics else {}  # by task
        self._running: dict[int, _Rollout] = {}  # by slot
        self._seconds = Seconds(float)
        keep_freed_memory()

    def pop_usage(self) -> Usage:
        """Return the cost since the last call. The pool's times overlap this process's `infer` and `idle`."""
        pool_usage = self._pool.pop_usage()
        seconds = dict(self._seconds) | pool_usage.seconds
        self._seconds = Seconds(float)
        return Usage(seconds, pool_usage.simulator_bytes)

    @torch.no_grad()
    def collect(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        storage: RolloutStorage | None = None,
        progress: Progress = no_progress,
        on_finished: Callable[[Trajectory], None] = lambda trajectory: None,
        refresh_weights: Callable[[], int] = lambda: 0,
        on_result: OnResult = lambda episode, result: None,
    ) -> list[Trajectory]:
        """Run the episodes, and record what the learner needs in `storage`.

        `refresh_weights` is called before each batch. It may change the weights, and returns their version.
        `on_result` is shown every observation, an episode's last before `on_finished` is called.
        """
        rollouts = []
        for index, episode in enumerate(episodes):
            trajectory = Trajectory(episode, action_units=self._agent.policy.action_units)
            rollouts.append(_Rollout(index, trajectory, episode.rng()))
        waiting = deque(rollouts)
        ready: deque[StepResult] = deque()
        finished = 0
        self._running = {}
        self._pool.submit(self._start_episodes(waiting))
        progress(finished, len(episodes))

        with torch_threads(_inference_threads(self._agent.policy)):
            while self._running:
                self._wait_for_batch(ready)
                batch, ended = self._take_batch(ready, on_result)
                commands = self._act(batch, temperature, storage, refresh_weights()) if batch else []
                if ended and storage is not None:
                    self._store_final_observations(ended, storage)
                for result in ended:
                    trajectory = self._running.pop(result.slot).trajectory
                    trajectory.steps = result.steps
                    trajectory.ending = result.ending
                    trajectory.progress = result.progress
                    on_finished(trajectory)
                    finished += 1
                    progress(finished, len(episodes))
                if ended and waiting:
                    commands += self._start_episodes(waiting)
                self._pool.submit(commands)
        return [rollout.trajectory for rollout in rollouts]

    def _start_episodes(self, waiting: deque[_Rollout]) -> list[tuple[int, Command]]:
        """Move waiting episodes, in order, into the slots that the pool chooses."""
        next_rollouts = islice(waiting, self._pool.capacity)  # listing all of them each time would be quadratic
        waiting_episodes = [rollout.trajectory.episode for rollout in next_rollouts]
        running_episodes = {slot: rollout.trajectory.episode for slot, rollout in self._running.items()}
        commands: list[tuple[int, Command]] = []
        for slot in self._pool.choose_slots(waiting_episodes, running_episodes):
            self._running[slot] = waiting.popleft()
            commands.append((slot, self._running[slot].trajectory.episode))
        return commands

    def _wait_for_batch(self, ready: deque[StepResult]) -> None:
        """A partial batch costs as much as a full one, so wait for more as long as that leaves no simulator idle."""
        with timing(self._seconds, "idle"):
            ready.extend(self._pool.ready(block=not ready))
            while len(ready) < self._batch_size and not any(self._pool.is_idle(result.slot) for result in ready):
                ready.extend(self._pool.ready(block=True))
            self._wait_for_stragglers(ready)

    def _wait_for_stragglers(self, ready: deque[StepResult]) -> None:
        """Leave simulators idle after all, if a fuller batch answers more rows a second, its wait included."""
        wanted = min(self._batch_size, len(self._running))
        missing = wanted - len(ready)
        worthwhile_wait = self._inference_seconds * min(1, missing / len(ready))
        if missing <= 0 or self._pool.seconds_until(missing) >= worthwhile_wait:
            return
        deadline = time.perf_counter() + self._inference_seconds  # building a scene can belie the estimate
        while len(ready) < wanted and time.perf_counter() < deadline:
            time.sleep(self._inference_seconds / _POLLS_PER_WAIT)
            ready.extend(self._pool.ready(block=False))

    def _take_batch(self, ready: deque[StepResult], on_result: OnResult) -> tuple[list[StepResult], list[StepResult]]:
        """Remove a batch's worth of results. Return those that need inference, and those that end an episode."""
        bootstraps = self._agent.value_head is not None or self._agent.stores_features
        batch: list[StepResult] = []
        ended = []
        while ready and len(batch) < self._batch_size:
            result = ready.popleft()
            self._record_feedback(result)
            on_result(self._running[result.slot].trajectory.episode, result)
            if result.ending:
                ended.append(result)
            needs_final_value = bootstraps and result.ending is Ending.TIME_LIMIT
            if not result.ending or needs_final_value:
                batch.append(result)
        return batch, ended

    def _record_feedback(self, result: StepResult) -> None:
        trajectory = self._running[result.slot].trajectory
        if trajectory.chunks:
            trajectory.env_rewards.append(result.reward)
        trajectory.instructions.append(result.instruction)
        trajectory.infos.append(result.info)

    def _inputs(self, results: list[StepResult]) -> Inputs:
        images = np.stack([result.images for result in results])
        states = np.stack([self._policy_state(result) for result in results])
        prompts = self._prompts.batch([result.instruction for result in results])
        return Inputs(torch.from_numpy(images), torch.from_numpy(states).float(), prompts)

    def _policy_of(self, result: StepResult) -> Policy:
        """Return the policy that has the statistics of a result's task."""
        task = self._running[result.slot].trajectory.episode.task
        return self._other_policies.get(task, self._agent.policy)

    def _policy_state(self, result: StepResult) -> np.ndarray:
        source = self._policy_of(result)
        policy = self._agent.policy
        return result.state if source is policy else translate_state(result.state, source, policy)

    def _robot_state_column(self, results: list[StepResult]) -> dict[str, torch.Tensor]:
        """Where `state` is translated for the policy, rewards still need the robot's own."""
        if not self._other_policies:
            return {}
        return {ROBOT_STATE: torch.from_numpy(np.stack([result.state for result in results])).float()}

    def _decode(self, choice: torch.Tensor, batch: list[StepResult]) -> np.ndarray:
        """Return the actions to execute, [rows, chunk, action size], each row's by its own task's statistics."""
        states = np.stack([result.state for result in batch])
        policies = [self._policy_of(result) for result in batch]
        chunks = {}
        for policy in dict.fromkeys(policies):
            chunks[policy] = policy.to_simulator(policy.decode(choice, states)[:, : policy.chunk])
        return np.stack([chunks[policy][row] for row, policy in enumerate(policies)])

    def _store_final_observations(self, ended: list[StepResult], storage: RolloutStorage) -> None:
        """Keep the observations at which episodes ended, for rewards to look at."""
        positions = [self._running[result.slot].position for result in ended]
        storage.write(positions, self._inputs(ended)._asdict() | self._robot_state_column(ended))

    def _act(
        self, batch: list[StepResult], temperature: float, storage: RolloutStorage | None, version: int
    ) -> list[tuple[int, Command]]:
        """Run the agent on a batch, and return the next chunk of each episode that goes on."""
        policy = self._agent.policy
        rollouts = [self._running[result.slot] for result in batch]
        padding = self._batch_size - len(batch)
        padded_batch = batch + [batch[0]] * padding
        rngs = [rollout.rng for rollout in rollouts] + [np.random.default_rng(0)] * padding

        columns, prefix_output = self._infer(self._inputs(padded_batch), temperature, rngs)
        columns["version"] = torch.full((self._batch_size,), version)
        columns |= self._robot_state_column(padded_batch)
        chunks = self._decode(columns["choice"], padded_batch)

        if self._agent.stores_features and storage is not None:  # also where the step limit has ended an episode
            features = columns.pop("features")[: len(batch)]
            storage.write([rollout.position for rollout in rollouts], {"features": features})
        continuing = [row for row, result in enumerate(batch) if not result.ending]
        if continuing and storage is not None:
            positions = [rollouts[row].position for row in continuing]
            storage.write(positions, {key: column[continuing].cpu() for key, column in columns.items()})
            if prefix_output:
                self._store_prefixes(prefix_output, dict(zip(continuing, positions, strict=True)), storage)
        self._extend_trajectories(batch, chunks, columns["value"])
        robot_chunks = convert_actions(chunks, policy.action_units, "robot", self._pool.suite.robot)
        return [(batch[row].slot, robot_chunks[row]) for row in continuing]

    def _store_prefixes(
        self, output: PrefixOutput, positions: dict[int, tuple[int, int]], storage: RolloutStorage
    ) -> None:
        """Keep each episode's first chunks. Which rows arrive first depends on timing, and results must not."""
        chunk_bytes = row_bytes(output)
        rows = [row for row, (_, chunk) in positions.items() if (chunk + 1) * chunk_bytes <= self._prefix_bytes]
        for row, row_output in zip(rows, split_rows(output, rows), strict=True):
            storage.write_prefix(positions[row], row_output)

    def _extend_trajectories(self, batch: list[StepResult], chunks: np.ndarray, values: torch.Tensor) -> None:
        """Give each episode its next chunk and value. One that has ended gets only its final value."""
        row_values = values.tolist()
        for row, result in enumerate(batch):
            trajectory = self._running[result.slot].trajectory
            value = row_values[row]
            if result.ending:
                trajectory.final_value = value[0] if isinstance(value, list) else value
            else:
                trajectory.chunks.append(chunks[row])
                trajectory.values.append(value)

    def _infer(
        self, inputs: Inputs, temperature: float, rngs: list[np.random.Generator]
    ) -> tuple[dict[str, torch.Tensor], PrefixOutput]:
        """Return the inputs and the agent's outputs under the names of their columns, and the frozen prefix's."""
        columns = inputs._asdict()
        prefix_output: PrefixOutput = {}
        started = time.perf_counter()
        with timing(self._seconds, "infer"):
            inputs = inputs.to(self._agent.policy.device)
            if self._agent.frozen_prefix:
                prefix_output = self._agent.run_frozen_prefix(inputs)
                inputs = inputs.with_prefix(prefix_output)
            decision, values = self._agent.act(inputs, temperature, rngs)
            columns["choice"] = decision.choice.cpu()
            columns["behaviour_logp"] = decision.logp.cpu()
            columns["value"] = values.cpu()
            if self._agent.stores_features:
                columns["features"] = decision.features.float().cpu()
        self._inference_seconds = time.perf_counter() - started
        if not columns["behaviour_logp"].isfinite().all():
            raise UserError(
                "The policy's outputs are not finite. Its weights are damaged, or the learning rate is too high."
            )
        return columns, prefix_output


def _inference_threads(policy: Policy) -> int:
    """Leave half of the cores to the simulators, unless those mostly wait for a large network on the CPU."""
    threads = torch.get_num_threads()
    is_large = sum(parameter.numel() for parameter in policy.parameters()) >= _LARGE_POLICY
    return threads if is_large and policy.device.type == "cpu" else max(1, threads // 2)
