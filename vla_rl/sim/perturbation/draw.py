"""What each episode draws. It follows from the episode's value, less `sample`, so a group shares it."""

import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np

from vla_rl.files import expand_home
from vla_rl.sim.perturbation.options import Perturb
from vla_rl.sim.perturbation.paraphrases import Paraphrases, read_paraphrases
from vla_rl.sim.protocol import Episode, Task


class Part(IntEnum):
    """Each part has its own generator, so switching one on leaves the others' draws as they were."""

    SHARE = 1
    CAMERA = 2
    LIGHT = 3
    COLOR = 4
    IMAGE = 5
    PIXELS = 6
    ARM = 7
    WORDING = 8


@dataclass(frozen=True)
class Perturbation:
    """One episode's."""

    limits: Perturb
    entropy: tuple[int, ...]
    wordings: tuple[str, ...]  # the task's own instruction, then its paraphrases

    def rng(self, part: Part, *indices: int) -> np.random.Generator:
        return np.random.default_rng([*self.entropy, part, *indices])

    def hand_offset(self) -> np.ndarray:
        """Return the metres by which the hand starts elsewhere. It is never lower, where it could touch an object."""
        return self.limits.arm * self.rng(Part.ARM).uniform((-1, -1, 0), 1)

    def instruction(self) -> str:
        return self.wordings[self.rng(Part.WORDING).integers(len(self.wordings))]


@dataclass(frozen=True)
class Perturber:
    """`env.perturb`, with its file read."""

    limits: Perturb = field(default_factory=Perturb)
    paraphrases: Paraphrases | None = None

    @classmethod
    def load(cls, limits: Perturb) -> Self:
        path = limits.paraphrases
        return cls(limits, read_paraphrases(expand_home(path).resolve()) if path else None)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.paraphrases.path,) if self.paraphrases else ()

    def wordings(self, task: Task) -> tuple[str, ...]:
        paraphrases = self.paraphrases.of(task) if self.paraphrases else ()
        return (task.instruction, *paraphrases)

    def draw(self, task: Task, episode: Episode) -> Perturbation | None:
        """Return None for a clean episode. Evaluation states and drawn starts have separate streams."""
        if not self.limits.is_on:
            return None
        start = 0 if episode.init_state is None else episode.init_state + 1
        task_id = zlib.crc32(task.name.encode(errors="replace"))  # its number changes when a user's file is reordered
        perturbation = Perturbation(
            self.limits, (task_id, episode.seed, start, episode.reset_index), self.wordings(task)
        )
        return perturbation if perturbation.rng(Part.SHARE).random() < self.limits.share else None
