"""Merging an adapter into its base, tensor by tensor, into a new folder with the base's own layout."""

import shutil
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.display import Display, Silent
from vla_rl.errors import UserError
from vla_rl.files import new_folder
from vla_rl.model_files.card import read_card, write_card
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.model_files.weights import EXPLORATION_FILE, Weights
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import CONFIG_FILE, TENSOR_FILE, UPSTREAM_FOLDER, Adapter
from vla_rl.policies.registry import companion_patterns, open_weights
from vla_rl.policies.source import find_folder, has_model_config

# An adapter beside the base's shards is already merged into them, and would invite a second merge. A trainer's pickled
# optimizer state is large, and does not belong to the merged weights.
_NOT_COPIED = (UPSTREAM_FOLDER, CONFIG_FILE, TENSOR_FILE, "optimizer.pt")
_BLOCK_SIZE = 2**20  # values merged at a time, which keeps the temporaries in the processor's cache


def merge(
    adapter: str | Path, out: Path, base: str | None = None, force: bool = False, display: Display | None = None
) -> float:
    """Merge an adapter into `base`, or into the base that it names, and write the result to the new folder `out`.

    Return the fraction of the adapter's change that was lost by rounding to the base's dtype, by Frobenius norm.
    """
    lora_adapter = Adapter(find_folder(adapter))
    checkpoint = Checkpoint.find(base or lora_adapter.base(), lora_adapter.folder)
    base_folder = checkpoint.folder.resolve()

    from_other_trainer = lora_adapter.card.base is None
    if from_other_trainer and _ships_with(lora_adapter, base_folder) and not force:
        raise UserError(
            f"{lora_adapter.folder} came with the weights in {base_folder}, and OpenVLA's trainers save those already "
            "merged. Name the original base with --base, or pass --force if these weights do not include the adapter."
        )
    if out.resolve().is_relative_to(base_folder):
        raise UserError(f"{out} is inside the base checkpoint, which is never changed. Name a folder outside it.")

    with new_folder(out) as scratch:
        return write_merged(lora_adapter, base_folder, scratch, display or Silent())


def write_merged(adapter: Adapter, base: Path, out: Path, display: Display) -> float:
    """Write the merged checkpoint into `out`, with no checks. Return the rounding loss, as `merge` does."""
    weights = open_weights(base)
    merger = _TensorMerger(adapter, weights, display)
    _copy_files(base, out, skip={file.path for file in weights.files})
    edits = {name: partial(merger.merge_tensor, name) for name in merger.changed_names}
    weights.copy(base, out, edits)
    if adapter.home != base.resolve():
        _copy_companion_files(adapter.home, out)

    base_card = read_card(base)
    card = adapter.card if adapter.card.base else base_card
    merged_adapters = (*base_card.merged, adapter.weights.fingerprint())
    write_card(out, card.model_copy(update={"base": None, "merged": merged_adapters}))
    return merger.rounding_loss()


def _ships_with(adapter: Adapter, base: Path) -> bool:
    """Return whether this adapter, or a copy of it, lies beside the base's weights."""
    shipped_fingerprints = set()
    for path in (base / TENSOR_FILE, base / UPSTREAM_FOLDER / TENSOR_FILE):
        if path.is_file():
            shipped_fingerprints.add(Weights([SafetensorsFile(path)]).fingerprint())
    is_inside_base = adapter.folder.resolve().parent == base
    return is_inside_base or adapter.weights.fingerprint() in shipped_fingerprints


def _copy_files(source: Path, out: Path, skip: Collection[Path]) -> None:
    """Copy a folder's contents without permissions or links: it may be read-only, or link into the hub's cache."""
    out.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name.startswith(".") or path.name in _NOT_COPIED or path in skip:
            continue
        if out.is_relative_to(path.resolve()):  # the copy would contain itself
            continue
        if path.is_dir():
            _copy_files(path, out / path.name, skip)
        else:
            shutil.copyfile(path, out / path.name)


def _copy_companion_files(source: Path, out: Path) -> None:
    """Copy the files that were trained with the adapter, such as action heads. They replace the base's."""
    patterns = [EXPLORATION_FILE, *companion_patterns(source)]
    if has_model_config(source):
        patterns.append("config.json")
    for pattern in patterns:
        companions = list(source.glob(pattern))
        if not companions:
            continue
        for outdated in out.glob(pattern):
            outdated.unlink()
        for path in companions:
            shutil.copyfile(path, out / path.name)


class _TensorMerger:
    """Merges tensors in float32, and measures what is lost by storing the results in the base's dtype."""

    def __init__(self, adapter: Adapter, base: Weights, display: Display) -> None:
        self._adapter = adapter
        self._base = base
        self._display = display
        self.changed_names = {f"{module}.weight" for module in adapter.modules} | adapter.full_tensor_keys.keys()
        self._merged_count = 0
        self._squared_change = 0.0
        self._squared_rounding_error = 0.0

    def merge_tensor(self, name: str) -> Tensor:
        """Return the base's tensor `name` with the adapter applied, in the dtype that the base stores it in."""
        adapter = self._adapter
        original = self._base.read(name)
        before_lora = adapter.read_full_tensor(name) if name in adapter.full_tensor_keys else original
        module = name.removesuffix(".weight")
        lora = adapter.read_lora(module) if module in adapter.modules else None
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
                exact.addmm_(lora.lora_b.flatten(1)[block], lora.lora_a.flatten(1), alpha=adapter.scale)
            merged_rows[block] = exact
            self._squared_rounding_error += _squared_distance(exact, merged_rows[block])
            self._squared_change += _squared_distance(exact, original_rows[block])

        self._merged_count += 1
        self._display.progress("Merging", self._merged_count, len(self.changed_names))
        return merged

    def rounding_loss(self) -> float:
        """Return the norm of the rounding errors so far, as a fraction of the norm of the adapter's change."""
        if self._squared_change == 0:
            return 0.0
        return (self._squared_rounding_error / self._squared_change) ** 0.5


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), -1)


def _squared_distance(exact: Tensor, other: Tensor) -> float:
    difference = other.to(torch.float32, copy=True).sub_(exact).view(-1)
    return difference.dot(difference).item()
