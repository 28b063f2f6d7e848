"""The demonstrations that are imitated: the successes of several datasets as one, with some held out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vla_rl.config.schema import Config, Demos
from vla_rl.data.combining import choose_held_out, join_datasets
from vla_rl.data.dataset import Dataset
from vla_rl.errors import UserError


@dataclass(frozen=True)
class Demonstrations:
    dataset: Dataset
    held_out: frozenset[str]  # the names of the episodes that give the validation loss

    @classmethod
    def of(cls, datasets: Sequence[Dataset], config: Config) -> Self:
        successes = [_successes(dataset, config.demos) for dataset in datasets]
        dataset = join_datasets(successes, config.policy.allow_mismatch)
        return cls(dataset, choose_held_out(dataset.episodes, config.sft.validation_share, config.run.seed))

    @property
    def training_set(self) -> Dataset:
        episodes = [episode for episode in self.dataset.episodes if episode.name not in self.held_out]
        return replace(self.dataset, episodes=episodes)

    @property
    def validation_set(self) -> Dataset:
        episodes = [episode for episode in self.dataset.episodes if episode.name in self.held_out]
        return replace(self.dataset, episodes=episodes)

    def checksum(self) -> str:
        """Return a hash of all that is learned from but the frames, which would take long to read."""
        digest = hashlib.sha256()
        for episode in self.dataset.episodes:
            digest.update(repr(episode.instructions).encode())
            for array in (episode.states, episode.labels, episode.observed_steps):
                digest.update(array.tobytes())
        return digest.hexdigest()


def _successes(dataset: Dataset, settings: Demos) -> Dataset:
    """Leave out the episodes that are labelled as failures."""
    successes = [episode for episode in dataset.episodes if episode.success]
    if not successes and settings.keep == "all":
        return dataset
    if not successes:
        raise UserError(
            f"Every episode in {dataset.path} is labelled a failure, so there is nothing to imitate. "
            "If those labels mean nothing, set demos.keep=all."
        )
    return replace(dataset, episodes=successes)
