"""How training episodes are collected."""

from typing import Literal, Self

from pydantic import Field, model_validator

from vla_rl.config.fields import Location
from vla_rl.config.limits import MAX_BATCH, MAX_EPISODE_STEPS, MAX_EPISODES, MAX_RANKS
from vla_rl.config.parsing import Section


class Rollout(Section):
    episodes: int = Field(128, ge=1, le=MAX_EPISODES, description="Per iteration, over all ranks.")
    starts: Literal["drawn", "evaluation"] = Field(
        "drawn", description="`evaluation` trains on the test states, as the papers do."
    )
    max_steps: int | None = Field(
        None, ge=1, le=MAX_EPISODE_STEPS, description="A step limit for training episodes alone."
    )
    temperature: float = Field(1.0, gt=0, description="For acting and scoring in training.")
    top_k: int | None = Field(None, ge=1, description="Token policies: sample among the k likeliest bins.")
    top_p: float | None = Field(None, gt=0, le=1, description="And among the likeliest that together reach p.")
    batch_size: int = Field(16, ge=1, le=MAX_BATCH, description="Every inference batch is padded to this size.")
    keep_iterations: int = Field(
        1, ge=1, le=10_000, description="The learner samples this many of the last iterations."
    )
    spill_gib: float = Field(4.0, ge=0, description="A rank's buffer moves to memory-mapped files above this size.")
    spill_dir: Location | None = Field(
        None, description="The folder of those files, on each node. Default: the temporary folder, `$TMPDIR`."
    )
    actors: int = Field(
        0, ge=0, le=MAX_RANKS, description="Separate processes that collect, each with a device. 0: the ranks do."
    )
    staleness: int = Field(0, ge=0, le=100, description="How many updates the actors may lag by. 0 is synchronous.")
    sync: Literal["store", "broadcast"] = Field("store", description="Weights go by Ray's object store, or by gloo.")
    bucket_mib: float = Field(64.0, ge=1e-3, description="The most weights that are on their way at once.")

    @model_validator(mode="after")
    def _someone_overlaps(self) -> Self:
        if self.staleness and not self.actors:
            raise ValueError("collecting can overlap updating only in other processes. Set rollout.actors.")
        return self
