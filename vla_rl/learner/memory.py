"""Running out of memory costs speed, not the run: the micro-batch is halved, which leaves the gradient as it was."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from vla_rl.errors import OutOfMemory, UserError
from vla_rl.ranks import release_memory

T = TypeVar("T")


def halved(size: int) -> int:
    if size == 1:
        raise UserError(
            "Out of memory, even with learner.micro_batch=1. Try learner.activation_checkpointing=true, "
            "policy.dtype=bfloat16, learner.offload=true or more learner.ranks."
        )
    warnings.warn(f"Out of memory. Going on with learner.micro_batch={size // 2}.", stacklevel=1)
    return size // 2


class MicroBatch:
    def __init__(self, size: int, sharded: bool) -> None:
        self.size, self._sharded = size, sharded

    def fit(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` until it fits. FSDP cannot repeat a broken pass, so there the ranks must start afresh."""
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate" not in str(error):
                    raise
                if self._sharded:
                    raise OutOfMemory(str(error)) from None
            release_memory()  # only here has the traceback let go of the activations
            self.size = halved(self.size)
