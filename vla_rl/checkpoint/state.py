"""The state to resume from, in the format of `torch.distributed.checkpoint`. Each rank writes and reads its shard."""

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

# What a checkpoint's pickled metadata may refer to, by module. All of it is plain data.
_ALLOWED_GLOBALS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "TensorProperties", "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}  # fmt: skip


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


class _SafeReader(dcp.FileSystemReader):
    """A reader that cannot run code. torch's own freely unpickles the metadata, and any entry that is not a tensor."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        path = Path(self.path, ".metadata")
        try:
            with path.open("rb") as file:
                metadata: Metadata = _RestrictedUnpickler(file).load()
            if any(type(entry) is not TensorStorageMetadata for entry in metadata.state_dict_metadata.values()):
                raise ValueError("it lists something other than tensors")
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"{path} cannot be read: {error}.") from None
        return metadata


@contextmanager
def _unwrap_errors(folder: Path) -> Iterator[None]:
    """Turn torch's `CheckpointException`, which wraps every rank's failure and is no `Exception`, into an `OSError`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except dcp.CheckpointException as wrapped:
        error, _traceback = next(iter(wrapped.failures.values()))
        if not isinstance(error, Exception):  # such as KeyboardInterrupt
            raise error from None
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"{folder}: {cause}") from None


def write_state(folder: Path, state: dict[str, Tensor], alone: bool) -> None:
    """Write this rank's shards of `state`. Every rank calls this, unless the process is `alone`, with no group."""
    with _unwrap_errors(folder):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder), no_dist=alone)


def restore_state(folder: Path, state: dict[str, Tensor], alone: bool) -> None:
    """Load into the tensors of `state`, which may be sharded differently than when they were saved."""
    reader = _SafeReader(folder)
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    saved_shapes = {key: entry.size for key, entry in entries.items()}
    _check_shapes(folder, saved_shapes, state)
    with _unwrap_errors(folder):
        dcp.load(state, storage_reader=reader, no_dist=alone)


def restore_unsharded(path: Path, state: dict[str, Tensor]) -> None:
    """Load into the tensors of `state` from a save of format 1, which has them all in one safetensors file."""
    file = SafetensorsFile(path)
    saved_shapes = {key: spec.shape for key, spec in file.specs.items()}
    _check_shapes(path, saved_shapes, state)
    for key, tensor in state.items():
        shard = file.read(key, local_slices(tensor))
        local_tensor(tensor).copy_(shard)


def read_state(folder: Path) -> dict[str, Tensor]:
    """Read all the tensors of a save's `state/` folder, unsharded, in one process."""
    entries: dict[str, Any] = _SafeReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    restore_state(folder, state, alone=True)
    return state


def _check_shapes(path: Path, saved_shapes: Mapping[str, tuple[int, ...]], state: dict[str, Tensor]) -> None:
    expected_shapes = {key: tensor.shape for key, tensor in state.items()}
    if saved_shapes != expected_shapes:
        raise UserError(f"{path} does not fit this policy and these adapters. Use a new run.dir.")
