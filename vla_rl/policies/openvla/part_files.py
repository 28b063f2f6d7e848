"""The files in which OpenVLA-OFT keeps its heads, its projectors and its FiLM backbone, beside the shards."""

import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import Box, Edits, TensorFile, TorchFile

OFT_PARTS = "*--*_checkpoint.pt"  # OpenVLA-OFT's heads and projectors, as in action_head--150000_checkpoint.pt


def open_part_files(folder: Path) -> list[TensorFile]:
    paths = {}
    for path in sorted(folder.glob(OFT_PARTS)):
        part = path.name.partition("--")[0]
        if part in paths:
            raise UserError(f"{folder} holds {part} files of several steps. Keep the one that belongs to its shards.")
        paths[part] = path
    return [
        _FilmBackbone(path) if part == "vision_backbone" else TorchFile(path, partial(_within, part))
        for part, path in paths.items()
    ]


def _within(part: str, key: str) -> str:
    return f"{part}.{key.removeprefix('module.')}"


class _FilmBackbone:
    """OFT's vision backbone with FiLM. The file wraps each block, and holds LoRA that was never merged: a weight is
    read with its LoRA folded in, and written with that LoRA set to zero."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, TorchFile(path, self._unwrap)
        self.specs = {name: spec for name, spec in self._file.specs.items() if ".lora_" not in name}
        settings = path.parent / "lora_adapter" / "adapter_config.json"
        self._alpha: float | None = read_json(settings).get("lora_alpha") if settings.exists() else None

    @staticmethod
    def _unwrap(key: str) -> str:
        return re.sub(r"(?<=\d)\.block\b|\.base_layer\b", "", key.removeprefix("module."))

    def _halves(self, name: str) -> list[str]:
        names = [f"{name.removesuffix('.weight')}.lora_{half}.default.weight" for half in "AB"]
        return names if names[0] in self._file.specs else []

    def read(self, name: str, box: Box = ()) -> Tensor:
        if not self._halves(name):
            return self._file.read(name, box)
        weight = self._file.read(name)
        down, up = (self._file.read(half).float().flatten(1) for half in self._halves(name))
        alpha = self._alpha or min(len(down), 16)  # the rule of OFT's trainer
        return (weight.float() + (alpha / len(down) * up @ down).view(weight.shape))[box]

    def sample(self, name: str) -> bytes:
        return b"".join(map(self._file.sample, [name, *self._halves(name)]))

    def copy(self, to: Path, edits: Edits) -> None:
        ups = [half for name in edits for half in self._halves(name)[1:]]
        self._file.copy(to, {**edits, **{up: partial(torch.zeros, self._file.specs[up].shape) for up in ups}})
