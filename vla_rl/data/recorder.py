"""Recording episodes step by step. This runs in simulator workers, so nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vla_rl.data.episodes import Demonstration, find_changes
from vla_rl.errors import UserError
from vla_rl.runtime.random_streams import Stream
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.protocol import Episode, Simulator, Suite, View

TRIES = 20  # for each success

Controller = Callable[[EpisodeRunner], tuple[np.ndarray, np.ndarray]]  # returns the action to execute, and its label


class DemonstrationBuilder:
    def __init__(self, view: View) -> None:
        self._view = view
        self._frames: dict[str, list[np.ndarray]] = {camera: [] for camera in view.cameras}
        self._states: list[np.ndarray] = []
        self._instructions: list[str] = []
        self._actions: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    def add(
        self,
        image: Callable[[str], np.ndarray],
        state: np.ndarray,
        instruction: str,
        action: np.ndarray,
        label: np.ndarray,
    ) -> None:
        """Add an action, and what was seen before it. `image` returns a camera's frame."""
        for camera, frames in self._frames.items():
            frames.append(self._view.fit(image(camera)).copy())
        self._states.append(state)
        self._instructions.append(instruction)
        self._actions.append(action)
        self._labels.append(label)

    def finish(self, success: bool) -> Demonstration:
        return Demonstration(
            instruction=self._instructions[0],
            images={camera: np.stack(frames) for camera, frames in self._frames.items()},
            states=np.stack(self._states),
            actions=np.stack(self._actions),
            labels=np.stack(self._labels),
            success=success,
            later_instructions=find_changes(self._instructions),
        )


@dataclass(frozen=True)
class Recorder:
    suite: Suite
    view: View
    max_steps: int | None  # replaces each task's own limit
    noise: float
    keep_failures: bool

    def draw_episode(self, task: int, rng: np.random.Generator) -> Episode:
        """Return an episode from a start that evaluation never uses."""
        limit = self.max_steps or self.suite.tasks[task].max_steps
        owner, _ = self.suite.locate(task)
        return Episode(task, int(rng.integers(2**32)), limit, settle_steps=owner.settle_steps)

    def record_expert(self, simulator: Simulator, job: tuple[int, int, int]) -> Demonstration:
        """Record the expert. Noise on the executed action, but not on its label, shows a policy how to recover."""
        task, seed, index = job
        owner, _ = self.suite.locate(task)
        expert = owner.expert()
        rng = self.expert_rng(task, seed, index)

        def noisy_expert(runner: EpisodeRunner) -> tuple[np.ndarray, np.ndarray]:
            label = expert(runner.world)
            return self.add_noise(label, rng), label

        for _ in range(TRIES):
            demonstration = self._record(simulator, self.draw_episode(task, rng), noisy_expert)
            if self.keeps(demonstration):
                return demonstration
        raise self.expert_failed(task)

    def expert_rng(self, task: int, seed: int, index: int) -> np.random.Generator:
        return np.random.default_rng([task, seed, index, Stream.DEMONSTRATIONS])

    def add_noise(self, label: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        robot = self.suite.robot
        deviation = self.noise * np.array(robot.action_noise_scale)
        action = label + deviation * rng.standard_normal(len(label))
        return action.clip(robot.action_low, robot.action_high)

    def keeps(self, demonstration: Demonstration) -> bool:
        return demonstration.success or self.keep_failures

    def expert_failed(self, task: int) -> UserError:
        return UserError(
            f"The expert failed '{self.suite.tasks[task].name}' {TRIES} times in a row. "
            "Raise its step limit, or lower demos.noise."
        )

    def record_replay(self, simulator: Simulator, job: tuple[Episode, np.ndarray]) -> Demonstration:
        """Run a policy's actions again to record every frame, since the policy saw only one for each chunk."""
        episode, actions = job

        def replay(runner: EpisodeRunner) -> tuple[np.ndarray, np.ndarray]:
            if runner.steps == len(actions):
                raise UserError(
                    f"{self.suite.name} did not repeat an episode. It should take all its randomness from the seed."
                )
            return actions[runner.steps], actions[runner.steps]

        return self._record(simulator, episode, replay)

    def _record(self, simulator: Simulator, episode: Episode, controller: Controller) -> Demonstration:
        runner = EpisodeRunner(simulator, episode, self.suite)
        builder = DemonstrationBuilder(self.view)
        while not runner.ending:
            action, label = controller(runner)
            builder.add(runner.world.image, runner.world.state(), runner.instruction, action, label)
            runner.step(action)
        return builder.finish(runner.success)
