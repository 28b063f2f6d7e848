"""Running out of memory costs speed, not the run: neither remedy here changes the gradient."""

import warnings

import torch

from vla_rl.config.schema import Config
from vla_rl.errors import UserError


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain `RuntimeError`, which only its message tells apart."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)


def warn_of_recomputing() -> None:
    warnings.warn("Out of memory. Going on with learner.activation_checkpointing=true.", stacklevel=1)


def with_less_memory(config: Config) -> Config:
    """Return the settings with which sharded ranks start afresh."""
    if config.learner.activation_checkpointing == "auto":
        warn_of_recomputing()
        return config.changed("learner", activation_checkpointing=True)
    return config.changed("learner", micro_batch=halve_micro_batch(config.learner.micro_batch))


def halve_micro_batch(size: int) -> int:
    if size == 1:
        raise UserError(
            "Out of memory, even with learner.micro_batch=1. Try learner.activation_checkpointing=true, "
            "policy.dtype=bfloat16, policy.quantization=int8, learner.offload=true or more learner.ranks."
        )
    warnings.warn(f"Out of memory. Going on with learner.micro_batch={size // 2}.", stacklevel=1)
    return size // 2
