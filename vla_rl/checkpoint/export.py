"""Writing a trained policy in the forms that others load: `adapter/` and `merged/`."""

import shutil
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from vla_rl.checkpoint.merge import write_merged
from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.display import Silent
from vla_rl.model_files.card import BaseReference, ModelCard, write_card
from vla_rl.model_files.weights import EXPLORATION_FILE
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter, save_adapter

_EXPLORATION = "exploration."


class Exporter:
    def __init__(
        self,
        base: Checkpoint,
        policy: Policy,
        given: schema.Policy,
        lora: schema.Lora,
        suite: str,
        tasks: tuple[str, ...] | None,
    ) -> None:
        self._base, self._policy, self._lora = base, policy, lora
        self.fingerprint = base.fingerprint()
        local_keys = {"path", "dtype", *given.keys_with(Trait.LOCAL)}  # they describe this machine
        options = base.options(given, suite).model_dump(mode="json", exclude=local_keys, exclude_unset=True)
        self._card = ModelCard(
            policy=options
            | {"family": options.get("family") or base.family(given, suite).name, "stats_key": policy.stats_key},
            suite=suite,
            tasks=tasks,
        )

    def write(self, folder: Path, trained: dict[str, Tensor]) -> float:
        """`trained` maps the names of the policy's trainable parameters to their whole values. Returns the share of
        the change that the merged model lost to rounding."""
        adapter, name = folder / "adapter", self._base.name
        noise = {key.removeprefix(_EXPLORATION): t for key, t in trained.items() if key.startswith(_EXPLORATION)}
        network = {key: tensor for key, tensor in trained.items() if not key.startswith(_EXPLORATION)}
        save_adapter(adapter, self._policy, network, self._lora, name)
        if noise:
            save_file(noise, adapter / EXPLORATION_FILE)
        for file_name, source in self._policy.borrowed_files.items():
            shutil.copyfile(source, adapter / file_name)
        base = BaseReference.at(name, adapter, self.fingerprint)
        write_card(adapter, self._card.model_copy(update={"base": base}))
        return write_merged(Adapter(adapter), self._base.folder, folder / "merged", Silent())
