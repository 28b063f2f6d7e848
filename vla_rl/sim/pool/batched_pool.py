"""A pool whose slots are the environments of one batched simulator, in the caller's process."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.checks import TruncationWatch, naming_env, observe_frame, read_expert_action, read_numbers, read_reward
from vla_rl.sim.episode_runner import ending_info
from vla_rl.sim.pool.base import ArgumentT, Command, EnvPool, PooledSuite, PoolSettings, ResultT, StepResult, Usage
from vla_rl.sim.pool.batch import Batch
from vla_rl.sim.pool.batched_chunk import ChunkOutcome, read_starts, run_chunk
from vla_rl.sim.protocol import Ending, Episode, Feedback, Simulator, View, World


class BatchedSuite(PooledSuite):
    """A suite whose environments step together."""

    uses_opengl = False  # the simulator runs in the caller's process, and sets up its own rendering

    @abstractmethod
    def open_batch(self, task: int, view: View, num_envs: int) -> Batch: ...

    def num_envs(self, settings: PoolSettings) -> int:
        return settings.workers * settings.episodes_per_worker

    def open_pool(self, view: View, settings: PoolSettings) -> "BatchedPool":
        return BatchedPool(self, view, self.num_envs(settings), settings.frame_cameras)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        return FirstSlotSimulator(self, View(cameras, image_size, keep_aspect=True))


@dataclass
class _Running:
    episode: Episode
    steps: int = 0


class BatchedPool(EnvPool):
    """Steps once every running episode has its chunk. It holds the batch of one task at a time.

    A batch without partial resets runs in waves: new episodes start when all of the last ones have ended.
    """

    suite: BatchedSuite

    def __init__(self, suite: BatchedSuite, view: View, capacity: int, frame_cameras: tuple[str, ...]) -> None:
        super().__init__(suite, view, capacity)
        self._frame_cameras = frame_cameras
        self._batch_view = replace(view, cameras=tuple(dict.fromkeys(view.cameras + frame_cameras)))
        self._image_shape = view.shape(suite.robot)[1:]
        self.batch: Batch | None = None
        self._task: int | None = None  # the batch's
        self._running: dict[int, _Running] = {}  # by slot, as are the commands that wait
        self._chunks: dict[int, np.ndarray] = {}
        self._starts: dict[int, Episode] = {}
        self._truncations = TruncationWatch()
        self._seconds = 0.0

    def choose_slots(self, waiting: Sequence[Episode], running: Mapping[int, Episode]) -> list[int]:
        for abandoned_slot in self._running.keys() - running.keys():
            del self._running[abandoned_slot]
        if not waiting or (running and not (self.batch and self.batch.partial_resets)):
            return []
        task = next(iter(running.values()), waiting[0]).task
        same_task = list(takewhile(lambda episode: episode.task == task, waiting))
        return super().choose_slots(same_task, running)

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        for slot, command in commands:
            if isinstance(command, Episode):
                self._running.pop(slot, None)
                self._starts[slot] = command
            elif not np.isfinite(command).all():
                raise ValueError(f"The actions {command} are not finite.")
            else:
                self._chunks[slot] = command

    def ready(self, block: bool = True) -> list[StepResult]:
        has_commands = bool(self._chunks or self._starts)
        only_starts = block and not self._chunks  # the running episodes can wait, since nothing is stepped
        if not has_commands or not (only_starts or self._chunks.keys() == self._running.keys()):
            if block:
                raise RuntimeError("Nothing will be ready until every running episode has been given a command.")
            return []

        start_time = time.perf_counter()
        with naming_env(self.suite.name):
            results = self._run_chunks() if self._chunks else []
            if self._starts:  # last, so that the new episodes are not stepped before a policy has seen them
                results += self._start_episodes()
        self._seconds += time.perf_counter() - start_time
        return results

    def pop_usage(self) -> Usage:
        """Rendering counts as simulating, and the memory is the caller's own."""
        usage = Usage({"simulate": self._seconds}, 0)
        self._seconds = 0.0
        return usage

    def map(
        self, function: Callable[[Simulator, ArgumentT], ResultT], arguments: Sequence[ArgumentT]
    ) -> Iterator[ResultT]:
        self.close()
        with closing(self.suite.open(self.view.cameras, self.view.size)) as simulator:
            for argument in arguments:
                yield function(simulator, argument)

    def close(self) -> None:
        batch = self.batch
        self.batch = None
        self._running = {}
        if batch is not None:
            with naming_env(self.suite.name):
                batch.close()

    def _run_chunks(self) -> list[StepResult]:
        assert self.batch is not None
        chunks = self._chunks
        self._chunks = {}
        lengths = {len(chunk) for chunk in chunks.values()}
        if len(lengths) > 1:
            raise UserError(f"{self.suite.name} steps its environments together, so their chunks need one length.")

        idle_action = np.array(self.suite.robot.idle_action, np.float64)
        actions = np.tile(idle_action, (lengths.pop(), self.capacity, 1))
        steps_left = np.zeros(self.capacity, int)
        for slot, chunk in chunks.items():
            actions[:, slot] = chunk
            steps_left[slot] = self._running[slot].episode.max_steps - self._running[slot].steps
        outcomes = run_chunk(self.batch, actions, steps_left)
        return [self._advance(slot, outcome) for slot, outcome in outcomes.items()]

    def _start_episodes(self) -> list[StepResult]:
        episodes = self._starts
        self._starts = {}
        batch = self._batch_for(list(episodes.values()))
        batch.reset(episodes)

        slots = list(episodes)
        results = []
        for slot, reading in zip(slots, read_starts(batch, slots), strict=True):
            self._running[slot] = _Running(episodes[slot])
            results.append(self._advance(slot, ChunkOutcome(0, 0.0, None, reading)))
        return results

    def _batch_for(self, episodes: list[Episode]) -> Batch:
        """Check that the episodes can start now, and return the batch of their task."""
        name = self.suite.name
        tasks = {episode.task for episode in episodes} | {running.episode.task for running in self._running.values()}
        if len(tasks) > 1:
            raise UserError(f"{name} is batched, and runs one task at a time.")
        if any(episode.settle_steps for episode in episodes):
            raise UserError(f"{name} is batched, and cannot let one environment settle. Set settle_steps to 0.")

        task = tasks.pop()
        if self.batch is None or task != self._task:
            self.close()
            self.batch = self.suite.open_batch(task, self._batch_view, self.capacity)
            self._task = task
        if self._running and not self.batch.partial_resets:
            raise UserError(f"{name} cannot reset one environment while others run. Reset all of them together.")
        if not self.batch.seeds_each_start and any(episode.sample for episode in episodes):
            warnings.warn(
                f"{name} takes one seed for its whole batch, so a group's attempts do not share their start. "
                "algo.name=ppo does not rely on that.",
                stacklevel=1,
            )
        return self.batch

    def _advance(self, slot: int, outcome: ChunkOutcome) -> StepResult:
        """Count a slot's steps, free it if its episode has ended, and return what it shows."""
        running = self._running[slot]
        running.steps += outcome.steps
        if outcome.ending:
            assert self.batch is not None
            self.batch.note_episode_end()
            stated_limit = self.suite.tasks[running.episode.task].max_steps
            self._truncations.note_end(outcome.ending, running.steps, running.episode.max_steps, stated_limit)
            del self._running[slot]
        reading = outcome.reading
        frames = dict(zip(self._batch_view.cameras, reading.frames, strict=True))
        images = [observe_frame(self.view, frames[camera], camera, self._image_shape) for camera in self.view.cameras]
        return StepResult(
            slot=slot,
            steps=running.steps,
            ending=outcome.ending,
            images=np.stack(images) if images else np.zeros(self.view.shape(self.suite.robot), np.uint8),
            state=read_numbers(reading.state, "state"),
            instruction=reading.instruction or self.suite.tasks[running.episode.task].instruction,
            reward=read_reward(outcome.reward),
            info=reading.info | ending_info(outcome.ending),
            frames={camera: frames[camera] for camera in self._frame_cameras},
        )


