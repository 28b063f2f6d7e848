"""A folder's safetensors files, read one tensor at a time."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_PROBES, _PROBE_BYTES = 8, 4096


class Stored(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # byte offsets in the file
    end: int


def refuse_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(23) == b"version https://git-lfs":
            raise UserError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _read_header(file: Path) -> dict[str, Stored]:
    if not file.is_file():
        raise UserError(f"The weight file {file} is missing. Copy or download the whole checkpoint.")
    refuse_pointer(file)
    try:
        with safe_open(file, "numpy"):  # checks that the offsets tile the file
            pass
    except SafetensorError as error:
        raise UserError(f"{file} is damaged or cut short ({error}). Copy or download it again.") from None
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
        raise UserError(f"{file} holds quantised tensors ({', '.join(sorted(unknown))}), which are not supported.")
    return {
        name: Stored(
            file, _DTYPES[entry["dtype"]], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
        )
        for name, entry in header.items()
    }


class Weights:
    """Reads with plain file calls, so that no more than one tensor need be in memory."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.stored = {name: entry for file in files for name, entry in _read_header(file).items()}

    @classmethod
    def of_model(cls, folder: Path) -> "Weights":
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists() or not index.exists():
            return cls([folder / "model.safetensors"])
        names = sorted({str(name) for name in read_json(index).get("weight_map", {}).values()})
        if any(Path(name).name != name for name in names):
            raise UserError(f"{index} names files outside its folder.")
        return cls([folder / name for name in names])

    def read(self, name: str) -> Tensor:
        entry = self.stored[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype)
        with entry.file.open("rb") as stream:
            stream.seek(entry.start)
            stream.readinto(as_bytes(tensor))
        return tensor

    def fingerprint(self) -> str:
        """A hash of every tensor's name and shape and of samples of its bytes. It does not depend on the sharding,
        and takes about a second for 7B parameters."""
        digest = hashlib.sha256()
        for name, entry in sorted(self.stored.items()):
            digest.update(f"{name} {entry.dtype} {entry.shape}".encode())
            with entry.file.open("rb") as stream:
                for at in range(entry.start, entry.end, max(_PROBE_BYTES, (entry.end - entry.start) // _PROBES)):
                    stream.seek(at)
                    digest.update(stream.read(min(_PROBE_BYTES, entry.end - at)))
        return digest.hexdigest()


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data
