"""The keys that each command reads. One recipe serves them all, but an override is meant for the command at hand."""

import warnings
from collections.abc import Iterable

from vla_rl.errors import name_some

_RANKS = (
    "run.device", "run.threads", "cluster.", "faults.",
    "learner.ranks", "learner.replicas", "learner.tensor_parallel", "learner.offload",
)  # fmt: skip
_SUPERVISED = (
    *_RANKS, "run.seed", "policy.", "env.", "demos.", "sft.", "lora.", "tune.",
    "learner.beta2", "learner.weight_decay", "learner.max_grad_norm",
    "learner.micro_batch", "learner.activation_checkpointing", "learner.compile",
)  # fmt: skip
_READ_PREFIXES = {
    "eval": (*_RANKS, "policy.", "env.", "eval.", "rollout.batch_size"),
    "compare": ("env.", "faults.", "eval.videos"),
    "serve": ("run.device", "run.threads", "policy.", "env."),
    "sft": (*_SUPERVISED, "compact."),
    "train-reward": (*_SUPERVISED, "reward.model_frames"),
    "collect": (
        "run.seed", "run.device", "faults.", "policy.", "env.", "demos.", "compact.",
        "rollout.batch_size", "rollout.temperature", "rollout.top_k", "rollout.top_p",
    ),
}  # fmt: skip
# What a command has in place of a key that it does not read.
_REPLACEMENTS = {
    "eval": {
        "policy.path": "its first argument",
        "run.seed": "eval.seeds",
        "rollout.episodes": "eval.episodes",
        "rollout.max_steps": "env.max_steps",
        "rollout.temperature": "eval.temperature",
        "rollout.top_k": "eval.top_k",
        "rollout.top_p": "eval.top_p",
    },
    "serve": {"policy.path": "its first argument"},
    "sft": {"learner.lr": "sft.lr", "run.iterations": "sft.steps"},
    "train-reward": {"learner.lr": "sft.lr", "run.iterations": "sft.steps"},
    "collect": {"rollout.episodes": "demos.episodes"},
}


def warn_of_unread_keys(command: str, keys: Iterable[str]) -> None:
    replacements = _REPLACEMENTS.get(command, {})
    unread = {key for key in keys if key in replacements or not key.startswith(_READ_PREFIXES[command])}
    if unread:
        advice = [f" In place of {key}, it has {replacements[key]}." for key in sorted(unread & replacements.keys())]
        warnings.warn(f"`vla-rl {command}` does not read {name_some(unread)}.{''.join(advice)}", stacklevel=1)
