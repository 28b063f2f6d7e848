"""Files of tensors, which are read one tensor at a time and copied with some tensors changed. No file can run code."""

import json
import pickle
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vla_rl.errors import UserError

_SAFETENSORS_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_GIT_LFS_SIGNATURE = b"version https://git-lfs"
# How a tensor is sampled for a fingerprint. Stored fingerprints depend on both numbers.
_SAMPLE_COUNT = 8
_SAMPLE_BYTES = 4096

Box = tuple[slice, ...]  # a part of a tensor, along its first axes; () is all of it
Edits = Mapping[str, Callable[[], Tensor]]  # new values by name, each computed only when it is written


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class TensorFile(Protocol):
    path: Path
    specs: dict[str, TensorSpec]

    def read(self, name: str, box: Box = ()) -> Tensor:
        """Read a tensor, or the slice `box` of it."""

    def sample(self, name: str) -> bytes:
        """Return some of a tensor's bytes, from all over it, for a fingerprint."""

    def copy(self, destination: Path, edits: Edits, /) -> None:
        """Write a copy of the file in which the tensors in `edits` are replaced. They keep their dtypes."""


class _ByteRange(NamedTuple):
    start: int
    end: int


def check_present(file: Path) -> None:
    """Refuse a file that is missing, or that is only a Git LFS pointer."""
    if not is_present(file):
        raise UserError(f"{file} is missing. Copy or download the whole checkpoint.")
    try:
        with file.open("rb") as stream:
            signature = stream.read(len(_GIT_LFS_SIGNATURE))
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    if signature == _GIT_LFS_SIGNATURE:
        raise UserError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def is_present(path: Path) -> bool:
    """Return whether a file or folder exists. A broken link in its place is refused, and not taken for its absence."""
    try:
        if path.is_symlink() and not path.exists():
            raise UserError(
                f"{path} is a symbolic link to {path.readlink()}, which is missing or leads in a loop. Mend the link."
            )
        return path.exists()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN and no infinity. Unlike `isfinite`, this needs no memory of its size."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    lowest, highest = tensor.aminmax()
    return bool(lowest.isfinite() and highest.isfinite())


def open_tensor_file(path: Path) -> TensorFile:
    """Open a safetensors file, or else one that `torch.save` wrote."""
    return SafetensorsFile(path) if path.suffix == ".safetensors" else TorchFile(path)


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with the permissions of any new file. The library's own are 0600, whatever the umask."""
    path.touch()  # reading the umask would change it for a moment, in every thread
    mode = stat.S_IMODE(path.stat().st_mode)
    save_file(tensors, path, metadata)
    with suppress(OSError):  # a mounted bucket has no permissions to set
        path.chmod(mode)


