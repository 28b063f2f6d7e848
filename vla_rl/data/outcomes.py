"""Which of a dataset's episodes succeeded: by their labels, or else by rewards that can mean only one thing."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl.config import schema
from vla_rl.data.values import as_rows
from vla_rl.errors import UserError

LABEL_KEYS = ("next.success", "is_success", "success", "successful", "next.is_success")
REWARD_KEYS = ("rewards", "next.reward", "reward")
_LABEL_WORDS = {"true": True, "false": False}

Signals = dict[str, np.ndarray]  # an episode's labels and rewards by key, each one value or one for each step


class Outcomes(NamedTuple):
    successes: list[bool]
    choices: tuple[str, ...]  # what told them apart, in words. Empty if nothing did, so that all count as successes.


def signal_keys(settings: schema.Demos) -> tuple[str, ...]:
    """Return the keys that a reader should look for."""
    if settings.success_key == "none":
        return ()
    if settings.success_key:
        return (settings.success_key,)
    return REWARD_KEYS if settings.success_reward is not None else (*LABEL_KEYS, *REWARD_KEYS)


def find_outcomes(path: Path, episodes: dict[str, Signals], settings: schema.Demos) -> Outcomes:
    """`episodes` are those of one file or dataset, by their names. Each has the `signal_keys` that it stores."""
    found_keys = [key for key in signal_keys(settings) if any(key in signals for signals in episodes.values())]
    if not found_keys:
        _check_nothing_was_named(path, episodes, settings)
        return Outcomes([True] * len(episodes), ())

    reward_keys = [key for key in found_keys if key in REWARD_KEYS or settings.success_reward is not None]
    label_keys = [key for key in found_keys if key not in reward_keys]
    successes = {name: _read_labels(name, signals, label_keys) for name, signals in episodes.items()}
    used_keys = label_keys
    if reward_keys and None in successes.values():
        reward_key = reward_keys[0]
        used_keys = [*label_keys, reward_key]
        for name, success in _judge_rewards(path, episodes, reward_key, settings.success_reward).items():
            if successes[name] is None:
                successes[name] = success

    for name, outcome in successes.items():
        if outcome is None:
            raise UserError(
                f"{name} has no '{used_keys[0]}', and other episodes have. Add it, or set demos.success_key=none to "
                "take every episode as a success."
            )
    return Outcomes([bool(success) for success in successes.values()], (f"success by {' and '.join(used_keys)}",))


def _check_nothing_was_named(path: Path, episodes: dict[str, Signals], settings: schema.Demos) -> None:
    if not episodes or settings.success_key == "none":
        return
    if settings.success_key:
        raise UserError(f"{path} has no '{settings.success_key}'. Check demos.success_key.")
    if settings.success_reward is not None:
        raise UserError(f"{path} has no rewards for demos.success_reward. Name them in demos.success_key.")


def _read_labels(name: str, signals: Signals, keys: list[str]) -> bool | None:
    """Return what an episode's labels say, or None if it has none."""
    labels = {key: _is_ever_true(signals[key], f"'{key}' of {name}") for key in keys if key in signals}
    if len(set(labels.values())) > 1:
        raise UserError(f"The labels of {name} disagree: {labels}. Name the right one in demos.success_key.")
    return next(iter(labels.values()), None)


def _is_ever_true(label: np.ndarray, name: str) -> bool:
    values = set()
    for stored_value in label.ravel().tolist():
        value = stored_value.decode() if isinstance(stored_value, bytes) else stored_value
        value = _LABEL_WORDS.get(value.lower(), value) if isinstance(value, str) else value
        if value not in (False, True):
            raise UserError(
                f"{name} holds {value!r:.40}, and should be true or false. Mend it, name another in "
                "demos.success_key, or give the value that counts as success in demos.success_reward."
            )
        values.add(value)
    return True in values


def _judge_rewards(path: Path, episodes: dict[str, Signals], key: str, threshold: float | None) -> dict[str, bool]:
    """Return whether each episode that has rewards succeeded. What a reward of 0 means depends on the other rewards."""
    rewards = {}
    for name, signals in episodes.items():
        if key in signals:
            rewards[name] = as_rows(np.atleast_1d(signals[key]), f"'{key}' of {name}").ravel()
    if threshold is not None:  # compared in the stored precision, in which 0.9 is not quite 0.9
        return {name: bool((values >= values.dtype.type(threshold)).any()) for name, values in rewards.items()}

    levels = np.unique(np.concatenate(list(rewards.values())))
    bonuses = np.count_nonzero(levels > 0)
    penalties = np.count_nonzero(levels < 0)
    if bonuses > 1 or penalties > 1:
        warnings.warn(
            f"The '{key}' of {path} take {len(levels)} values from {levels[0]:.3g} to {levels[-1]:.3g}, and do not "
            "tell successes from failures. Every episode with any reward counts as a demonstration. Set "
            "demos.success_reward to the reward of a success, or demos.success_key to a label or to none.",
            stacklevel=1,
        )
        return {name: bool(values.any()) for name, values in rewards.items()}

    successes = {}
    for name, values in rewards.items():
        ends_in_penalty = (values[-1:] < 0).any()
        # Where there are only penalties, as with -1 until the goal, it is a success to end without one.
        reached_goal = (values > 0).any() if bonuses else penalties > 0
        successes[name] = bool(reached_goal and not ends_in_penalty)
    return successes
