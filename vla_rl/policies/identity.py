"""What a checkpoint is, by content: the checksums of the files that can decide its actions."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from vla_rl.model_files import peft_config
from vla_rl.model_files.checksums import Checksums, checksum_files
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import UPSTREAM_FOLDER
from vla_rl.policies.registry import open_weights
from vla_rl.policies.source import STATISTICS_FILE

# A plug-in family may read any file, so every one counts but these: pages, pictures, logs and a trainer's own state.
_IRRELEVANT = (
    ".*", "*~", "*.bak", "*.md", "*.html", "*.log", "*.out", "*.csv", "*.jsonl", "*.ipynb", "*.png", "*.jpg", "*.gif",
    "*.mp4", "*.zip", "*.tar*", "LICENSE*", "NOTICE*", "notes*", "dataset.json", "optimizer*", "scheduler*",
    "sft.json", "wandb_id.txt",
)  # fmt: skip


def checkpoint_files(checkpoint: Checkpoint, borrowed_files: Mapping[str, Path] | None = None) -> dict[str, Path]:
    """Return the files of the weights, configs, statistics and tokenizer, by names that a move does not change.

    `borrowed_files` are those that a loaded policy took from elsewhere.
    """
    weight_files = [file.path for file in open_weights(checkpoint.folder).files]
    paths = _relevant_files(checkpoint.folder, weight_files)
    adapter = checkpoint.adapter
    if adapter:
        for folder in (adapter.home, adapter.folder):
            paths |= {f"adapter/{name}": path for name, path in _relevant_files(folder).items()}
    return paths | name_borrowed_files(borrowed_files or {})


def name_borrowed_files(borrowed_files: Mapping[str, Path]) -> dict[str, Path]:
    return {f"borrowed/{name}": path for name, path in borrowed_files.items()}


def checkpoint_checksums(checkpoint: Checkpoint) -> Checksums:
    return checksum_files(checkpoint_files(checkpoint))


def checkpoint_identity(checksums: Checksums) -> str:
    """Return one checksum of a result of `checkpoint_checksums`."""
    return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()


def _relevant_files(folder: Path, weight_files: Iterable[Path] = ()) -> dict[str, Path]:
    """Subfolders count only for weights and statistics, since people keep results and other saves in them."""
    top_level = [path for path in folder.iterdir() if path.is_file() and not any(map(path.match, _IRRELEVANT))]
    statistics = [path for depth in range(1, 5) for path in folder.glob("*/" * depth + STATISTICS_FILE)]
    lora_configs = folder.glob(f"{UPSTREAM_FOLDER}/{peft_config.CONFIG_FILE}")  # it scales LoRA that weights still hold
    paths = {}
    for path in (*top_level, *statistics, *lora_configs, *weight_files):
        name = path.relative_to(folder) if path.is_relative_to(folder) else path.name
        paths[str(name)] = path
    return paths
