"""The same robot behind a pool of its own, as a batched simulator or a robot on the network would be."""

from collections.abc import Iterable

import numpy as np
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import Command, EnvPool, PooledSuite, PoolSettings, StepResult
from vla_rl.sim.protocol import Episode, View

from two_arms.simulator import TwoArmsSimulator, TwoArmsSuite


class InProcessSuite(PooledSuite):
    name = "two_arms_in_process"
    robot = TwoArmsSuite.robot
    tasks = TwoArmsSuite.tasks
    uses_opengl = False

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def open_pool(self, view: View, settings: PoolSettings) -> EnvPool:
        return InProcessPool(self, view, capacity=settings.workers * settings.episodes_per_worker)


class InProcessPool(EnvPool):
    """Simulates every slot in the caller's process, as soon as its command arrives."""

    def __init__(self, suite: InProcessSuite, view: View, capacity: int) -> None:
        super().__init__(suite, view, capacity)
        self._simulator = TwoArmsSimulator(suite.tolerance, view.size)
        self._runners: dict[int, EpisodeRunner] = {}
        self._results: list[StepResult] = []

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        for slot, command in commands:
            if isinstance(command, Episode):
                self._runners[slot] = EpisodeRunner(self._simulator, command, self.suite)
            else:
                self._runners[slot].run_chunk(command)
            self._results.append(self._observe(slot))

    def ready(self, block: bool = True) -> list[StepResult]:
        results = self._results
        self._results = []
        return results

    def close(self) -> None:
        self._simulator.close()

    def _observe(self, slot: int) -> StepResult:
        runner = self._runners[slot]
        images = [self.view.observe(runner.world.image(camera)) for camera in self.view.cameras]
        return StepResult(
            slot=slot,
            steps=runner.steps,
            ending=runner.ending,
            images=np.stack(images),
            state=runner.world.state(),
            instruction=runner.instruction,
            reward=runner.reward,
            info=runner.info,
        )
