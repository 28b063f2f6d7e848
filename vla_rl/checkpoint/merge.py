"""Merging an adapter into its base, tensor by tensor, into a new folder with the base's own layout."""

import os
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.checkpoint.merge_files import copy_base_files, copy_companion_files
from vla_rl.display import Display, Silent
from vla_rl.errors import BaseChanged, UserError, name_some
from vla_rl.folders import new_folder
from vla_rl.model_files.card import write_card
from vla_rl.model_files.tensor_files import SafetensorsFile, is_present
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.model_files.weights import MODULE_FILES, Weights
from vla_rl.policies.loading import Checkpoint, read_model_card
from vla_rl.policies.lora.adapter import Adapter
from vla_rl.policies.registry import extra_weight_files, mark_merged, open_weights
from vla_rl.policies.source import find_folder

_BLOCK_SIZE = 2**20  # values merged at a time, which keeps the temporaries in the processor's cache
_NOTABLE_ROUNDING_LOSS = 0.01


def merge(
    adapter: str | Path, out: Path, base: str | None = None, force: bool = False, display: Display | None = None
) -> float:
    """Merge an adapter into `base`, or into the base that it names, and write the result to the new folder `out`.

    Return the fraction of the adapter's change that was lost by rounding to the base's dtype, by Frobenius norm.
    """
    lora_adapter = Adapter(find_folder(adapter))
    base_folder = Checkpoint.base_of(lora_adapter, str(base) if base else None).folder

    if Path(os.path.realpath(out)).is_relative_to(base_folder):
        raise UserError(f"{out} is inside the base checkpoint, which is never changed. Name a folder outside it.")

    with new_folder(out) as scratch:
        check_mergeable(lora_adapter, base_folder, force)
        return write_merged(lora_adapter, base_folder, scratch, display or Silent())


def check_mergeable(adapter: Adapter, base: Path, force: bool = False) -> None:
    if adapter.came_with(base) and not force:
        raise UserError(
            f"{adapter.folder} came with the weights in {base}, and OpenVLA's trainers save those already merged. "
            "Give `vla-rl merge` the original base with --base, or --force if these weights do not include the adapter."
        )
    _check_copied_weights(adapter, base)


def write_merged(adapter: Adapter, base: Path, out: Path, display: Display) -> float:
    """Write the merged checkpoint into `out`, with no checks. Return the rounding loss, as `merge` does."""
    weights = open_weights(base)
    merger = _TensorMerger(adapter, weights, display)
    copy_base_files(base, out, weights)
    edits = {name: partial(merger.merge_tensor, name) for name in merger.changes}
    weights.copy(base, out, edits)
    if adapter.home != base.resolve():
        copy_companion_files(adapter.home, out)
    mark_merged(out)

    base_card = read_model_card(base)
    card = adapter.card if adapter.card.base else base_card
    merged_adapters = (*base_card.merged, adapter.fingerprint())
    write_card(out, card.model_copy(update={"base": None, "merged": merged_adapters}))
    return merger.rounding_loss()


def require_unchanged_base(base_files: WatchedFiles, base: Path) -> None:
    """Refuse to merge into a base that is no longer the one that was trained on."""
    changed = base_files.changed()
    if changed:
        raise BaseChanged(
            f"{name_some(changed)} in {base} was changed or removed during training. The adapter is saved, but not "
            "merged. Restore the base, and then resume or merge."
        )


def report_rounding_loss(rounding_loss: float, display: Display) -> None:
    if rounding_loss > _NOTABLE_ROUNDING_LOSS:
        display.say(f"Saved. Rounding cost the merged model {rounding_loss:.0%} of the change; the adapter has it all.")


def _check_copied_weights(adapter: Adapter, base: Path) -> None:
    """Refuse NaN in the tensors that a merge only copies. Those that it changes are checked as they are read."""
    base_weights = open_weights(base)
    base_weights.check_values(base_weights.specs.keys() - adapter.changes(base_weights).keys())
    companions = extra_weight_files(adapter.home)
    for name in MODULE_FILES.values():
        if is_present(adapter.home / name):
            companions.append(SafetensorsFile(adapter.home / name))
    companion_weights = Weights(companions)
    companion_weights.check_values(companion_weights.specs)


class _TensorMerger:
    """Merges tensors in float32, and measures what is lost by storing the results in the base's dtype."""

    def __init__(self, adapter: Adapter, base: Weights, display: Display) -> None:
        self._adapter = adapter
        self._base = base
        self._display = display
        self.changes = adapter.changes(base)
        self._merged_count = 0
        self._squared_change = 0.0
        self._squared_rounding_error = 0.0

    def merge_tensor(self, name: str) -> Tensor:
        """Return the base's tensor `name` with the adapter applied, in the dtype that the base stores it in."""
        change = self.changes[name]
        original = self._base.read(name)
        before_lora = change.apply_all_but_plain_lora(lambda: original)
        lora = change.read_lora() if change.has_plain_lora else None
        merged = torch.empty(original.shape, dtype=self._base.specs[name].dtype)

        original_rows = _as_matrix(original)
        before_lora_rows = _as_matrix(before_lora)
        merged_rows = _as_matrix(merged)
        row_count, row_size = original_rows.shape
        rows_per_block = max(1, _BLOCK_SIZE // row_size)
        for first_row in range(0, row_count, rows_per_block):
            block = slice(first_row, first_row + rows_per_block)
            exact = before_lora_rows[block].to(torch.float32, copy=True)
            if lora is not None:
                exact.addmm_(lora.lora_b.flatten(1)[block], lora.lora_a.flatten(1), alpha=change.scale)
            merged_rows[block] = exact
            self._squared_rounding_error += _squared_distance(exact, merged_rows[block])
            self._squared_change += _squared_distance(exact, original_rows[block])

        self._adapter.check_result(name, merged)
        self._merged_count += 1
        self._display.progress("Merging", self._merged_count, len(self.changes))
        return merged

    def rounding_loss(self) -> float:
        """Return the norm of the rounding errors so far, as a fraction of the norm of the adapter's change."""
        if self._squared_change == 0:
            return 0.0
        return (self._squared_rounding_error / self._squared_change) ** 0.5


def _as_matrix(tensor: Tensor) -> Tensor:
    rows = torch.atleast_1d(tensor)
    return rows.reshape(len(rows), -1)


def _squared_distance(exact: Tensor, other: Tensor) -> float:
    difference = other.to(torch.float32, copy=True).sub_(exact).view(-1)
    return difference.dot(difference).item()
