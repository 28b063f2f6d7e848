"""All of a checkpoint's tensors under one set of names, whichever files its layout spreads them over."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import Box, Edits, SafetensorsFile, TensorFile, TensorSpec, TorchFile

EXPLORATION_FILE = "exploration.safetensors"  # ours: learned noise scales, which no published layout has a place for
_RLINF_FILES = ("model_state_dict/full_weights.pt", "actor/model_state_dict/full_weights.pt")
_JAX_SIGNS = ("params", "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt")


class Weights:
    """Where two files hold a name, the later one's tensor counts."""

    def __init__(self, files: Sequence[TensorFile]) -> None:
        self.files = files
        self._homes = {name: file for file in files for name in file.specs}
        self.specs: dict[str, TensorSpec] = {name: file.specs[name] for name, file in self._homes.items()}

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


def open_shards(folder: Path) -> Sequence[TensorFile]:
    """Open the files that hold a model's main weights."""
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
