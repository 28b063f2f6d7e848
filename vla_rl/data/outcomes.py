"""Which of a dataset's episodes succeeded: by their labels, or else by rewards that can mean only one thing.

That is decided over all of its files or shards together, since one of them may hold nothing but failures.
"""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl.config import schema
from vla_rl.data.episodes import Parts, Signals
from vla_rl.errors import UserError, name_some

LABEL_KEYS = (
    "next.success",
    "is_success",
    "success",
    "successful",
    "next.is_success",
    "is_episode_successful",
    "episode_success",
)
REWARD_KEYS = ("rewards", "next.reward", "reward")
_TRUE_WORDS = ("true", "1", "yes", "success", "successful", "succeeded")
_FALSE_WORDS = ("false", "0", "no", "failure", "fail", "failed", "unsuccessful")
_LABEL_WORDS = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False)

Rewards = dict[str, np.ndarray]  # by the episode's name


class AssumedSuccessWarning(UserWarning):
    """Some episodes have no label, and count as successes."""


class Outcomes(NamedTuple):
    successes: dict[str, bool]  # by the episode's name
    choices: tuple[str, ...]  # what told them apart, in words. Empty if nothing did, so that all count as successes.
    unlabelled: frozenset[str]  # the episodes whose outcome is only assumed


def signal_keys(settings: schema.Demos) -> tuple[str, ...]:
    """Return the keys that a reader should look for."""
    if settings.success_key == "none":
        return ()
    if settings.success_key:
        return (settings.success_key,)
    return REWARD_KEYS if settings.success_reward is not None else (*LABEL_KEYS, *REWARD_KEYS)


def find_outcomes(path: Path, layout: str, parts: Parts, settings: schema.Demos) -> Outcomes:
    episodes = {name: signals for part in parts.values() for name, signals in part.signals.items()}
    found_keys = [key for key in signal_keys(settings) if any(key in signals for signals in episodes.values())]
    if episodes and not found_keys:
        _check_nothing_was_named(path, settings)
    if not settings.success_key and settings.success_reward is None:
        _report_unread_keys(path, parts, found_keys)

    reward_keys = [key for key in found_keys if key in REWARD_KEYS or settings.success_reward is not None]
    label_keys = [key for key in found_keys if key not in reward_keys]
    successes, blank, used_keys = _successes_from_labels(parts, label_keys, is_named=bool(settings.success_key))
    for key in reward_keys:
        if len(successes) == len(episodes):
            break
        by_reward = _successes_from_rewards(path, layout, parts, key, settings)
        if by_reward.keys() - successes.keys():
            used_keys.append(key)
            successes = by_reward | successes
    choices = [f"success by {' and '.join(used_keys)}"] if used_keys else []

    for part_path, part in parts.items():
        if part.holds_failures and not settings.success_key and part.signals.keys() - successes.keys():
            successes = dict.fromkeys(part.signals, False) | successes
            choices.append(f"failures in {part_path.name}")

    unknown = episodes.keys() - successes.keys()
    if unknown and used_keys:
        warnings.warn(
            f"{len(unknown)} episodes have no '{used_keys[0]}', as others have, and count as successes: "
            f"{name_some(unknown)}. Label them, or keep them apart.",
            AssumedSuccessWarning,
            stacklevel=1,
        )
    return Outcomes(dict.fromkeys(unknown, True) | successes, tuple(choices), frozenset(unknown | blank))


def _check_nothing_was_named(path: Path, settings: schema.Demos) -> None:
    if settings.success_key == "none":
        return
    if settings.success_key:
        raise UserError(f"{path} has no '{settings.success_key}'. Check demos.success_key.")
    if settings.success_reward is not None:
        raise UserError(f"{path} has no rewards for demos.success_reward. Name them in demos.success_key.")


def _report_unread_keys(path: Path, parts: Parts, read_keys: list[str]) -> None:
    stored_keys = {key for part in parts.values() for key in part.stored_keys}
    unread = {key for key in stored_keys if "success" in key.lower() and key not in read_keys}
    if unread:
        warnings.warn(
            f"{path} has {name_some(unread)}, which is not read, so failures may be imitated. Name what tells the "
            "outcome in demos.success_key, or set that to none.",
            stacklevel=1,
        )


def _successes_from_labels(
    parts: Parts, keys: list[str], is_named: bool
) -> tuple[dict[str, bool], set[str], list[str]]:
    """Return the outcomes of the episodes that have labels, those whose label is blank, and the keys that gave any."""
    labels: dict[str, dict[str, bool]] = {}  # by the episode's name, and then by key
    blank: set[str] = set()
    for path, part in parts.items():
        for key in keys:
            stated = _read_label(path, part.signals, key, is_named)
            for name, success in stated.items():
                labels.setdefault(name, {})[key] = success
            if stated:
                blank |= {name for name, signals in part.signals.items() if key in signals and name not in stated}

    successes = {}
    for name, by_key in labels.items():
        if len(set(by_key.values())) > 1:
            raise UserError(f"The labels of {name} disagree: {by_key}. Name the right one in demos.success_key.")
        successes[name] = all(by_key.values())
    blank -= successes.keys()
    if blank:
        warnings.warn(f"Taken as failures, for a label that is never true or false: {name_some(blank)}.", stacklevel=1)
    used_keys = [key for key in keys if any(key in by_key for by_key in labels.values())]
    return successes | dict.fromkeys(blank, False), blank, used_keys


