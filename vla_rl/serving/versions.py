"""Finding what can be served: a checkpoint whose files are whole, and are known by their content."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from vla_rl.checkpoint.checksums import find_damage
from vla_rl.checkpoint.saves import find_damaged_saves, kept_saves, latest_save, warn_if_latest_is_gone
from vla_rl.errors import UserError
from vla_rl.model_files.checksums import Checksums, file_stamp
from vla_rl.policies.identity import checkpoint_checksums
from vla_rl.policies.loading import Checkpoint

_Stamps = dict[Path, tuple[int, ...]]  # by file: numbers that change when it is written or replaced


@dataclass(frozen=True)
class Version:
    """A checkpoint, as its files were when they were checked."""

    checkpoint: Checkpoint
    save: Path | None  # None for a checkpoint that was named itself, and not by its run
    checksums: Checksums
    stamps: _Stamps

    def is_unchanged(self) -> bool:
        """Tell without reading the files. Those that are no part of its identity, such as a log, may grow."""
        stamps = _stamp_files(self.checkpoint)
        if stamps.keys() != self.stamps.keys():
            return False
        relevant_names = {Path(name).name for name in self.checksums}
        return all(stamps[path] == self.stamps[path] for path in stamps if path.name in relevant_names)

    def differs_only_in_adapter_weights(self, other: "Version") -> bool:
        """Whether a policy that was loaded from `other` becomes this version by taking its adapter's tensors."""
        adapter = self.checkpoint.adapter
        other_adapter = other.checkpoint.adapter
        assert adapter and other_adapter
        return (
            self._base_checksums() == other._base_checksums()
            and adapter.card == other_adapter.card
            and adapter.scale == other_adapter.scale
            and adapter.weights.specs == other_adapter.weights.specs
        )

    def _base_checksums(self) -> Checksums:
        return {name: checksum for name, checksum in self.checksums.items() if not name.startswith("adapter/")}


def open_checkpoint(name: str) -> Version:
    """Open a folder or a hub name. Part of a save is checked against that save's checksums."""
    checkpoint = Checkpoint.find(name)
    stamps = _stamp_files(checkpoint)
    return Version(checkpoint, None, checkpoint_checksums(checkpoint), stamps)


def open_save(save: Path) -> Version:
    """Open a save's adapter with its base. Refuse a save that is damaged, or not yet copied in full."""
    checkpoint = Checkpoint.find(save / "adapter")
    stamps = _stamp_files(checkpoint)
    damage = find_damage(save)
    if damage:
        raise UserError(damage)
    if not (checkpoint.adapter and checkpoint.adapter.card.base):  # an older save has no checksums to show this
        raise UserError(f"{save / 'adapter'} is incomplete. Copy the whole save.")
    return Version(checkpoint, save, checkpoint_checksums(checkpoint), stamps)


def open_newest_whole_save(run: Path) -> Version:
    """Open a run's latest save. A damaged one gives way to the one before it, with a warning."""
    latest = latest_save(run)
    if latest is None:
        raise UserError(f"The run in {run} has no save yet.")
    warn_if_latest_is_gone(run)
    damaged = find_damaged_saves(run)
    if not damaged:
        return open_save(latest.resolve())
    whole = [save for save in kept_saves(run) if save not in damaged]
    damage, *_ = damaged.values()
    warnings.warn(f"{damage} Serving {whole[-1].name} instead.", stacklevel=1)
    return open_save(whole[-1].resolve())


def _stamp_files(checkpoint: Checkpoint) -> _Stamps:
    folders = [checkpoint.folder, checkpoint.adapter.folder] if checkpoint.adapter else [checkpoint.folder]
    stamps: _Stamps = {}
    for folder in folders:
        for path in folder.glob("*"):
            if path.is_file():
                stamps[path] = file_stamp(path)
    return stamps
