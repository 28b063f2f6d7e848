"""The optimizer, and how the model is spread over ranks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from vla_rl.config.limits import MAX_RANKS, MAX_TRAINING_BATCH
from vla_rl.config.parsing import Section


def _read_recomputation(given: Any, read: ValidatorFunctionWrapHandler) -> Any:
    try:
        return read(given)
    except ValidationError:  # it has a line for each member of the union
        raise ValueError(f"it should be true, false, auto or a share from 0 to 1, not '{given}'.") from None


Recomputation = Annotated[
    bool | Literal["auto"] | Annotated[float, Field(ge=0, le=1)], WrapValidator(_read_recomputation)
]


class Learner(Section):
    ranks: int = Field(1, ge=1, le=MAX_RANKS, description="More than one shards the policy with FSDP2, on Ray.")
    replicas: int = Field(
        1, ge=1, le=MAX_RANKS, description="Hybrid sharding: groups of ranks that each hold the whole policy."
    )
    tensor_parallel: int = Field(1, ge=1, le=MAX_RANKS, description="Ranks that split each large layer between them.")
    offload: bool = Field(False, description="Keep weights, gradients and Adam's state in host memory.")
    lr: float = Field(1e-4, gt=0, description="The policy's learning rate (AdamW).")
    value_lr: float = Field(1e-3, gt=0, description="The value head's learning rate.")
    warmup_steps: int = Field(0, ge=0, description="Each learning rate rises linearly over its first steps.")
    schedule: Literal["constant", "cosine"] = Field("constant", description="Of the rates, over `run.iterations`.")
    final_lr_ratio: float = Field(0.1, ge=0, le=1, description="Where the cosine ends, as a share of each rate.")
    beta2: float = Field(0.999, gt=0, lt=1, description="AdamW's decay of the second moment.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    epochs: int = Field(2, ge=1, le=1000, description="Passes over the buffer per iteration.")
    minibatches: int = Field(4, ge=1, le=10**6, description="Optimizer steps per pass.")
    chunk_share: float = Field(
        1.0, gt=0, le=1, description="Train on this share of each minibatch, drawn by the size of the advantage."
    )
    micro_batch: int = Field(
        64, ge=1, le=MAX_TRAINING_BATCH, description="Chunks per forward pass on a rank. Sets memory, not the gradient."
    )
    activation_checkpointing: Recomputation = Field(
        False, description="Recompute blocks in the backward pass: all, a share such as 0.5, or `auto`: as needed."
    )
    reuse_vision: bool = Field(
        False, description="Store the output of the network's frozen first part, so that training does not run it."
    )
    reuse_gib: float = Field(8.0, ge=0, description="A rank's host memory for that. The other rows are computed again.")
    compile: bool = Field(False, description="Run each block through `torch.compile`.")

    @model_validator(mode="after")
    def _ranks_divide(self) -> Self:
        if self.ranks % (self.replicas * self.tensor_parallel):
            raise ValueError(
                f"ranks ({self.ranks}) should be a multiple of replicas ({self.replicas}) "
                f"times tensor_parallel ({self.tensor_parallel})."
            )
        return self