def _as_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes. If it is contiguous, they share its memory."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _sample_ranges(size: int) -> Iterator[_ByteRange]:
    """Yield evenly spaced ranges within `size` bytes."""
    stride = max(_SAMPLE_BYTES, size // _SAMPLE_COUNT)
    for start in range(0, size, stride):
        yield _ByteRange(start, min(size, start + _SAMPLE_BYTES))


class SafetensorsFile:
    """A safetensors file. It is not memory-mapped, since a mapped file's pages count towards the process's memory."""

    def __init__(self, path: Path) -> None:
        check_present(path)
        try:
            with safe_open(path, "numpy"):  # checks that the offsets tile the file
                pass
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None

        with path.open("rb") as stream:
            header_length = int.from_bytes(stream.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(stream.read(header_length))
        header.pop("__metadata__", None)
        unknown_dtypes = {entry["dtype"] for entry in header.values()} - _SAFETENSORS_DTYPES.keys()
        if unknown_dtypes:
            names = ", ".join(sorted(unknown_dtypes))
            raise UserError(f"{path} holds quantised tensors ({names}), which are not supported.")

        self.path = path
        self.specs: dict[str, TensorSpec] = {}
        self._data_start = _HEADER_LENGTH_BYTES + header_length
        self._ranges: dict[str, _ByteRange] = {}  # from the start of the file
        for name, entry in header.items():
            self.specs[name] = TensorSpec(_SAFETENSORS_DTYPES[entry["dtype"]], tuple(entry["shape"]))
            start, end = entry["data_offsets"]
            self._ranges[name] = _ByteRange(self._data_start + start, self._data_start + end)

    def read(self, name: str, box: Box = ()) -> Tensor:
        """Read a tensor, or the slice `box` of it. Only slices of the first two axes save reading any bytes."""
        tensor = self._read_rows_and_columns(name, box[:2])
        inner_slices = box[2:]
        if inner_slices:
            return tensor[(slice(None), slice(None), *inner_slices)]
        return tensor

    def sample(self, name: str) -> bytes:
        tensor_start, tensor_end = self._ranges[name]
        samples = []
        with self.path.open("rb") as stream:
            for start, end in _sample_ranges(tensor_end - tensor_start):
                stream.seek(tensor_start + start)
                samples.append(stream.read(end - start))
        return b"".join(samples)

    def copy(self, destination: Path, edits: Edits) -> None:
        names_in_file_order = sorted(self.specs, key=lambda name: self._ranges[name])
        with self.path.open("rb") as source, destination.open("wb") as out:
            out.write(source.read(self._data_start))
            for name in names_in_file_order:
                out.write(_as_bytes(self._read_edited(name, edits)))

    def _read_edited(self, name: str, edits: Edits) -> Tensor:
        if name not in edits:
            return self.read(name)
        compute_tensor = edits[name]
        return compute_tensor().to(self.specs[name].dtype)

    def _read_rows_and_columns(self, name: str, box: Box) -> Tensor:
        spec = self.specs[name]
        # Slicing a tensor on the meta device gives the slice's shape, offset and strides, and needs no memory.
        layout = torch.empty(spec.shape, dtype=spec.dtype, device="meta")[box]
        tensor = torch.empty(layout.shape, dtype=spec.dtype)
        if tensor.numel() == 0:
            return tensor

        start = self._ranges[name].start + int(layout.storage_offset()) * tensor.itemsize
        with self.path.open("rb", buffering=0) as stream:
            if layout.is_contiguous():
                self._read_into(tensor, stream, start)
            else:
                row_bytes = layout.stride(0) * tensor.itemsize
                for index, row in enumerate(tensor.unbind()):
                    self._read_into(row, stream, start + index * row_bytes)
        return tensor

    def _read_into(self, tensor: Tensor, stream: FileIO, start: int) -> None:
        """Fill a contiguous tensor with the file's bytes from `start` on."""
        stream.seek(start)
        unfilled = _as_bytes(tensor)
        while len(unfilled) > 0:  # one read gives 2 GiB at most
            count = stream.readinto(unfilled)
            if not count:
                raise UserError(f"{self.path} was cut short while it was being read.")
            unfilled = unfilled[count:]


class TorchFile:
    """A state dict that `torch.save` wrote. `rename` maps each key to its name within the whole model."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str) -> None:
        check_present(path)
        self.path = path
        self.specs: dict[str, TensorSpec] = {}
        self._key_by_name: dict[str, str] = {}
        for key, tensor in self._state_dict.items():
            name = rename(key)
            if name in self.specs:
                raise UserError(f"{path} holds {name} twice, as {self._key_by_name[name]} and as {key}.")
            self.specs[name] = TensorSpec(tensor.dtype, tuple(tensor.shape))
            self._key_by_name[name] = key

    @cached_property
    def _state_dict(self) -> dict[str, Tensor]:
        """The file's content, memory-mapped."""
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise UserError(f"{self.path} holds Python objects besides tensors. Loading it could run code.") from None
        except (RuntimeError, EOFError, OSError):
            raise UserError(f"{self.path} is damaged or cut short. Copy or download it again.") from None
        plain_types = (Tensor, torch.nn.Parameter)
        if not isinstance(content, dict) or not all(type(value) in plain_types for value in content.values()):
            raise UserError(f"{self.path} should hold a plain state dict of tensors.")
        for key, tensor in content.items():
            if not isinstance(key, str) or tensor.is_meta or tensor.layout != torch.strided:
                raise UserError(f"{self.path}: {key} is not a named, dense tensor with values.")
            if tensor.dtype not in _SAFETENSORS_DTYPES.values():
                raise UserError(f"{self.path} holds quantised tensors ({tensor.dtype}), which are not supported.")
        return content

    def __getstate__(self) -> dict[str, object]:
        """Leave the tensors out of a pickle. Another process maps the file again."""
        return {key: value for key, value in vars(self).items() if key != "_state_dict"}

    def read(self, name: str, box: Box = ()) -> Tensor:
        return self._mapped_tensor(name)[box].clone()

    def sample(self, name: str) -> bytes:
        data = _as_bytes(self._mapped_tensor(name))
        return b"".join(data[start:end] for start, end in _sample_ranges(len(data)))

    def copy(self, destination: Path, edits: Edits) -> None:
        if not edits:
            shutil.copyfile(self.path, destination)
            return
        edited = {}
        for name, compute_tensor in edits.items():
            edited[self._key_by_name[name]] = compute_tensor().to(self.specs[name].dtype)
        torch.save(self._state_dict | edited, destination)

    def _mapped_tensor(self, name: str) -> Tensor:
        return self._state_dict[self._key_by_name[name]].detach()
