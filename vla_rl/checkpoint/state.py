"""The state to resume from, in the format of `torch.distributed.checkpoint`. Each rank writes and reads its shard.

Fully trained weights are left out, since the save's adapter has them bit for bit. `in_adapter.json` then gives each
one's key in the adapter.
"""

import os
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from vla_rl.errors import UserError, name_some
from vla_rl.files import read_json, write_json
from vla_rl.learner.sharded_tensors import local_slices, local_tensor
from vla_rl.model_files.save_info import read_save_info
from vla_rl.model_files.tensor_files import SafetensorsFile, TensorSpec
from vla_rl.policies.lora.adapter import TENSOR_FILE

_IN_ADAPTER_FILE = "in_adapter.json"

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


def record_adapter_keys(folder: Path, adapter_keys: dict[str, str]) -> None:
    """Record, for each entry that was left out of the state in `folder`, its key in the adapter beside that folder."""
    write_json(folder / _IN_ADAPTER_FILE, adapter_keys)


def shard_files(folder: Path, rank: int) -> list[Path]:
    """Return the files that one rank wrote in `write_state`."""
    return list(folder.glob(f"__{rank}_*.distcp"))


def restore_state(folder: Path, state: dict[str, Tensor], alone: bool) -> None:
    """Load into the tensors of `state`, which may be sharded differently than when they were saved."""
    _ShardedState(folder).load(state, alone)


def open_saved_state(save: Path, name: str) -> "SavedState":
    """Open the state `name` of a run's save, of any format. Format 1 has only the one called `state`."""
    if read_save_info(save).format == 1:
        return _UnshardedState(save / "state.safetensors")
    return _ShardedState(save / name)


def read_state(folder: Path) -> dict[str, Tensor]:
    """Read all the tensors of a save's `state/` folder, unsharded, in one process.

    Fully trained weights come from the save's `adapter/`, which must lie beside it.
    """
    saved = _ShardedState(Path(folder))
    state = {key: torch.empty(spec.shape, dtype=spec.dtype) for key, spec in saved.specs.items()}
    saved.load(state, alone=True)
    return state


class SavedState(ABC):
    path: Path
    specs: dict[str, TensorSpec]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: spec.shape for key, spec in self.specs.items()}

    def load(self, state: dict[str, Tensor], alone: bool) -> None:
        """Load into the tensors of `state`, which must be all that were saved."""
        if self.shapes != {key: tensor.shape for key, tensor in state.items()}:
            raise UserError(f"{self.path} does not fit this policy and these adapters. Use a new run.dir.")
        self.load_part(state, alone)

    @abstractmethod
    def load_part(self, state: dict[str, Tensor], alone: bool) -> None:
        """Load into some of the tensors that were saved. Every rank calls this, unless the process is `alone`."""


class _UnshardedState(SavedState):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = SafetensorsFile(path)
        self.specs = dict(self._file.specs)

    def load_part(self, state: dict[str, Tensor], alone: bool) -> None:
        for key, tensor in state.items():
            _read_shard(self._file, key, tensor)


class _ShardedState(SavedState):
    """The entries of a state's folder, with those that it left to the adapter."""

    def __init__(self, folder: Path) -> None:
        named = Path(os.path.abspath(folder))  # noqa: PTH100  (the folder itself may be a link to another disk)
        save = named.parent.resolve()  # once, since a run may move its `latest` while the files are read
        self.path = save / named.name
        self._reader = _SafeReader(self.path)
        entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        self.specs = {key: TensorSpec(entry.properties.dtype, tuple(entry.size)) for key, entry in entries.items()}

        index = self.path / _IN_ADAPTER_FILE
        self._adapter_keys = {key: str(name) for key, name in read_json(index).items()} if index.exists() else {}
        if self._adapter_keys:
            self._adapter = self._open_adapter(save / "adapter" / TENSOR_FILE)
            self.specs |= {key: self._adapter.specs[name] for key, name in self._adapter_keys.items()}

    def load_part(self, state: dict[str, Tensor], alone: bool) -> None:
        in_shards = {key: tensor for key, tensor in state.items() if key not in self._adapter_keys}
        with _unwrap_errors(self.path):
            dcp.load(in_shards, storage_reader=self._reader, no_dist=alone)
        for key in state.keys() & self._adapter_keys.keys():
            _read_shard(self._adapter, self._adapter_keys[key], state[key])

    def _open_adapter(self, path: Path) -> SafetensorsFile:
        if not path.is_file():
            raise UserError(f"{self.path} keeps its fully trained weights in {path}, which is missing. Restore it.")
        adapter = SafetensorsFile(path)
        missing = set(self._adapter_keys.values()) - adapter.specs.keys()
        if missing:
            raise UserError(f"{path} lacks {name_some(missing)}, which {self.path} keeps there. Restore it.")
        return adapter


def _read_shard(file: SafetensorsFile, name: str, tensor: Tensor) -> None:
    """Fill this rank's part of `tensor`, reading no more than that."""
    shard = file.read(name, local_slices(tensor))
    local_tensor(tensor).copy_(shard)
