"""What the suites that take `env.perturb` have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.perturbation.draw import Perturbation, Perturber
from vla_rl.sim.protocol import Episode


@dataclass(frozen=True)
class PerturbableSuite(MujocoSuite):
    perturber: Perturber = field(default_factory=Perturber, kw_only=True)

    @property
    def user_files(self) -> tuple[Path, ...]:
        return self.perturber.files

    def perturbation(self, episode: Episode) -> Perturbation | None:
        return self.perturber.draw(self.tasks[episode.task], episode)

    def instructions(self, tasks: Sequence[int]) -> list[str]:
        return [wording for task in tasks for wording in self.perturber.wordings(self.tasks[task])]

    def first_instruction(self, episode: Episode) -> str:
        perturbation = self.perturbation(episode)
        return perturbation.instruction() if perturbation else super().first_instruction(episode)

    def check_tasks(self, tasks: Sequence[int]) -> None:
        if self.perturber.paraphrases:
            self.perturber.paraphrases.warn_of_gaps([self.tasks[task] for task in tasks], self.tasks)
