"""Reading arrays that torch, NumPy or pickle saved, without torch and without running anything from the file.

A pickle's arrays and tensors become the plain records below. So no library's own code sees the file's values before
they are checked against the bytes that it has.
"""

import io
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vla_rl.errors import UserError

MAX_BYTES = 2**26  # of a file, and of all that it unpacks to
_MAX_OPCODES = 2 * 10**6
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before torch 1.6
_NUMBER_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_STORAGE_TYPES = {"DoubleStorage": "f8", "FloatStorage": "f4", "HalfStorage": "f2"}


def load_saved(data: bytes) -> Any:
    """Return what a file holds: arrays, numbers, lists and dicts. Apply `to_array` to what may be an array.

    A damaged file may raise any exception.
    """
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return _load_npy(data)
    if data.startswith(b"PK"):
        return _load_archive(data)
    stream = io.BytesIO(data)
    content = _Unpickler(stream).load_checked()
    if isinstance(content, int) and content == _LEGACY_TORCH_MAGIC:
        return _load_legacy_torch(stream)
    return content


def to_array(value: Any) -> Any:
    """Return a saved array or tensor as a NumPy array, or as a list if it holds objects. Other values stay."""
    return value.read() if isinstance(value, _PickledArray | _Tensor) else value


class _PickledType:
    """Stands for a `numpy.dtype`."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def read(self) -> np.dtype[Any]:
        if self.code not in _NUMBER_TYPES or self.byte_order not in ("<", ">", "=", "|"):
            raise UserError(f"It holds values of the type {self.code!s:.20}, and not numbers.")
        return np.dtype(self.byte_order + self.code)


class _PickledArray:
    """Stands for a `numpy.ndarray`."""

    def __init__(self, *_: Any) -> None:
        """NumPy pickles an empty array, and then its state."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.is_fortran, self.data = state[-4:]

    def read(self) -> Any:
        if isinstance(self.data, list) and len(self.shape) == 1:
            return self.data
        values = np.frombuffer(self.data, self.dtype.read())
        return values.reshape(self.shape, order="F" if self.is_fortran else "C")


def _array_from_buffer(data: bytes, dtype: _PickledType, shape: tuple[int, ...], order: str) -> _PickledArray:
    array = _PickledArray()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _scalar(dtype: _PickledType, data: bytes) -> float:
    return float(np.frombuffer(data, dtype.read()).item())


class _Storage:
    """The memory behind tensors. Its bytes lie outside the pickle."""

    def __init__(self, code: str) -> None:
        self.dtype = np.dtype(f"<{code}")
        self.data = b""


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int  # in values, as are the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> np.ndarray:
        dtype = self.storage.dtype
        strides = [int(stride) * dtype.itemsize for stride in self.strides]
        if not self.storage.data:  # NumPy checks the bounds of any other buffer
            return np.empty(0)
        return np.ndarray(self.shape, dtype, self.storage.data, int(self.offset) * dtype.itemsize, strides)


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _PickledType,
    ("numpy", "ndarray"): _PickledArray,
    ("numpy._core.multiarray", "_reconstruct"): _PickledArray,
    ("numpy._core.multiarray", "scalar"): _scalar,
    ("numpy._core.numeric", "_frombuffer"): _array_from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): lambda: {},
    ("torch._utils", "_rebuild_tensor_v2"): lambda *arguments: _Tensor(*arguments[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
}


class _Unpickler(pickle.Unpickler):
    """Knows only the stand-ins, so a file cannot run code."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.storages: dict[str, _Storage] = {}  # by key
        self._stream = stream

    def load_checked(self) -> Any:
        """Walk over the opcodes first, because `load` allocates whatever a length or an index says."""
        start = self._stream.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._stream)):
            index = int(argument or 0) if opcode.name.endswith("PUT") else 0
            if max(count, index) > _MAX_OPCODES:
                raise UserError(f"It holds more than {_MAX_OPCODES:,} Python objects. Save one NumPy array.")
        end = self._stream.tell()
        self._stream.seek(start)
        content = self.load()
        self._stream.seek(end)
        return content

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        module = module.replace("numpy.core.", "numpy._core.")  # NumPy 1 wrote the first, and NumPy 2 the second
        if (module, name) not in _STAND_INS:
            raise UserError(f"It asks for {module:.60}.{name:.60}. Only NumPy arrays and float tensors are read.")
        stand_in = _STAND_INS[module, name]
        return lambda *arguments: stand_in(*arguments)  # a new object, since a pickle can set attributes on it

    def persistent_load(self, reference: Any) -> _Storage:
        _, code, key, *_ = reference
        if code not in _STORAGE_TYPES.values():
            raise ValueError("a tensor has no type")
        return self.storages.setdefault(key, _Storage(code))


def _load_archive(data: bytes) -> Any:
    """Read what `torch.save` has written since 1.6, or `numpy.savez`."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise UserError(f"It unpacks to more than {MAX_BYTES >> 20} MiB.")
        names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return {name.removesuffix(".npy"): _load_npy(archive.read(name)) for name in names}

        pickle_name = next(name for name in names if name.endswith("data.pkl"))
        folder = pickle_name.removesuffix("data.pkl")
        unpickler = _Unpickler(io.BytesIO(archive.read(pickle_name)))
        content = unpickler.load_checked()
        is_big_endian = f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") == b"big"
        for key, storage in unpickler.storages.items():
            storage.data = archive.read(f"{folder}data/{key}")
            storage.dtype = storage.dtype.newbyteorder(">" if is_big_endian else "<")
        return content


def _load_legacy_torch(stream: io.BytesIO) -> Any:
    """After the magic number come pickles of a version, the machine, the content and the storages' keys.

    Then each storage follows: its number of values in eight bytes, and those values.
    """
    _Unpickler(stream).load_checked()
    _Unpickler(stream).load_checked()
    unpickler = _Unpickler(stream)
    content = unpickler.load_checked()
    for key in _Unpickler(stream).load_checked():
        storage = unpickler.storages[key]
        count = int.from_bytes(stream.read(8), "little")
        storage.data = stream.read(count * storage.dtype.itemsize)
    return content


def _load_npy(data: bytes) -> np.ndarray:
    """`numpy.load` would allocate whatever the header says, before it looks at the bytes."""
    stream = io.BytesIO(data)
    major_version, _ = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