def _read_label(path: Path, episodes: dict[str, Signals], key: str, is_named: bool) -> dict[str, bool]:
    """Return whether the label is ever true, for each episode in which it is true or false at some step."""
    labels: dict[str, bool] = {}
    odd_values = []
    for name, signals in episodes.items():
        for stored_value in _present_values(signals.get(key)):
            value = stored_value.decode(errors="replace") if isinstance(stored_value, bytes) else stored_value
            value = _LABEL_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value
            if value in (False, True):
                labels[name] = labels.get(name, False) or bool(value)
            else:
                odd_values.append(value)

    if odd_values:
        problem = f"'{key}' of {path} holds {odd_values[0]!r:.40}, and should be true or false."
        advice = "Name another in demos.success_key, or give the value that counts as success in demos.success_reward."
        if is_named:
            raise UserError(f"{problem} {advice}")
        warnings.warn(f"{problem} Such values are not read. {advice}", stacklevel=1)
    return labels


def _present_values(stored: Any) -> Iterator[Any]:
    """Yield the values in arrays and lists of any depth, without those that are null or NaN."""
    for value in stored.ravel().tolist() if isinstance(stored, np.ndarray) else [stored]:
        if isinstance(value, list | tuple | np.ndarray):
            for item in value:
                yield from _present_values(item)
        elif value is not None and not (isinstance(value, float) and math.isnan(value)):
            yield value


def _successes_from_rewards(path: Path, layout: str, parts: Parts, key: str, settings: schema.Demos) -> dict[str, bool]:
    """Return whether each episode that has rewards succeeded, or nothing if the rewards do not tell."""
    part_rewards = [_read_rewards(part_path, part.signals, key) for part_path, part in parts.items()]
    part_rewards = [rewards for rewards in part_rewards if rewards]
    if not part_rewards:
        return {}
    threshold = settings.success_reward
    if threshold is not None:  # compared in the stored precision, in which 0.9 is not quite 0.9
        episodes = {name: values for rewards in part_rewards for name, values in rewards.items()}
        return {name: bool((values >= values.dtype.type(threshold)).any()) for name, values in episodes.items()}

    part_levels = [_levels(rewards) for rewards in part_rewards]
    distinct_levels = set(part_levels)
    all_levels = frozenset[float]().union(*distinct_levels)
    if len(all_levels) == 1 and not settings.success_key:
        if all_levels == {0} and layout == "lerobot":  # converters fill a reward that they do not have with zeros
            return {}
        if min(all_levels) < 0:
            warnings.warn(
                f"The '{key}' of {path} is {min(all_levels):g} throughout, and does not tell successes from failures. "
                "Set demos.success_key to a label or to none.",
                stacklevel=1,
            )
            return {}

    successes = {}
    is_any_shaped = False
    for rewards, own_levels in zip(part_rewards, part_levels, strict=True):
        # Parts may use different rewards, as 0 and 1 beside -1 and 0. Each goes with those that have all of its values.
        alike = [levels for levels in distinct_levels if own_levels <= levels and len(levels) > 1]
        scheme = own_levels.union(*alike) if alike else all_levels
        bonuses = sum(level > 0 for level in scheme)
        penalties = sum(level < 0 for level in scheme)
        is_shaped = bonuses > 1 or penalties > 1
        is_any_shaped |= is_shaped
        for name, values in rewards.items():
            ends_without_penalty = bool(values[-1] >= 0)
            if is_shaped:
                successes[name] = bool(values.any())
            elif bonuses:
                successes[name] = bool((values > 0).any()) and ends_without_penalty
            else:  # as with -1 until the goal
                successes[name] = penalties > 0 and ends_without_penalty

    if is_any_shaped:
        warnings.warn(
            f"The '{key}' of {path} take {len(all_levels)} values from {min(all_levels):.3g} to {max(all_levels):.3g}, "
            "and do not tell successes from failures. Every episode with any reward counts as a demonstration. Set "
            "demos.success_reward to the reward of a success, or demos.success_key to a label or to none.",
            stacklevel=1,
        )
    return successes


def _levels(rewards: Rewards) -> frozenset[float]:
    return frozenset(np.unique(np.concatenate(list(rewards.values()))).tolist())


def _read_rewards(path: Path, episodes: dict[str, Signals], key: str) -> Rewards:
    """Return the rewards that are numbers, for each episode that has any."""
    rewards = {}
    has_gaps = False
    for name, signals in episodes.items():
        if key not in signals:
            continue
        stored = signals[key].ravel()
        if stored.dtype.kind == "f":
            values = stored[~np.isnan(stored)]
        else:
            values = np.array([value for value in _present_values(stored) if isinstance(value, int | float)], float)
        has_gaps |= len(values) < len(stored)
        if len(values):
            rewards[name] = values
    if has_gaps:
        warnings.warn(f"'{key}' of {path} has values that are missing, NaN or text. Those are not read.", stacklevel=1)
    return rewards
