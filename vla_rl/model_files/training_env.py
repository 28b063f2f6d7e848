"""The `env.*` keys that a checkpoint was trained with: its perturbations, and those that are now otherwise."""

import warnings
from pathlib import Path
from typing import Any

from vla_rl.config import schema
from vla_rl.model_files.card import ModelCard
from vla_rl.sim.registry import (
    benchmark_names,
    episode_options,
    imports_code,
    option_keys,
    split_suites,
    without_renderer,
)


def stage_perturbations(suite: str, env: schema.Env) -> tuple[dict[str, Any], ...]:
    """Return what a stage of training adds to a card's `perturbations`."""
    perturbations = dict(episode_options(suite, env).get("perturb", {}))
    benchmarks = benchmark_names(suite)
    if benchmarks:
        perturbations["variants"] = ",".join(benchmarks)
    return (perturbations,) if perturbations.keys() - {"share"} else ()


def warn_of_other_training_env(card: ModelCard, suite: str, env: schema.Env) -> None:
    trained_on = split_suites(card.suite or "")
    if card.env is None or not any(_is_comparable(name, own) for name in trained_on for own in split_suites(suite)):
        return
    trained = without_renderer(card.env.options)
    if len(trained_on) > 1:  # some keys may be those of the other suites
        trained = {key: trained[key] for key in trained if key in option_keys(suite)}
    current = without_renderer(episode_options(suite, env))
    if card.tasks is not None:  # one that only imitated has met no step limit
        trained["max_steps"] = card.env.max_steps
        current["max_steps"] = env.max_steps
    for key in trained | current:
        if key != "perturb" and trained.get(key) != current.get(key):
            before = _describe_env_key(key, trained.get(key))
            now = _describe_env_key(key, current.get(key))
            warnings.warn(f"This checkpoint was trained with {before}, and is evaluated with {now}.", stacklevel=1)


def _is_comparable(trained_on: str, suite: str) -> bool:
    """A user's files may have been moved, and their environment renamed."""
    return Path(trained_on).name == Path(suite).name or (imports_code(trained_on) and imports_code(suite))


def _describe_env_key(key: str, value: object) -> str:
    return f"the default env.{key}" if value is None else f"env.{key}={value}"
