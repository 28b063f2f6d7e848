"""Which settings may change when a run resumes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from vla_rl.config import schema
from vla_rl.config.options import OpenSection, Trait
from vla_rl.config.recipes import flatten
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.model_files.card import ModelCard, read_card
from vla_rl.model_files.checksums import checksum, checksum_folder
from vla_rl.policies.loading import Checkpoint
from vla_rl.sim.protocol import Suite
from vla_rl.sim.registry import split_suites
from vla_rl.sim.units import units_coincide

# Keys that start with one of these say how long, where and how fast a run goes, and not what it learns.
_CHANGEABLE_PREFIXES = (
    "run.dir", "run.iterations", "run.save_every", "run.keep_", "run.patience", "run.remote", "run.device",
    "run.threads", "run.merge", "run.gpu_memory_gib", "run.record", "policy.allow_mismatch",
    "env.workers", "env.episodes_per_worker",
    "rollout.batch_size", "rollout.spill_", "rollout.actors", "rollout.sync", "rollout.bucket_mib",
    "learner.ranks", "learner.replicas", "learner.tensor_parallel", "learner.offload",
    "learner.micro_batch", "learner.activation_checkpointing", "learner.compile", "learner.reuse_",
    "cluster.", "faults.", "log.", "eval.", "offline.",
    "sft.validate_every", "sft.log_every", "sft.save_every",
)  # fmt: skip
_FILE_KEYS = (
    "env.suite", "env.wrapper", "env.perturb.paraphrases", "reward.function", "reward.model",
    "critic.path", "algo.name", "algo.loss", "policy.family",
)  # fmt: skip


def check_config_changes(run: Path | str, recorded: Config, config: Config, files_may_move: bool = False) -> None:
    """Refuse to resume the run at a path or URL if `config` would make it learn something else than `recorded` did.

    `files_may_move` is for a run that has recorded its files' checksums, so that a change of content is seen.
    """
    old_values = flatten(recorded)
    new_values = flatten(config)
    keys = find_conflicts(old_values, new_values, files_may_move)
    conflicts = [f"{key} was {old_values.get(key)} and is now {new_values.get(key)}" for key in keys]
    if conflicts:
        raise UserError(
            f"{run} holds a run with other settings: {'; '.join(conflicts)}. Restore them, or set another run.dir."
        )
    if recorded.run.keep_every and "keep_every" not in config.run.model_fields_set:
        raise UserError(
            f"{run} has run.keep_every={recorded.run.keep_every}. Give that again to keep those saves, or give "
            "run.keep_every=null to let them be removed."
        )


def decides_learning(key: str) -> bool:
    """An extension may also mark keys of its own as free to change: see `changeable_options`."""
    return not key.startswith(_CHANGEABLE_PREFIXES)


def find_conflicts(old_values: dict[str, Any], new_values: dict[str, Any], files_may_move: bool) -> list[str]:
    """Return the keys that differ, of those that decide what a run learns."""
    changeable_keys = changeable_options()
    if old_values.get("policy.path") and new_values.get("policy.path"):
        changeable_keys.add("policy.path")  # the base may move, since saves record its fingerprint

    conflicts = []
    for key in new_values | old_values:
        if key in changeable_keys or not decides_learning(key):
            continue
        old_value = old_values.get(key)
        new_value = new_values.get(key)
        has_moved = files_may_move and key in _FILE_KEYS and _has_moved(str(old_value), str(new_value))
        if old_value != new_value and not has_moved:
            conflicts.append(key)
    return conflicts


def keep_saved_keys(config: Config, save: Path | None) -> Config:
    """Take the `Trait.KEPT` keys from the save that a run goes on from, so that its base is read as when it began."""
    saved = _saved_card(save).policy
    kept = {key: saved[key] for key in schema.Policy.keys_with(Trait.KEPT) if saved.get(key) is not None}
    return config.changed("policy", **kept)


def keep_saved_units(config: Config, suite: Suite, tasks: list[int], base: Checkpoint, save: Path | None) -> Config:
    """Go on in the units that the run began in. Release 0.1.0 took every base to act in the unit range."""
    saved_units = _saved_card(save).action_units
    if saved_units is None or units_coincide(suite.robot):
        return config
    if saved_units == base.meta_model(config.policy, suite.statistics_name(tasks[0])).action_units:
        return config
    return config.changed("policy", action_units=saved_units)


def _saved_card(save: Path | None) -> ModelCard:
    """Return an empty card if there is no save, or if it is damaged, which resuming then finds."""
    with suppress(UserError):
        if save is not None:
            return read_card(save / "adapter")
    return ModelCard()


def _has_moved(old_value: str, new_value: str) -> bool:
    """Return whether two values such as `gym:folder/file.py:Name` differ only in where their file is."""
    old_suites = split_suites(old_value)
    new_suites = split_suites(new_value)
    if len(old_suites) == len(new_suites) > 1:
        return all(map(_has_moved, old_suites, new_suites))

    old_parts = old_value.split(":")
    new_parts = new_value.split(":")
    if len(old_parts) != len(new_parts):
        return False
    return all(old == new or _is_same_file(Path(old), Path(new)) for old, new in zip(old_parts, new_parts, strict=True))


def _is_same_file(old: Path, new: Path) -> bool:
    """A file or folder that is still at its old place must have been copied as it is."""
    if old.name != new.name or not new.exists():
        return False
    if not old.exists():
        return True
    if old.is_file() and new.is_file():
        return checksum(old) == checksum(new)
    return old.is_dir() and new.is_dir() and checksum_folder(old) == checksum_folder(new)


def changeable_options() -> set[str]:
    """Return the keys that a family, a simulator or an algorithm has marked as free to change."""
    sections: dict[str, type[OpenSection]] = {"policy": schema.Policy, "env": schema.Env, "algo": schema.Algo}
    keys = set()
    for name, section in sections.items():
        for key in section.keys_with(Trait.MAY_CHANGE):
            keys.add(f"{name}.{key}")
    return keys
