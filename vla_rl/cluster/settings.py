"""Which processes a command needs, and where they may run."""

from dataclasses import dataclass
from typing import Self

from vla_rl.config import schema


@dataclass(frozen=True)
class ClusterSettings:
    ranks: int
    actors: int
    workers: int  # simulator processes for each rank, or for each actor
    offload: bool
    device: str
    threads: int | None
    cluster: schema.Cluster
    faults: schema.Faults

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(
            ranks=config.learner.ranks,
            actors=config.rollout.actors,
            workers=config.env.workers,
            offload=config.learner.offload,
            device=config.run.device,
            threads=config.run.threads,
            cluster=config.cluster,
            faults=config.faults,
        )
