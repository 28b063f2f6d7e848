"""The part of a recipe that evaluating and comparing read."""

from dataclasses import dataclass
from typing import Self

from vla_rl.config import schema
from vla_rl.sim.pool.base import PoolSettings


@dataclass(frozen=True)
class EvalSettings:
    eval: schema.Eval
    policy: schema.Policy
    env: schema.Env
    pool: PoolSettings
    batch_size: int
    device: str

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(
            eval=config.eval,
            policy=config.policy,
            env=config.evaluation_env,
            pool=PoolSettings.from_config(config),
            batch_size=config.rollout.batch_size,
            device=config.run.device,
        )
