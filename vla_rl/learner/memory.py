"""Running out of memory costs speed, not the run: the micro-batch is halved, which leaves the gradient as it was."""

import warnings

import torch

from vla_rl.errors import UserError


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain `RuntimeError`, which only its message tells apart."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)


def halve_micro_batch(size: int) -> int:
    if size == 1:
        raise UserError(
            "Out of memory, even with learner.micro_batch=1. Try learner.activation_checkpointing=true, "
            "policy.dtype=bfloat16, learner.offload=true or more learner.ranks."
        )
    warnings.warn(f"Out of memory. Going on with learner.micro_batch={size // 2}.", stacklevel=1)
    return size // 2
