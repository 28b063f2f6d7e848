"""The state to resume from, in the format of `torch.distributed.checkpoint`. Each rank writes and reads its share."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from vla_rl.errors import UserError
from vla_rl.learner.sharding import local_slices, local_tensor
from vla_rl.model_files.tensor_files import SafetensorsFile

_PLAIN_DATA = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "TensorProperties", "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32", "int64"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}  # fmt: skip


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's own reader unpickles the index, and any entry that is not a tensor, without restriction."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        path = Path(self.path, ".metadata")
        try:
            with path.open("rb") as file:
                index: Metadata = _Unpickler(file).load()
            if any(type(entry) is not TensorStorageMetadata for entry in index.state_dict_metadata.values()):
                raise ValueError("it lists something other than tensors")
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"{path} cannot be read: {error}.") from None
        return index


@contextmanager
def _plain_errors(folder: Path) -> Iterator[None]:
    """torch wraps every rank's failure in one exception, which is not even an `Exception`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except dcp.CheckpointException as wrapped:
        error = next(iter(wrapped.failures.values()))[0]
        if not isinstance(error, Exception):
            raise error from None
        raise OSError(f"{folder}: {error.__context__ if isinstance(error.__context__, OSError) else error}") from None


def write_state(folder: Path, state: dict[str, Tensor], alone: bool) -> None:
    with _plain_errors(folder):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder), no_dist=alone)


def restore_state(folder: Path, state: dict[str, Tensor], alone: bool) -> None:
    """Fill the tensors of `state`, however they are sharded now and were then."""
    reader = _Reader(folder)
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    _check_fit(folder, {key: entry.size for key, entry in entries.items()}, state)
    with _plain_errors(folder):
        dcp.load(state, storage_reader=reader, no_dist=alone)


def restore_unsharded(path: Path, state: dict[str, Tensor]) -> None:
    """A save of format 1 has the same tensors in one safetensors file."""
    file = SafetensorsFile(path)
    _check_fit(path, {key: spec.shape for key, spec in file.specs.items()}, state)
    for key, tensor in state.items():
        local_tensor(tensor).copy_(file.read(key, local_slices(tensor)))


def read_state(folder: Path) -> dict[str, Tensor]:
    """All of a save's `state/`, whole, in one process."""
    entries: dict[str, Any] = _Reader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    restore_state(folder, state, alone=True)
    return state


def _check_fit(path: Path, shapes: Mapping[str, tuple[int, ...]], state: dict[str, Tensor]) -> None:
    if shapes != {key: tensor.shape for key, tensor in state.items()}:
        raise UserError(f"{path} does not fit this policy and these adapters. Use a new run.dir.")
