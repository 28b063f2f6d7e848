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
        return Episode(task, int(rng.integers(2**32)), limit, settle_steps=self.suite.settle_steps)

    def record_expert(self, simulator: Simulator, job: tuple[int, int, int]) -> Demonstration:
        """Record the expert. Noise on the executed action, but not on its label, shows a policy how to recover."""
        task, seed, index = job
        robot = self.suite.robot
        expert = self.suite.expert()
        rng = np.random.default_rng([task, seed, index, Stream.DEMONSTRATIONS])
        deviation = self.noise * np.array(robot.action_noise_scale)

        def noisy_expert(runner: EpisodeRunner) -> tuple[np.ndarray, np.ndarray]:
            label = expert(runner.world)
            action = label + deviation * rng.standard_normal(len(label))
            return action.clip(robot.action_low, robot.action_high), label

        for _ in range(TRIES):
            demonstration = self._record(simulator, self.draw_episode(task, rng), noisy_expert)
            if demonstration.success or self.keep_failures:
                return demonstration
        raise UserError(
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
        frames: dict[str, list[np.ndarray]] = {camera: [] for camera in self.view.cameras}
        states = []
        actions = []
        labels = []
        instructions = []
        while not runner.ending:
            action, label = controller(runner)
            states.append(runner.world.state())
            actions.append(action)
            labels.append(label)
            instructions.append(runner.instruction)
            for camera in frames:
                frames[camera].append(self.view.fit(runner.world.image(camera)).copy())
            runner.step(action)
        return Demonstration(
            instruction=instructions[0],
            images={camera: np.stack(images) for camera, images in frames.items()},
            states=np.stack(states),
            actions=np.stack(actions),
            labels=np.stack(labels),
            success=runner.success,
            later_instructions=find_changes(instructions),
        )
