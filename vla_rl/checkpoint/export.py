"""Writing a trained policy in the forms that others load: `adapter/` and `merged/`."""

import os
from pathlib import Path

from torch import Tensor

from vla_rl.checkpoint.merge import write_merged
from vla_rl.config.schema import Config
from vla_rl.display import Silent
from vla_rl.policies.base import Policy
from vla_rl.policies.card import Base, Card, write_card
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora import Adapter, save_adapter


class Exporter:
    def __init__(
        self, base: Checkpoint, policy: Policy, config: Config, suite: str, tasks: tuple[str, ...] | None
    ) -> None:
        self._base, self._policy, self._lora = base, policy, config.lora
        self.fingerprint = base.fingerprint()
        options = base.options(config.policy, suite).model_dump(exclude={"path", "dtype"}, exclude_unset=True)
        self._card = Card(
            policy=options | {"family": policy.family, "stats_key": policy.stats_key}, suite=suite, tasks=tasks
        )

    def write(self, folder: Path, trained: dict[str, Tensor]) -> None:
        """`trained` maps the names of the policy's trainable parameters to their whole values."""
        adapter, name = folder / "adapter", self._base.name
        save_adapter(adapter, self._policy, trained, self._lora.rank, self._lora.alpha or self._lora.rank, name)
        relative = os.path.relpath(name, adapter.resolve()) if Path(name).is_absolute() else None
        base = Base(path=name, relative=relative, fingerprint=self.fingerprint)
        write_card(adapter, self._card.model_copy(update={"base": base}))
        write_merged(Adapter(adapter), self._base.folder, folder / "merged", Silent())
