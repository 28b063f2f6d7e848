"""Files of tensors, read one tensor at a time and copied with some tensors changed. No file can run code."""

import json
import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vla_rl.errors import UserError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_SAMPLES, _SAMPLE_BYTES = 8, 4096

Box = tuple[slice, ...]  # a part of a tensor, along its first axes; () is all of it
Edits = Mapping[str, Callable[[], Tensor]]  # new values by name, each made only when it is written


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class TensorFile(Protocol):
    path: Path
    specs: dict[str, TensorSpec]

    def read(self, name: str, box: Box = ()) -> Tensor: ...

    def sample(self, name: str) -> bytes:
        """Some of a tensor's bytes, from all over it."""

    def copy(self, to: Path, edits: Edits) -> None: ...


def check_present(file: Path) -> None:
    if not file.is_file():
        raise UserError(f"{file} is missing. Copy or download the whole checkpoint.")
    with file.open("rb") as stream:
        if stream.read(23) == b"version https://git-lfs":
            raise UserError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _bytes(tensor: Tensor) -> memoryview:
    """Shares a contiguous tensor's memory."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _sample_ranges(size: int) -> Iterator[tuple[int, int]]:
    return ((at, min(size, at + _SAMPLE_BYTES)) for at in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)))


class SafetensorsFile:
    """Uses plain reads and writes, since a mapped file's pages would count towards the process's memory."""

    def __init__(self, path: Path) -> None:
        check_present(path)
        try:
            with safe_open(path, "numpy"):  # checks that the offsets tile the file
                pass
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
            raise UserError(f"{path} holds quantised tensors ({', '.join(sorted(unknown))}), which are not supported.")
        self.path = path
        self.specs = {
            name: TensorSpec(_DTYPES[entry["dtype"]], tuple(entry["shape"])) for name, entry in header.items()
        }
        self._ranges = {name: [8 + length + at for at in entry["data_offsets"]] for name, entry in header.items()}
        self._header_size = 8 + length

    def read(self, name: str, box: Box = ()) -> Tensor:
        """Reads no byte outside the box, if that cuts only the first two axes."""
        whole = torch.empty(self.specs[name].shape, dtype=self.specs[name].dtype, device="meta")
        part = whole[box[:2]]
        tensor = torch.empty(part.shape, dtype=part.dtype)
        runs = [tensor] if part.is_contiguous() else tensor.unbind()
        with self.path.open("rb", buffering=0) as stream:
            for row, run in enumerate(runs if tensor.numel() else []):
                first = int(part.storage_offset()) + (row and row * part.stride(0))
                stream.seek(self._ranges[name][0] + first * tensor.itemsize)
                rest = _bytes(run)
                while rest:  # one read gives 2 GiB at most
                    if not (count := stream.readinto(rest)):
                        raise UserError(f"{self.path} was cut short while it was being read.")
                    rest = rest[count:]
        return tensor[(slice(None),) * 2 + box[2:]] if box[2:] else tensor

    def sample(self, name: str) -> bytes:
        (start, end), parts = self._ranges[name], []
        with self.path.open("rb") as stream:
            for low, high in _sample_ranges(end - start):
                stream.seek(start + low)
                parts.append(stream.read(high - low))
        return b"".join(parts)

    def copy(self, to: Path, edits: Edits) -> None:
        with self.path.open("rb") as source, to.open("wb") as out:
            out.write(source.read(self._header_size))
            for name in sorted(self.specs, key=self._ranges.__getitem__):
                out.write(_bytes(edits[name]().to(self.specs[name].dtype) if name in edits else self.read(name)))


class TorchFile:
    """A state dict that `torch.save` wrote. `rename` gives each key its name within the whole model."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str) -> None:
        check_present(path)
        self.path = path
        self._keys = {rename(key): key for key in self._state}
        self.specs = {
            name: TensorSpec(self._state[k].dtype, tuple(self._state[k].shape)) for name, k in self._keys.items()
        }

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise UserError(f"{self.path} holds Python objects besides tensors. Loading it could run code.") from None
        except (RuntimeError, EOFError, OSError):
            raise UserError(f"{self.path} is damaged or cut short. Copy or download it again.") from None
        if not isinstance(state, dict) or not all(type(v) in (Tensor, torch.nn.Parameter) for v in state.values()):
            raise UserError(f"{self.path} should hold a plain state dict of tensors.")
        return state

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "_state"}  # another process maps it anew

    def read(self, name: str, box: Box = ()) -> Tensor:
        return self._state[self._keys[name]].detach()[box].clone()

    def sample(self, name: str) -> bytes:
        memory = _bytes(self._state[self._keys[name]].detach())
        return b"".join(memory[low:high] for low, high in _sample_ranges(len(memory)))

    def copy(self, to: Path, edits: Edits) -> None:
        if not edits:
            shutil.copyfile(self.path, to)
            return
        torch.save(
            self._state | {self._keys[name]: new().to(self.specs[name].dtype) for name, new in edits.items()}, to
        )
