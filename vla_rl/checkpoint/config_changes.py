"""Which settings may change when a run resumes."""

from pathlib import Path

from vla_rl.config import schema
from vla_rl.config.options import OpenSection, Trait
from vla_rl.config.recipes import flatten
from vla_rl.config.schema import Config
from vla_rl.errors import UserError

# Keys that start with one of these say how long, where and how fast a run goes, and not what it learns.
_CHANGEABLE_PREFIXES = (
    "run.dir", "run.iterations", "run.save_every", "run.keep_", "run.patience", "run.remote", "run.device",
    "run.threads", "policy.allow_mismatch",
    "env.workers", "env.episodes_per_worker",
    "rollout.batch_size", "rollout.spill_gib", "rollout.actors", "rollout.sync", "rollout.bucket_mib",
    "learner.ranks", "learner.replicas", "learner.tensor_parallel", "learner.offload",
    "learner.micro_batch", "learner.activation_checkpointing", "learner.compile", "learner.reuse_vision",
    "cluster.", "faults.", "log.", "eval.",
)  # fmt: skip


def check_config_changes(run: Path | str, recorded: Config, config: Config) -> None:
    """Refuse to resume the run at a path or URL if `config` would make it learn something else than `recorded` did."""
    old_values = flatten(recorded)
    new_values = flatten(config)
    changeable_keys = _changeable_options()
    if old_values["policy.path"] and new_values["policy.path"]:
        changeable_keys.add("policy.path")  # the base may move, since saves record its fingerprint

    conflicts = []
    for key in new_values | old_values:
        if key in changeable_keys or key.startswith(_CHANGEABLE_PREFIXES):
            continue
        old_value = old_values.get(key)
        new_value = new_values.get(key)
        if old_value != new_value:
            conflicts.append(f"{key} was {old_value} and is now {new_value}")
    if conflicts:
        raise UserError(
            f"{run} holds a run with other settings: {'; '.join(conflicts)}. Restore them, or set another run.dir."
        )


def _changeable_options() -> set[str]:
    """Return the keys that a family, a simulator or an algorithm has marked as free to change."""
    sections: dict[str, type[OpenSection]] = {"policy": schema.Policy, "env": schema.Env, "algo": schema.Algo}
    keys = set()
    for name, section in sections.items():
        for key in section.keys_with(Trait.MAY_CHANGE):
            keys.add(f"{name}.{key}")
    return keys
