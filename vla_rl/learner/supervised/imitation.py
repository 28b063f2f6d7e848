"""Learning to repeat demonstrated actions."""

import numpy as np
from torch import Tensor

from vla_rl.data.dataset import Dataset, Window
from vla_rl.learner.supervised.loop import InputBuilder
from vla_rl.policies.agent import Agent


class Imitation:
    """Every step of every demonstration starts a chunk. One that runs past the end repeats the last action."""

    label = "Imitating"

    def __init__(self, agent: Agent, dataset: Dataset) -> None:
        self._agent, self._observe = agent, InputBuilder(agent.policy, dataset)

    def draw(self, window: Window, count: int, rng: np.random.Generator) -> np.ndarray:
        firsts = np.cumsum([0, *(len(one.labels) for one, _ in window)])
        drawn = rng.choice(firsts[-1], count)
        places = np.searchsorted(firsts, drawn, side="right") - 1
        return np.stack([places, drawn - firsts[places]], axis=1)

    def losses(self, window: Window, examples: np.ndarray) -> Tensor:
        ahead = np.arange(self._agent.policy.horizon)
        actions = np.array([window[at][0].labels.take(step + ahead, axis=0, mode="clip") for at, step in examples])
        return self._agent.imitate(self._observe(window, examples), actions).mean(1)
