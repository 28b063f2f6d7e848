"""Folding an adapter into its base, tensor by tensor, into a new folder with the base's own layout."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.display import Display, Silent
from vla_rl.errors import UserError
from vla_rl.files import new_folder
from vla_rl.policies.card import read_card, write_card
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora import Adapter
from vla_rl.policies.source import find_folder
from vla_rl.policies.weights import Weights, as_bytes

# An adapter beside the shards is already in them, and would invite a second merge.
_NOT_COPIED = ("lora_adapter", "adapter_config.json", "adapter_model.safetensors")


def merge(
    adapter: str | Path, out: Path, base: str | None = None, force: bool = False, display: Display | None = None
) -> float:
    """Returns the share of the adapter's effect that rounding to the base's dtype lost, by Frobenius norm."""
    found = Adapter(find_folder(adapter))
    checkpoint = Checkpoint.find(base, found.folder) if base else Checkpoint.find(found.folder)
    folder = checkpoint.folder.resolve()
    if not found.card.base and folder in (found.folder.resolve(), found.folder.resolve().parent) and not force:
        raise UserError(
            f"{found.folder} lies beside the weights in {folder}, and OpenVLA's trainers save those already merged. "
            "Name the original base with --base, or pass --force if these weights do not include the adapter."
        )
    if out.resolve().is_relative_to(folder):
        raise UserError(f"{out} is inside the base checkpoint, which is never changed. Name a folder outside it.")
    with new_folder(out) as partial:
        return write_merged(found, folder, partial, display or Silent())


def write_merged(adapter: Adapter, base: Path, out: Path, display: Display) -> float:
    weights, rounding = Weights.of_model(base), _Rounding()
    changed = sorted({f"{module}.weight" for module in adapter.modules} | adapter.replaced.keys())
    _copy_files(base, out)
    for done, name in enumerate(changed):
        display.progress("Merging", done, len(changed))
        entry = weights.stored[name]
        merged = adapter.weights.read(adapter.replaced[name]) if name in adapter.replaced else weights.read(name)
        if (module := name.removesuffix(".weight")) in adapter.modules:
            down, up = adapter.halves(module)
            merged = rounding.add(merged, up.flatten(1) * adapter.scale, down.flatten(1), entry.dtype)
        with (out / entry.file.name).open("r+b") as file:
            file.seek(entry.start)
            file.write(as_bytes(merged.to(entry.dtype)))
    display.progress("Merging", len(changed), len(changed))
    before = read_card(base)
    card = adapter.card if adapter.card.base else before
    write_card(out, card.model_copy(update={"base": None, "merged": (*before.merged, adapter.weights.fingerprint())}))
    return rounding.lost()


def _copy_files(source: Path, out: Path) -> None:
    """Contents only: the source may be read-only, or links into the hub's cache."""
    out.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name.startswith(".") or path.name in _NOT_COPIED:
            continue
        if path.is_dir():
            _copy_files(path, out / path.name)
        else:
            shutil.copyfile(path, out / path.name)


class _Rounding:
    """Adds low-rank updates in float32, and tallies what storing the sums loses."""

    _BLOCK = 2**20  # values at a time, which keeps the temporaries in the processor's cache

    def __init__(self) -> None:
        self._effect = self._error = 0.0

    def add(self, weight: Tensor, up: Tensor, down: Tensor, dtype: torch.dtype) -> Tensor:
        result = torch.empty(weight.shape, dtype=dtype)
        rows = max(1, self._BLOCK // down.shape[1])
        for old, new, part in zip(
            weight.flatten(1).split(rows), result.flatten(1).split(rows), up.split(rows), strict=True
        ):
            exact = part @ down
            self._effect += torch.linalg.vector_norm(exact).item() ** 2
            new.copy_(exact.add_(old))
            self._error += torch.linalg.vector_norm(exact.sub_(new)).item() ** 2
        return result

    def lost(self) -> float:
        return (self._error / self._effect) ** 0.5 if self._effect else 0.0
