"""Folding an adapter into its base, tensor by tensor, into a new folder with the base's own layout."""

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
from vla_rl.policies.source import find_folder

# An adapter beside the shards is already in them, and would invite a second merge. Pickles of a trainer's state are
# large and no longer true.
_LEFT_BEHIND = (UPSTREAM_FOLDER, CONFIG_FILE, TENSOR_FILE, "optimizer.pt")
_BLOCK = 2**20  # values merged at a time, which keeps the temporaries in the processor's cache


def merge(
    adapter: str | Path, out: Path, base: str | None = None, force: bool = False, display: Display | None = None
) -> float:
    """Returns the share of the adapter's effect that rounding to the base's dtype lost, by Frobenius norm."""
    found = Adapter(find_folder(adapter))
    checkpoint = Checkpoint.find(base or found.base(), found.folder)
    folder = checkpoint.folder.resolve()
    if not found.card.base and _ships_with(found, folder) and not force:
        raise UserError(
            f"{found.folder} came with the weights in {folder}, and OpenVLA's trainers save those already merged. "
            "Name the original base with --base, or pass --force if these weights do not include the adapter."
        )
    if out.resolve().is_relative_to(folder):
        raise UserError(f"{out} is inside the base checkpoint, which is never changed. Name a folder outside it.")
    with new_folder(out) as scratch:
        return write_merged(found, folder, scratch, display or Silent())


def _ships_with(adapter: Adapter, base: Path) -> bool:
    """Whether this adapter, or a copy of it, lies beside the base's weights."""
    beside = [folder for folder in (base, base / UPSTREAM_FOLDER) if (folder / TENSOR_FILE).is_file()]
    copies = {Weights([SafetensorsFile(folder / TENSOR_FILE)]).fingerprint() for folder in beside}
    return adapter.folder.resolve().parent == base or adapter.weights.fingerprint() in copies


def write_merged(adapter: Adapter, base: Path, out: Path, display: Display) -> float:
    weights = open_weights(base)
    merger = _Merger(adapter, weights, display)
    _copy_files(base, out, {file.path for file in weights.files})
    weights.copy(base, out, {name: partial(merger.merged, name) for name in merger.names})
    if adapter.home != base.resolve():
        _bring_companions(adapter.home, out)
    before = read_card(base)
    card = adapter.card if adapter.card.base else before
    write_card(out, card.model_copy(update={"base": None, "merged": (*before.merged, adapter.weights.fingerprint())}))
    return merger.lost()


def _copy_files(source: Path, out: Path, skip: Collection[Path]) -> None:
    """Contents only: the source may be read-only, or links into the hub's cache."""
    out.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name.startswith(".") or path.name in _LEFT_BEHIND or path in skip or out.is_relative_to(path.resolve()):
            continue
        if path.is_dir():
            _copy_files(path, out / path.name, skip)
        else:
            shutil.copyfile(path, out / path.name)


def _bring_companions(home: Path, out: Path) -> None:
    """Files that were trained with the adapter replace the base's."""
    for pattern in (EXPLORATION_FILE, *companion_patterns(home)):
        companions = list(home.glob(pattern))
        if companions:
            for outdated in out.glob(pattern):
                outdated.unlink()
        for path in companions:
            shutil.copyfile(path, out / path.name)


class _Merger:
    """Works in float32, and tallies what storing the results in the base's dtype loses."""

    def __init__(self, adapter: Adapter, weights: Weights, display: Display) -> None:
        self._adapter, self._weights, self._display = adapter, weights, display
        self.names = {f"{module}.weight" for module in adapter.modules} | adapter.replaced.keys()
        self._done, self._effect, self._error = 0, 0.0, 0.0

    def merged(self, name: str) -> Tensor:
        adapter, module = self._adapter, name.removesuffix(".weight")
        stored = self._weights.read(name)
        start = adapter.weights.read(adapter.replaced[name]) if name in adapter.replaced else stored
        down, up = (half.flatten(1) for half in adapter.halves(module)) if module in adapter.modules else (None, None)
        result = torch.empty(stored.shape, dtype=self._weights.specs[name].dtype)
        old, start, new = (tensor.view(len(tensor), -1) for tensor in (stored, start, result))
        step = max(1, _BLOCK // old.shape[1])
        for rows in (slice(first, first + step) for first in range(0, len(old), step)):
            exact = start[rows].to(torch.float32, copy=True)
            if down is not None and up is not None:
                exact.addmm_(up[rows], down, alpha=adapter.scale)
            new[rows] = exact
            self._error += _squared_distance(exact, new[rows])
            self._effect += _squared_distance(exact, old[rows])
        self._done += 1
        self._display.progress("Merging", self._done, len(self.names))
        return result

    def lost(self) -> float:
        return (self._error / self._effect) ** 0.5 if self._effect else 0.0


def _squared_distance(exact: Tensor, other: Tensor) -> float:
    difference = other.to(torch.float32, copy=True).sub_(exact).view(-1)
    return difference.dot(difference).item()
