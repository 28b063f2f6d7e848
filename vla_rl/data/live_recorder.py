"""Recording episodes that cannot be replayed. They are sent one action at a time, so that they show every step."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.data.episodes import Demonstration
from vla_rl.data.recorder import TRIES, DemonstrationBuilder, Recorder
from vla_rl.errors import UserError
from vla_rl.sim.pool.base import Command, EnvPool, StepResult
from vla_rl.sim.protocol import Ending, Episode, View

OnRecorded = Callable[[], None]


@dataclass
class _Recording:
    """An episode in progress."""

    episode: Episode
    builder: DemonstrationBuilder
    actions: deque[np.ndarray]  # the rest of its chunk; the first is running
    latest: StepResult | None = None
    label: np.ndarray | None = None  # of the running action, if that is not its own
    reward: float = 0.0  # of the chunk so far


class RecordingPool(EnvPool):
    """Plays episodes on a pool whose results carry `frames`, and keeps a demonstration of each that has an outcome."""

    def __init__(self, pool: EnvPool, recorded_view: View) -> None:
        super().__init__(pool.suite, pool.view, pool.capacity)
        self.demonstrations: dict[Episode, Demonstration] = {}  # for the caller to take
        self._pool = pool
        self._recorded_view = recorded_view
        self._recordings: dict[int, _Recording] = {}  # by slot
        self._lost_in_a_row = 0

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        for slot, command in commands:
            if isinstance(command, Episode):
                self._recordings[slot] = _Recording(command, DemonstrationBuilder(self._recorded_view), deque())
                self._pool.submit([(slot, command)])
            else:
                self._recordings[slot].actions = deque(command)
                self._recordings[slot].reward = 0.0
                self._pool.submit([(slot, command[:1])])

    def submit_labelled(self, slot: int, action: np.ndarray, label: np.ndarray) -> None:
        self._recordings[slot].label = label
        self.submit([(slot, action[None])])

    def ready(self, block: bool = True) -> list[StepResult]:
        results = []
        while True:
            for result in self._pool.ready(block):
                recording = self._recordings[result.slot]
                self._record(recording, result)
                if recording.actions and not result.ending:
                    self._pool.submit([(result.slot, recording.actions[0][None])])
                else:
                    results.append(result._replace(reward=recording.reward))
            if results or not block:
                return results

    def choose_slots(self, waiting: Sequence[Episode], running: Mapping[int, Episode]) -> list[int]:
        return self._pool.choose_slots(waiting, running)

    def close(self) -> None:
        self._pool.close()

    def _record(self, recording: _Recording, result: StepResult) -> None:
        before = recording.latest
        if before and result.steps > before.steps:  # a person may end an episode before the action runs
            action = recording.actions.popleft()
            label = action if recording.label is None else recording.label
            recording.builder.add(before.frames.__getitem__, before.state, before.instruction, action, label)
        recording.latest = result
        recording.reward += result.reward
        if result.ending:
            del self._recordings[result.slot]
            self._finish(recording, result.ending)

    def _finish(self, recording: _Recording, ending: Ending) -> None:
        if ending is not Ending.FAULT:
            self._lost_in_a_row = 0
            self.demonstrations[recording.episode] = recording.builder.finish(ending is Ending.SUCCESS)
            return
        self._lost_in_a_row += 1
        if self._lost_in_a_row == TRIES:
            raise UserError(f"{TRIES} episodes in a row were aborted or lost. Check the robot and its info['abort'].")


@dataclass
class _ExpertJob:
    """The tries at one demonstration."""

    index: int
    rng: np.random.Generator
    episode: Episode
    failures: int = 0


def record_expert(
    pool: RecordingPool, recorder: Recorder, task: int, seed: int, count: int, on_recorded: OnRecorded
) -> list[Demonstration]:
    """Record the robots' `expert_action()`, with the starts and noise of `Recorder.record_expert`."""
    waiting: deque[_ExpertJob] = deque()
    for index in range(count):
        rng = recorder.expert_rng(task, seed, index)
        waiting.append(_ExpertJob(index, rng, recorder.draw_episode(task, rng)))
    running: dict[int, _ExpertJob] = {}  # by slot
    kept: dict[int, Demonstration] = {}  # by index

    while waiting or running:
        running_episodes = {slot: job.episode for slot, job in running.items()}
        for slot in pool.choose_slots([job.episode for job in waiting], running_episodes):
            running[slot] = waiting.popleft()
            pool.submit([(slot, running[slot].episode)])

        for result in pool.ready():
            if not result.ending:
                label = result.expert_action
                assert label is not None
                pool.submit_labelled(result.slot, recorder.add_noise(label, running[result.slot].rng), label)
                continue
            job = running.pop(result.slot)
            demonstration = pool.demonstrations.pop(job.episode, None)
            if demonstration and recorder.keeps(demonstration):
                kept[job.index] = demonstration
                on_recorded()
                continue
            if demonstration:  # a lost episode is no failure
                job.failures += 1
            if job.failures == TRIES:
                raise recorder.expert_failed(task)
            job.episode = recorder.draw_episode(task, job.rng)
            waiting.append(job)
    return [kept[index] for index in range(count)]