class FirstSlotSimulator:
    """Plays one episode at a time in a batch's first environment, for `make_env` and for recording an expert."""

    def __init__(self, suite: BatchedSuite, view: View) -> None:
        view.check(suite.robot)
        self._pool = suite.open_pool(replace(view, cameras=()), PoolSettings(frame_cameras=view.cameras))

    def start(self, episode: Episode) -> "FirstSlotWorld":
        return FirstSlotWorld(self._pool, episode)

    def close(self) -> None:
        self._pool.close()


class FirstSlotWorld(World):
    def __init__(self, pool: BatchedPool, episode: Episode) -> None:
        self._pool = pool
        self._run(episode)

    def step(self, action: np.ndarray) -> Ending | None:
        if self._result.ending:
            raise UserError("The episode has ended. Call reset().")
        self._run(action[None])
        return self._result.ending

    def state(self) -> np.ndarray:
        return self._result.state

    def image(self, camera: str) -> np.ndarray:
        return self._result.frames[camera]

    def feedback(self) -> Feedback:
        return Feedback(self._result.reward, self._result.info, self._result.instruction)

    def expert_action(self) -> np.ndarray:
        assert self._pool.batch is not None
        suite = self._pool.suite
        with naming_env(suite.name):
            return read_expert_action(self._pool.batch.expert_actions()[0], suite.robot.action_size)

    def _run(self, command: Command) -> None:
        self._pool.submit([(0, command)])
        (self._result,) = self._pool.ready()
