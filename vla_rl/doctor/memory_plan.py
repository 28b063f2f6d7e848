"""What a recipe needs of a device, and the nearest settings that fit a given card."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vla_rl.config.schema import Config
from vla_rl.learner.memory_estimate import CUDA_OVERHEAD, MemoryModel, reserved_while_updating

_FILLED_SHARE = 0.95  # of a card, at most: the allocator's spare blocks are not in the estimate


class Need(NamedTuple):
    """Bytes on one device, with all that is on it."""

    updating: float
    acting: float
    recomputed_share: float

    @property
    def peak(self) -> float:
        return max(self.updating, self.acting)


@dataclass(frozen=True)
class Planner:
    model: MemoryModel
    memory: float  # of the device
    scenes_bytes: float | None  # on a GPU; None for a CPU

    def need(self, config: Config) -> Need:
        share = self.model.recomputed_share(config.learner, self.memory, self._reserved(config))
        return Need(self._updating(config, share), self._acting(config), share)

    def fit(self, config: Config) -> Config | None:
        """Change as little as will make a recipe fit. Nothing that is changed here changes what it learns."""
        if self._fits(self.need(config).peak):
            return config
        config = config.changed("learner", activation_checkpointing="auto")
        for offload in sorted({config.learner.offload, True}):
            fitted = self._fit_batches(config.changed("learner", offload=offload))
            if fitted:
                return fitted
        return None

    def least(self, config: Config) -> float:
        """Return the bytes that the smallest batches need, with or without offloading."""
        smallest = config.changed("learner", micro_batch=1).changed("rollout", batch_size=1)
        variants = [smallest.changed("learner", offload=offload) for offload in (False, True)]
        return min(max(self._updating(variant, 1.0), self._acting(variant)) for variant in variants)

    def _fits(self, size: float) -> bool:
        return size <= _FILLED_SHARE * self.memory

    def _fit_batches(self, config: Config) -> Config | None:
        def updating_fits(size: int) -> bool:
            return self._fits(self._updating(config.changed("learner", micro_batch=size), 1.0))

        def acting_fits(size: int) -> bool:
            return self._fits(self._acting(config.changed("rollout", batch_size=size)))

        if not (updating_fits(1) and acting_fits(1)):
            return None
        micro_batch = next(filter(updating_fits, _halvings(config.learner.micro_batch)))
        batch_size = next(filter(acting_fits, _halvings(config.rollout.batch_size)))
        if config.learner.micro_batch == config.rollout.batch_size:  # kept equal, they may spare the rescoring
            micro_batch = batch_size = min(micro_batch, batch_size)
        return config.changed("learner", micro_batch=micro_batch).changed("rollout", batch_size=batch_size)

    def _reserved(self, config: Config) -> float:
        return 0 if self.scenes_bytes is None else reserved_while_updating(config, self.scenes_bytes)

    def _updating(self, config: Config, recomputed_share: float) -> float:
        return self.model.updating(config.learner, recomputed_share) + self._reserved(config)

    def _acting(self, config: Config) -> float:
        reserved = 0 if self.scenes_bytes is None else CUDA_OVERHEAD + self.scenes_bytes
        return self.model.acting(config.learner, config.rollout) + reserved


def _halvings(size: int) -> Iterator[int]:
    while size:
        yield size
        size //= 2
