"""All of a checkpoint's tensors under one set of names, whichever files its layout spreads them over."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import Box, Edits, SafetensorsFile, TensorFile, TensorSpec, TorchFile, is_finite

EXPLORATION_FILE = "exploration.safetensors"  # learned noise scales, which no published layout has a place for

_RLINF_FILES = ("model_state_dict/full_weights.pt", "actor/model_state_dict/full_weights.pt")
_JAX_MARKERS = ("params", "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt")
_NOT_A_SHARD = re.compile(rf"policy_p\w+processor|adapter_model|{EXPLORATION_FILE}")


class Weights:
    """The tensors of several files. Where two files hold the same name, the later file's tensor counts."""

    def __init__(self, files: Sequence[TensorFile]) -> None:
        self.files = files
        self.specs: dict[str, TensorSpec] = {}
        self._file_by_name: dict[str, TensorFile] = {}
        for file in files:
            for name, spec in file.specs.items():
                self.specs[name] = spec
                self._file_by_name[name] = file

    def read(self, name: str, box: Box = ()) -> Tensor:
        """Read a tensor, or the slice `box` of it. All weights are read here, so here NaN is refused."""
        file = self._file_by_name[name]
        tensor = file.read(name, box)
        if not is_finite(tensor):
            raise UserError(
                f"{file.path}: {name} is not finite. It holds NaN or infinity, so the file is damaged or its training "
                "diverged. Use another checkpoint."
            )
        return tensor

    def fingerprint(self) -> str:
        """Return a hash of every tensor's name, dtype and shape, and of samples of its bytes.

        It does not depend on how the tensors are spread over files, and reads about 30 MB of a 7B model.
        """
        digest = hashlib.sha256()
        for name, spec in sorted(self.specs.items()):
            digest.update(f"{name} {spec.dtype} {spec.shape}".encode())
            digest.update(self._file_by_name[name].sample(name))
        return digest.hexdigest()

    def copy(self, folder: Path, out: Path, edits: Edits) -> None:
        """Copy these files from `folder` to the same places in `out`, with the tensors in `edits` replaced."""
        for file in self.files:
            destination = out / file.path.relative_to(folder)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file_edits = {name: edit for name, edit in edits.items() if self._file_by_name[name] is file}
            file.copy(destination, file_edits)


def open_shards(folder: Path) -> Sequence[TensorFile]:
    """Open the files that hold a model's main weights."""
    for name in _RLINF_FILES:
        if (folder / name).exists():
            return [TorchFile(folder / name)]

    names = _find_shard_names(folder)
    if names:
        return [SafetensorsFile(folder / name) for name in names]

    if any((folder / marker).exists() for marker in _JAX_MARKERS):
        raise UserError(
            f"{folder} is a JAX checkpoint. Convert it with openpi's examples/convert_jax_model_to_pytorch.py."
        )
    raise UserError(f"{folder} holds no weights: model.safetensors is missing. Name a checkpoint's folder.")


def _find_shard_names(folder: Path) -> list[str]:
    """Return the single model file, else the shards that the index lists, else all the safetensors files."""
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(path.name for path in folder.glob("*.safetensors") if not _NOT_A_SHARD.match(path.name))

    weight_map = read_json(index).get("weight_map", {})
    names = sorted({str(name) for name in weight_map.values()})
    if any(Path(name).name != name for name in names):
        raise UserError(f"{index} names files outside its folder.")
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise UserError(f"{folder} is missing the shard {', '.join(missing)}. Copy or download the whole checkpoint.")
    return names
