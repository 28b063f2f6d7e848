"""All of a checkpoint's tensors under one set of names, whichever files its layout spreads them over."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.policies.tensor_files import Box, Edits, SafetensorsFile, Spec, TensorFile, TorchFile

EXPLORATION_FILE = "exploration.safetensors"  # ours: learned noise scales, which no published layout has a place for
OFT_PARTS = "*--*_checkpoint.pt"  # OpenVLA-OFT's heads and projectors, as in action_head--150000_checkpoint.pt
_RLINF_FILES = ("model_state_dict/full_weights.pt", "actor/model_state_dict/full_weights.pt")
_JAX_SIGNS = ("params", "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt")


class Weights:
    """Where two files hold a name, the later one's tensor counts."""

    def __init__(self, files: Sequence[TensorFile]) -> None:
        self.files = files
        self._homes = {name: file for file in files for name in file.specs}
        self.specs: dict[str, Spec] = {name: file.specs[name] for name, file in self._homes.items()}

    @classmethod
    def of_model(cls, folder: Path) -> "Weights":
        return cls([*_main_files(folder), *_oft_parts(folder)])

    def read(self, name: str, box: Box = ()) -> Tensor:
        return self._homes[name].read(name, box)

    def fingerprint(self) -> str:
        """A hash of every tensor's name and shape and of samples of its bytes. It does not depend on the sharding,
        and reads about 30 MB of a 7B model."""
        digest = hashlib.sha256()
        for name, (dtype, shape) in sorted(self.specs.items()):
            digest.update(f"{name} {dtype} {shape}".encode() + self._homes[name].sample(name))
        return digest.hexdigest()

    def copy(self, folder: Path, out: Path, edits: Edits) -> None:
        """Write these files, which lie in `folder`, to the same places in `out`."""
        for file in self.files:
            to = out / file.path.relative_to(folder)
            to.parent.mkdir(parents=True, exist_ok=True)
            file.copy(to, {name: new for name, new in edits.items() if self._homes[name] is file})


def _main_files(folder: Path) -> Sequence[TensorFile]:
    for name in _RLINF_FILES:
        if (folder / name).exists():
            return [TorchFile(folder / name)]
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        names = ["model.safetensors"]
    elif index.exists():
        names = sorted({str(name) for name in read_json(index).get("weight_map", {}).values()})
        if any(Path(name).name != name for name in names):
            raise UserError(f"{index} names files outside its folder.")
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UserError(
                f"{folder} is missing the shard {', '.join(missing)}. Copy or download the whole checkpoint."
            )
    else:
        others = re.compile(rf"policy_p\w+processor|adapter_model|{EXPLORATION_FILE}")
        names = sorted(path.name for path in folder.glob("*.safetensors") if not others.match(path.name))
    if any((folder / sign).exists() for sign in _JAX_SIGNS) and not names:
        raise UserError(
            f"{folder} is a JAX checkpoint. Convert it with openpi's examples/convert_jax_model_to_pytorch.py."
        )
    if not names:
        raise UserError(f"{folder} holds no weights: model.safetensors is missing. Name a checkpoint's folder.")
    return [SafetensorsFile(folder / name) for name in names]


def _oft_parts(folder: Path) -> list[TensorFile]:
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
