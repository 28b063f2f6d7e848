"""The files in which OpenVLA-OFT keeps its components beside the shards: heads, projectors and the FiLM backbone."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import Box, Edits, TensorFile, TorchFile
from vla_rl.policies.source import Source

COMPONENT_FILES = "*--*_checkpoint.pt"  # the component and the training step, as in action_head--150000_checkpoint.pt


def component_name(path: Path) -> str:
    """Return the name of the module that a component file holds, such as `action_head`."""
    return path.name.partition("--")[0]


def has_module(source: Source, module: str) -> bool:
    """Return whether the checkpoint holds any tensor of a module, in its shards or in a component file."""
    return any(name.startswith(f"{module}.") for name in source.weights.specs)


def open_component_files(folder: Path) -> list[TensorFile]:
    """Open the folder's component files. Each gives its tensors under their names in the whole policy."""
    paths: dict[str, Path] = {}
    for path in sorted(folder.glob(COMPONENT_FILES)):
        component = component_name(path)
        if component in paths:
            raise UserError(
                f"{folder} holds {component} files of several steps. Keep the one that belongs to its shards."
            )
        paths[component] = path

    files: list[TensorFile] = []
    for component, path in paths.items():
        if component == "vision_backbone":
            files.append(_FilmBackboneFile(path))
        else:
            files.append(TorchFile(path, partial(_full_name, component)))
    return files


def _full_name(component: str, key: str) -> str:
    return f"{component}.{key.removeprefix('module.')}"


def _without_wrappers(key: str) -> str:
    """Remove what the wrappers of distributed training, FiLM and LoRA add to a tensor's name."""
    return re.sub(r"(?<=\d)\.block\b|\.base_layer\b", "", key.removeprefix("module."))


class _LoraNames(NamedTuple):
    """The names of the two matrices of a weight's LoRA."""

    lora_a: str
    lora_b: str


class _FilmBackboneFile:
    """The file of OFT's vision backbone with FiLM, which wraps each block and holds LoRA that was never merged.

    A weight is read with its LoRA merged in, and written with that LoRA set to zero.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = TorchFile(path, _without_wrappers)
        self.specs = {name: spec for name, spec in self._file.specs.items() if ".lora_" not in name}
        adapter_config = path.parent / "lora_adapter" / "adapter_config.json"
        self._lora_alpha: float | None = None
        if adapter_config.exists():
            self._lora_alpha = read_json(adapter_config).get("lora_alpha")

    def read(self, name: str, box: Box = ()) -> Tensor:
        lora = self._find_lora(name)
        if lora is None:
            return self._file.read(name, box)

        weight = self._file.read(name)
        lora_a = self._file.read(lora.lora_a).float().flatten(1)
        lora_b = self._file.read(lora.lora_b).float().flatten(1)
        rank = len(lora_a)
        alpha = self._lora_alpha or min(rank, 16)  # the rule of OFT's trainer
        delta = (alpha / rank * lora_b) @ lora_a
        merged = weight.float() + delta.view(weight.shape)
        return merged[box]

    def sample(self, name: str) -> bytes:
        names = [name]
        lora = self._find_lora(name)
        if lora is not None:
            names += [lora.lora_a, lora.lora_b]
        return b"".join(map(self._file.sample, names))

    def copy(self, to: Path, edits: Edits) -> None:
        all_edits = dict(edits)
        for name in edits:
            lora = self._find_lora(name)
            if lora is not None:
                all_edits[lora.lora_b] = partial(torch.zeros, self._file.specs[lora.lora_b].shape)
        self._file.copy(to, all_edits)

    def _find_lora(self, name: str) -> _LoraNames | None:
        layer = name.removesuffix(".weight")
        lora = _LoraNames(f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight")
        return lora if lora.lora_a in self._file.specs else None
