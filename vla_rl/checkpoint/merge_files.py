"""Which files, besides the weights, a merged checkpoint takes from its base and from its adapter."""

import os
import shutil
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from vla_rl.errors import UserError
from vla_rl.model_files import peft_config, rlinf
from vla_rl.model_files.hub import EXPORTED_FILES
from vla_rl.model_files.shards import SHARD_FILES
from vla_rl.model_files.weights import MODULE_FILES, Weights
from vla_rl.policies.lora.adapter import TENSOR_FILES, UPSTREAM_FOLDER
from vla_rl.policies.registry import companion_patterns, extra_weight_files
from vla_rl.policies.source import CONFIG_FILE, has_model_config

# An adapter beside the base's shards is already merged into them, and would invite a second merge.
_ADAPTER_FILES = (UPSTREAM_FOLDER, peft_config.CONFIG_FILE, *TENSOR_FILES)
# What RLinf, verl, LeRobot, openpi, transformers, accelerate and DeepSpeed keep for resuming, and the logs of `sft`. It
# can be large, and belongs to the weights before the merge.
_TRAINER_STATE = (
    *rlinf.TRAINING_STATE_FOLDERS, "*.distcp", "*_world_size_*_rank_*.pt", "training_state", "train_state",
    "optimizer*.pt", "optimizer*.bin", "optimizer*.safetensors", "scheduler.pt", "scheduler.bin", "scaler.pt",
    "rng_state*", "random_states_*.pkl", "trainer_state.json", "training_args.bin",
    "global_step*", "checkpoint-[0-9]*", "wandb",
    "sft.json", "metrics.jsonl", "report.html", "tensorboard", "wandb_id.txt",
)  # fmt: skip
# A subfolder with one of these is a run, a result or another model that was put beside the base's files.
_OUTPUT_MARKERS = ("report.html", "episodes.jsonl", "metrics.jsonl", "vla_rl.json")


def copy_base_files(base: Path, out: Path, weights: Weights) -> None:
    """Copy all that belongs to the model in `base`, but for the files of its `weights`."""
    weight_files = {file.path for file in weights.files}
    out.mkdir(exist_ok=True)
    for path in _walk(base, enclosing=[base.resolve(), out.resolve()]):
        if path not in weight_files and not _is_unused_shard(path, base, weights):
            destination = out / path.relative_to(base)
            destination.parent.mkdir(parents=True, exist_ok=True)
            _copy(path, destination)


def copy_companion_files(home: Path, out: Path) -> None:
    """Copy the files that were trained with an adapter, such as action heads. They replace the base's."""
    patterns = [*MODULE_FILES.values(), *companion_patterns(home)]
    if has_model_config(home):
        patterns.append(CONFIG_FILE)
    weight_files = {file.path: file for file in extra_weight_files(home)}

    for pattern in patterns:
        companions = [path for path in home.glob(pattern) if not _is_hidden(path.relative_to(home))]
        if not companions:
            continue
        for outdated in list(out.glob(pattern)):
            outdated.unlink()
        for path in companions:
            destination = out / path.relative_to(home)
            destination.parent.mkdir(parents=True, exist_ok=True)
            if path in weight_files:
                weight_files[path].copy(destination, {})
            else:
                _copy(path, destination)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _walk(folder: Path, enclosing: Collection[Path]) -> Iterator[Path]:
    """Yield the files to copy, following links. A folder that holds one of `enclosing` would never end."""
    for path in sorted(folder.iterdir()):
        if any(path.match(pattern) for pattern in (".*", *_ADAPTER_FILES, *_TRAINER_STATE)):
            continue
        target = Path(os.path.realpath(path))
        if path.is_file():
            yield path
        elif not path.is_dir():
            warnings.warn(f"{path} is a broken link or a loop of links, and is left out of the merge.", stacklevel=1)
        elif any((path / name).exists() for name in _OUTPUT_MARKERS):
            continue
        elif not any(inner.is_relative_to(target) for inner in enclosing):
            yield from _walk(path, [*enclosing, target])


def _is_unused_shard(path: Path, base: Path, weights: Weights) -> bool:
    """Return whether a file is another copy of the weights, or its index. Other loaders might take it, unmerged."""
    if any(path.relative_to(base).match(pattern) for pattern in EXPORTED_FILES):
        return True
    if path.parent != base or not any(path.match(pattern) for pattern in SHARD_FILES):
        return False
    first_shard = weights.files[0].path
    is_index_in_use = path.name.endswith(f"{first_shard.suffix}.index.json")
    return not is_index_in_use


def _copy(source: Path, destination: Path) -> None:
    """Copy the content alone: the source may be read-only, or link into the hub's cache."""
    if not os.access(source, os.R_OK):
        raise UserError(f"{source} cannot be read, and the merged model needs a copy of it.")
    shutil.copyfile(source, destination)
