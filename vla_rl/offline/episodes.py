"""The episodes that a policy is improved from: several datasets as one, with the outcomes checked."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vla_rl.config.schema import Config
from vla_rl.data.combining import join_datasets
from vla_rl.data.dataset import Dataset
from vla_rl.data.episodes import StoredEpisode
from vla_rl.data.matching import match_environment, match_policy, named_environment
from vla_rl.data.outcomes import AssumedSuccessWarning
from vla_rl.errors import UserError, name_some
from vla_rl.policies.base import Policy
from vla_rl.runtime.random_streams import Stream

_HOLD_OUT_ONE_IN = 10  # of the episodes of each outcome


@dataclass(frozen=True)
class OfflineData:
    dataset: Dataset  # all episodes, in the policy's units
    demonstrations: frozenset[str]  # the names of those that are positive throughout
    held_out: frozenset[str]  # the names of those that the value function is not fitted on

    @property
    def value_training_set(self) -> Dataset:
        episodes = [episode for episode in self.dataset.episodes if episode.name not in self.held_out]
        return replace(self.dataset, episodes=episodes)

    def describe(self) -> str:
        episodes = [episode for episode in self.dataset.episodes if episode.name not in self.demonstrations]
        text = f"{len(episodes)} episodes, {sum(episode.success for episode in episodes)} of them successes"
        corrected = sum(bool(episode.corrected_steps) for episode in episodes)
        if corrected:
            text += f" and {corrected} with corrections"
        return f"{text}, and {len(self.demonstrations)} demonstrations" if self.demonstrations else text

    def checksum(self) -> str:
        """Return a hash of all that is learned from but the frames, which would take long to read."""
        digest = hashlib.sha256()
        for episode in self.dataset.episodes:
            is_demonstration = episode.name in self.demonstrations
            marks = (episode.instructions, episode.success, episode.corrected_steps, is_demonstration)
            digest.update(repr(marks).encode())
            for array in (episode.states, episode.labels, episode.observed_steps):
                digest.update(array.tobytes())
        return digest.hexdigest()


def open_data(experience: Sequence[Path], demos: Sequence[Path], policy: Policy, config: Config) -> OfflineData:
    """`experience` are datasets whose episodes have outcomes. Of `demos`, only the successes are read."""
    env = named_environment(config.env)

    def open_matched(path: Path) -> Dataset:
        dataset = Dataset.open(path, policy.view.cameras, config.demos, env.robot if env else None)
        if env:
            dataset = match_environment(dataset, env, config.policy.allow_mismatch)
        return match_policy(dataset, policy, has_own_statistics=True)

    with warnings.catch_warnings(action="ignore", category=AssumedSuccessWarning):  # here they are left out instead
        played = [_with_outcomes(open_matched(path)) for path in experience]
    demonstrated = [_successes(open_matched(path)) for path in demos]
    parts = [_with_state_of(policy, part) for part in (*played, *demonstrated)]
    dataset = join_datasets(parts, policy.allowed_mismatches)
    _check_both_outcomes(dataset.episodes)
    _warn_of_unobserved_corrections(dataset.episodes)

    demonstrations = frozenset(episode.name for part in demonstrated for episode in part.episodes)
    own_episodes = [episode for episode in dataset.episodes if episode.name not in demonstrations]
    return OfflineData(dataset, demonstrations, _hold_out(own_episodes, config.run.seed))


def _with_outcomes(dataset: Dataset) -> Dataset:
    labelled = [episode for episode in dataset.episodes if episode.has_outcome]
    if not labelled:
        raise UserError(
            f"{dataset.path} does not say which episodes succeeded. Label a recording with `vla-rl label`, or name "
            "the column that tells in demos.success_key. If these are demonstrations, pass them with --demos."
        )
    unlabelled = [episode.name for episode in dataset.episodes if not episode.has_outcome]
    if unlabelled:
        warnings.warn(
            f"Left out, for having no outcome: {name_some(unlabelled)}. `vla-rl label` gives them one.", stacklevel=1
        )
    return replace(dataset, episodes=labelled)


def _successes(dataset: Dataset) -> Dataset:
    successes = [episode for episode in dataset.episodes if episode.success]
    if not successes:
        raise UserError(f"Every episode in {dataset.path} is labelled a failure. Pass it without --demos.")
    if len(successes) < len(dataset.episodes):
        failures = len(dataset.episodes) - len(successes)
        warnings.warn(f"Left out of the demonstrations in {dataset.path}: {failures} failures.", stacklevel=1)
    return replace(dataset, episodes=successes)


def _with_state_of(policy: Policy, dataset: Dataset) -> Dataset:
    """Datasets may hold more of the state than the policy reads, and not the same amount."""
    size = policy.state_size
    episodes = [replace(episode, states=episode.states[:, :size]) for episode in dataset.episodes]
    return replace(dataset, episodes=episodes)


def _check_both_outcomes(episodes: list[StoredEpisode]) -> None:
    if all(episode.success for episode in episodes):
        raise UserError(
            f"All {len(episodes)} episodes are successes, so nothing tells better steps from worse. Record failures "
            "too (for `vla-rl collect`, set demos.keep=all), or imitate these with `vla-rl sft`."
        )
    if not any(episode.success for episode in episodes):
        raise UserError(
            f"All {len(episodes)} episodes are failures, so nothing tells better steps from worse. Add demonstrations "
            "with --demos, or record episodes that succeed, with a person's corrections if need be."
        )


def _warn_of_unobserved_corrections(episodes: list[StoredEpisode]) -> None:
    corrected = [episode for episode in episodes if episode.corrected_steps]
    names = [episode.name for episode in corrected if set(episode.corrected_steps).isdisjoint(episode.observed_steps)]
    if names:
        warnings.warn(
            f"No correction begins at an observation in {name_some(names)}, so none is learned as positive. Have the "
            "client go on sending observations while a person drives.",
            stacklevel=1,
        )


def _hold_out(episodes: list[StoredEpisode], seed: int) -> frozenset[str]:
    """An outcome that only one episode has is all needed for fitting."""
    rng = np.random.default_rng([seed, Stream.HELD_OUT_EPISODES])
    held_out: set[str] = set()
    for success in (True, False):
        names = [episode.name for episode in episodes if episode.success == success]
        if len(names) > 1:
            chosen = rng.permutation(len(names))[: math.ceil(len(names) / _HOLD_OUT_ONE_IN)]
            held_out.update(names[index] for index in chosen)
    return frozenset(held_out)
