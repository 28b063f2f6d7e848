"""A checkpoint that lacks statistics for a dataset, or the head that is asked for, gets them in a folder of links."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from vla_rl.config.schema import Config
from vla_rl.demos.dataset import Dataset
from vla_rl.errors import MissingStatistics, UserError
from vla_rl.files import new_folder
from vla_rl.policies.card import write_card
from vla_rl.policies.loading import FAMILIES, Checkpoint, find_family
from vla_rl.policies.source import STATISTICS_FILE

# Each has `missing_parts(source)` and `prepare(source, family, out, states, actions)`.
_PREPARERS = {
    "vla_rl.policies.openvla.loading": "vla_rl.policies.openvla.preparing",
    "vla_rl.policies.openpi.loading": "vla_rl.policies.openpi.preparing",
}


class Start:
    """Making one decides what is needed, and writes nothing."""

    def __init__(self, base: Checkpoint, config: Config, suite: str) -> None:
        self._base, self._config, self._suite = base, config, suite
        self._source = base.source(config.policy, suite, torch.device("meta"))
        named = self._source.options.family or ""
        self._family = named if ":" in named else find_family(self._source)
        home = _PREPARERS.get(FAMILIES.get(self._family, ""))
        self._preparer: ModuleType | None = import_module(home) if home else None
        self.untrained: tuple[str, ...] = self._preparer.missing_parts(self._source) if self._preparer else ()
        self.needed = self._is_needed()

    def _is_needed(self) -> bool:
        choice = self._config.sft.statistics
        if choice == "dataset" and not self._preparer:
            raise UserError(f"{self._family} has no statistics to replace. Unset sft.statistics.")
        if choice == "checkpoint" and self.untrained:
            raise UserError("A new L1 head needs the dataset's statistics. Unset sft.statistics.")
        if choice == "dataset" or self.untrained:
            return True
        try:
            self._base.outline(self._config.policy, self._suite)
        except MissingStatistics:
            if choice or self._config.policy.stats_key or not self._preparer:
                raise
            return True
        return False

    def write(self, out: Path, dataset: Dataset) -> Checkpoint:
        assert self._preparer
        torch.manual_seed(self._config.run.seed)
        with new_folder(out) as folder:
            states, actions = [one.states for one in dataset.recordings], [one.labels for one in dataset.recordings]
            key = self._preparer.prepare(self._source, self._family, folder, states, actions)
            card = self._base.card
            options = {name: it for name, it in card.policy.items() if name != "stats_key"} | {"stats_key": key}
            write_card(folder, card.model_copy(update={"policy": options, "suite": self._suite, "tasks": None}))
            for path in self._base.folder.resolve().iterdir():
                # Other loaders would take the old statistics for the right ones.
                outdated = path.name == STATISTICS_FILE or any(path.rglob(STATISTICS_FILE))
                if not (outdated or (folder / path.name).exists() or out.resolve().is_relative_to(path)):
                    (folder / path.name).symlink_to(path)
        return Checkpoint.find(out)
