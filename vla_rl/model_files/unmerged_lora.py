"""Whole models that a trainer saved with peft's LoRA layers still in them. They are read as if they were merged."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import Box, Edits, TensorFile
from vla_rl.model_files.weights import Weights

_MATRIX_KEY = re.compile(r"(?P<layer>.+)\.lora_(?P<matrix>[AB])\.default\.weight")


class _Lora(NamedTuple):
    """The keys of one layer's matrices, and the factor of their product."""

    key_a: str
    key_b: str
    scale: float


def has_unmerged_lora(files: Sequence[TensorFile]) -> bool:
    return any(_MATRIX_KEY.fullmatch(key) for file in files for key in file.specs)


def without_peft_wrappers(key: str) -> str:
    """Remove what peft adds to a tensor's name, around a whole model or a part of it, and around each layer."""
    return re.sub(r"\bbase_model\.model\.|\bbase_layer\.", "", key)


class UnmergedLoraFile:
    """One file of such a model. A weight is read with its LoRA merged in, and written with that LoRA set to zero."""

    def __init__(
        self,
        file: TensorFile,
        model: Weights,
        rename: Callable[[str], str],
        scale_of: Callable[[str, int], float],
        copy_merges_all: bool,
    ) -> None:
        """`model` holds all of the model's files, since a layer's matrices may lie in another shard than its weight.

        `scale_of` takes a layer's name and rank. With `copy_merges_all`, a copy has every layer merged, and not only
        the edited ones, so it no longer depends on the scales.
        """
        self.path = file.path
        self._file = file
        self._model = model
        self._copy_merges_all = copy_merges_all
        self._key_by_name: dict[str, str] = {}
        self._lora_by_name: dict[str, _Lora] = {}
        for key in file.specs:
            matrix = _MATRIX_KEY.fullmatch(key)
            if matrix:
                self._check_layer(matrix["layer"])
                continue
            name = rename(key)
            self._key_by_name[name] = key
            layer = key.removesuffix(".base_layer.weight")
            key_a, key_b = _matrix_keys(layer)
            if key_a in model.specs:
                self._check_layer(layer)
                scale = scale_of(name.removesuffix(".weight"), model.specs[key_a].shape[0])
                self._lora_by_name[name] = _Lora(key_a, key_b, scale)
        self.specs = {name: file.specs[key] for name, key in self._key_by_name.items()}

    def read(self, name: str, box: Box = ()) -> Tensor:
        key = self._key_by_name[name]
        lora = self._lora_by_name.get(name)
        if lora is None:
            return self._file.read(key, box)

        weight = self._file.read(key)
        lora_a = self._model.read(lora.key_a).float().flatten(1)
        lora_b = self._model.read(lora.key_b).float().flatten(1)
        delta = (lora.scale * lora_b) @ lora_a
        merged = weight.float() + delta.view(weight.shape)
        return merged[box]

    def sample(self, name: str) -> bytes:
        keys = [self._key_by_name[name]]
        lora = self._lora_by_name.get(name)
        if lora is not None:
            keys += [lora.key_a, lora.key_b]
        return b"".join(map(self._model.sample, keys))

    def copy(self, destination: Path, edits: Edits) -> None:
        edits_by_name = dict(edits)
        if self._copy_merges_all:
            edits_by_name = {name: partial(self.read, name) for name in self._lora_by_name} | edits_by_name
            zeroed_keys = [key for key in self._file.specs if key.endswith(".lora_B.default.weight")]
        else:
            zeroed_keys = [lora.key_b for name, lora in self._lora_by_name.items() if name in edits]

        edits_by_key = {self._key_by_name[name]: edit for name, edit in edits_by_name.items()}
        for key in zeroed_keys:
            edits_by_key[key] = partial(torch.zeros, self._file.specs[key].shape)
        self._file.copy(destination, edits_by_key)

    def _check_layer(self, layer: str) -> None:
        keys = (f"{layer}.base_layer.weight", *_matrix_keys(layer))
        missing = [key for key in keys if key not in self._model.specs]
        if missing:
            raise UserError(f"{self.path} holds LoRA for {layer}, but not {missing[0]}. Name a whole model's folder.")
        weight, lora_a, lora_b = (self._model.specs[key].shape for key in keys)
        if not matrices_fit(lora_a, lora_b, weight):
            raise UserError(f"{self.path}: the LoRA matrices of {layer} do not fit its weight.")


def matrices_fit(lora_a: tuple[int, ...], lora_b: tuple[int, ...], weight: tuple[int, ...]) -> bool:
    """Return whether B @ A has a weight's shape, given the three shapes. A convolution's B is [outputs, rank, 1, 1]."""
    if len(weight) < 2 or lora_a[1:] != weight[1:]:
        return False
    rank = lora_a[0]
    kernel = (1,) * (len(weight) - 2)
    return rank > 0 and lora_b == (weight[0], rank, *kernel)


def _matrix_keys(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"
