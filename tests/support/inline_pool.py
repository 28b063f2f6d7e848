"""The quiz in the calling process. Starting a worker takes a second, which is most of a short training run."""

import numpy as np

from tests.support.quiz import QuizSimulator, QuizSuite
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import EnvPool, PooledSuite, StepResult
from vla_rl.sim.protocol import Episode


class InlinePool(EnvPool):
    """Carries out each command as it is submitted."""

    def __init__(self, suite, view, capacity, simulator):
        super().__init__(suite, view, capacity)
        self._simulator = simulator
        self._runners = {}  # by slot
        self._results = []

    def submit(self, commands):
        for slot, command in commands:
            if isinstance(command, Episode):
                self._runners[slot] = EpisodeRunner(self._simulator, command, self.suite)
            else:
                self._runners[slot].run_chunk(command)
            self._results.append(self._observe(slot))

    def ready(self, block=True):
        results = self._results
        self._results = []
        return results

    def close(self):
        self._simulator.close()

    def _observe(self, slot):
        runner = self._runners[slot]
        images = [self.view.observe(runner.world.image(camera)) for camera in self.view.cameras]
        return StepResult(
            slot=slot,
            steps=runner.steps,
            ending=runner.ending,
            images=np.array(images, np.uint8).reshape(self.view.shape(self.suite.robot)),
            state=runner.world.state(),
            instruction=runner.instruction,
            reward=runner.reward,
            info=runner.info,
        )


class InlineQuizSuite(PooledSuite, QuizSuite):
    """It gives the same episodes as `QuizSuite`, bit for bit."""

    def open_pool(self, view, settings):
        capacity = settings.workers * settings.episodes_per_worker
        return InlinePool(self, view, capacity, QuizSimulator(view.size))
