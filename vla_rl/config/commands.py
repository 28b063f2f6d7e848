"""The keys that each command reads. One recipe serves them all, but an override is meant for the command at hand."""

import warnings
from collections.abc import Collection

from vla_rl.config.extensions import FAMILIES
from vla_rl.config.options import BareModelOptions
from vla_rl.config.schema import Config, Demos, Offline
from vla_rl.errors import name_some

_RANKS = (
    "run.device", "run.threads", "cluster.", "faults.",
    "learner.ranks", "learner.replicas", "learner.tensor_parallel", "learner.offload",
)  # fmt: skip
_SUPERVISED = (
    *_RANKS, "run.seed", "policy.", "env.", "demos.", "sft.", "lora.", "tune.",
    "learner.beta2", "learner.weight_decay", "learner.max_grad_norm",
    "learner.micro_batch", "learner.activation_checkpointing", "learner.compile", "learner.reuse_",
)  # fmt: skip
_READ_PREFIXES = {
    "train": ("",),  # every key
    "eval": (*_RANKS, "policy.", "env.", "eval.", "rollout.batch_size"),
    "compare": ("env.", "faults.", "eval.videos", "eval.renderer", "eval.perturbed"),
    "publish": ("policy.",),
    "render": ("env.", "faults.", "demos.", "compact.cameras"),
    "serve": ("run.device", "run.threads", "policy.", "env."),
    "sft": (*_SUPERVISED, "compact.", "log.tensorboard", "log.wandb"),
    "train-reward": (*_SUPERVISED, "reward.model_frames"),
    "offline": (*_SUPERVISED, "offline."),
    "collect": (
        "run.seed", "run.device", "faults.", "policy.", "env.", "demos.", "compact.",
        "rollout.batch_size", "rollout.temperature", "rollout.top_k", "rollout.top_p",
    ),
}  # fmt: skip
# What a command has in place of a key that it does not read.
_REPLACEMENTS = {
    "eval": {
        "run.record": "eval.record",
        "policy.path": "its first argument",
        "run.seed": "eval.seeds",
        "rollout.episodes": "eval.episodes",
        "rollout.max_steps": "env.max_steps",
        "rollout.temperature": "eval.temperature",
        "rollout.top_k": "eval.top_k",
        "rollout.top_p": "eval.top_p",
    },
    "publish": {"policy.path": "its first argument"},
    "serve": {"policy.path": "its first argument", "rollout.temperature": "--temperature"},
    "sft": {"learner.lr": "sft.lr", "run.iterations": "sft.steps", "run.save_every": "sft.save_every"},
    "train-reward": {"learner.lr": "sft.lr", "run.iterations": "sft.steps"},
    "offline": {
        "learner.lr": "offline.lr",
        "learner.value_lr": "offline.value_lr",
        "run.iterations": "offline.steps",
        "run.save_every": "offline.save_every",
        "sft.lr": "offline.lr",
        "sft.steps": "offline.steps",
    },
    "collect": {"rollout.episodes": "demos.episodes"},
}
_PLAYING = ("env.tasks", "env.weights", "env.workers", "env.episodes_per_worker")
_RECORDING = ("demos.episodes", "demos.source", "demos.format", "demos.image_size", "demos.noise")
_READING = tuple(f"demos.{key}" for key in Demos.model_fields if f"demos.{key}" not in (*_RECORDING, "demos.keep"))
_IMITATING = ("sft.statistics", "sft.validation_share", "sft.validate_every", "sft.log_every", "sft.save_every")
# Keys that are not read, though the rest of their section is.
_EXCEPTIONS = {
    "train": tuple(f"offline.{key}" for key in Offline.model_fields),
    "eval": ("env.weights", "eval.every", "eval.validation_episodes"),
    "compare": ("env.tasks", "env.weights"),
    "serve": _PLAYING,
    "sft": (*_PLAYING, *_RECORDING),
    "train-reward": (*_PLAYING, *_RECORDING, "demos.keep", *_IMITATING),
    "offline": (*_PLAYING, *_RECORDING, "demos.keep", *_IMITATING),
    "collect": (*_READING, "env.weights", "compact.chunk", "compact.bins"),
}


def warn_of_unread_keys(command: str, keys: Collection[str], config: Config) -> None:
    replacements = _REPLACEMENTS.get(command, {})
    unread = {key for key in keys if key in replacements or not _is_read(command, key)}
    if unread:
        advice = [f" In place of {key}, it has {replacements[key]}." for key in sorted(unread & replacements.keys())]
        warnings.warn(f"`vla-rl {command}` does not read {name_some(unread)}.{''.join(advice)}", stacklevel=1)

    prefixes, condition = _unread_in_this_mode(command, config)
    unread_now = {key for key in keys if key.startswith(prefixes)} - unread
    if unread_now:
        warnings.warn(f"`vla-rl {command}` does not read {name_some(unread_now)} {condition}.", stacklevel=1)


def check_installed(command: str, config: Config) -> None:
    """Name a missing extra before the command downloads a checkpoint or reads a dataset."""
    if _is_read(command, "policy.quantization"):
        config.policy.check_installed()


def reads_key(command: str, key: str, config: Config) -> bool:
    """Whether a command reads a key, when it is run with this config."""
    unread_prefixes, _ = _unread_in_this_mode(command, config)
    return _is_read(command, key) and not key.startswith(unread_prefixes)


def may_imitate(config: Config) -> bool:
    """Whether a run may have to make its own starting policy. For a bare model's family, only the files can tell."""
    bare_families = [options.family_name for options in FAMILIES.built_in("options", BareModelOptions)]
    return config.policy.path is None or config.policy.family in bare_families


def _is_read(command: str, key: str) -> bool:
    return key.startswith(_READ_PREFIXES[command]) and key not in _EXCEPTIONS.get(command, ())


def _unread_in_this_mode(command: str, config: Config) -> tuple[tuple[str, ...], str]:
    """Return the prefixes of the keys that another setting leaves unread, and that setting in words."""
    if command == "collect" and config.demos.source == "expert":
        return ("policy.", "rollout."), "unless you set demos.source=policy"
    if command == "collect":
        return ("demos.noise",), "with demos.source=policy"
    if command == "sft" and config.policy.path:
        return ("compact.",), "with policy.path"
    if command == "sft":
        return ("lora.", "tune.", "sft.statistics"), "without policy.path"
    if command == "train" and config.policy.path:
        return ("compact.",) if may_imitate(config) else ("compact.", "demos.", "sft."), "with policy.path"
    return (), ""
