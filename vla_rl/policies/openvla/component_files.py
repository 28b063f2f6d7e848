"""The files in which OpenVLA-OFT keeps its components beside the shards: heads, projectors and the FiLM backbone."""

import math
import re
import warnings
from functools import partial
from pathlib import Path

from vla_rl.errors import UserError
from vla_rl.model_files import card
from vla_rl.model_files.peft_config import read_peft_config
from vla_rl.model_files.tensor_files import TensorFile, TorchFile
from vla_rl.model_files.unmerged_lora import UnmergedLoraFile, without_peft_wrappers
from vla_rl.model_files.weights import Weights
from vla_rl.policies.source import Source

COMPONENT_FILES = "*--*_checkpoint.pt"  # the component and the training step, as in action_head--150000_checkpoint.pt
FILM_PREFIX = "vision_backbone.vision_backbone."  # FiLM wraps the backbone, so a whole model's names have this
_HIGHEST_FILM_ALPHA = 16  # OFT's trainer takes the rank for LoRA's alpha, up to this


def find_component_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(COMPONENT_FILES) if not path.name.startswith("."))


def component_name(path: Path) -> str:
    """Return the name of the module that a component file holds, such as `action_head`."""
    return path.name.partition("--")[0]


def has_module(source: Source, module: str) -> bool:
    """Return whether the checkpoint holds any tensor of a module, in its shards or in a component file."""
    return any(name.startswith(f"{module}.") for name in source.weights.specs)


def open_component_files(folder: Path) -> list[TensorFile]:
    """Open the folder's component files. Each gives its tensors under their names in the whole policy."""
    paths = find_component_files(folder)
    _check_steps(folder, paths)
    _warn_of_misnamed(folder, paths)
    files: list[TensorFile] = []
    for path in paths:
        component = component_name(path)
        if component == "vision_backbone":
            files.append(_open_film_backbone(path))
        else:
            files.append(TorchFile(path, partial(_full_name, component)))
    return files


def _check_steps(folder: Path, paths: list[Path]) -> None:
    """Refuse components of several steps. In a checkpoint of ours, a new head may lie beside the base's projector."""
    components = {component_name(path) for path in paths}
    steps = {path.name.partition("--")[2] for path in paths}
    is_ours = (folder / card.FILE).exists()
    if len(components) < len(paths) or (len(steps) > 1 and not is_ours):
        names = ", ".join(path.name for path in paths)
        raise UserError(f"{folder} holds components of several steps: {names}. Keep those that belong to its shards.")


def _warn_of_misnamed(folder: Path, paths: list[Path]) -> None:
    """Without FiLM's file, the rest is a whole model, which acts otherwise."""
    for path in sorted(set(folder.glob("*.pt")) - set(paths)):
        if path.name.startswith(("vision_backbone", "action_head", "proprio_projector")):
            warnings.warn(f"{path} is not read. A component's file is named NAME--STEP_checkpoint.pt.", stacklevel=1)


def _full_name(component: str, key: str) -> str:
    return f"{component}.{key.removeprefix('module.')}"


def _without_wrappers(key: str) -> str:
    """Remove what the wrappers of distributed training, FiLM and LoRA add to a tensor's name."""
    return without_peft_wrappers(re.sub(r"(?<=\d)\.block\b", "", key.removeprefix("module.")))


def _open_film_backbone(path: Path) -> TensorFile:
    """Open OFT's vision backbone with FiLM, which wraps each block and holds LoRA that was never merged."""
    file = TorchFile(path)
    adapter_config = path.parent / "lora_adapter" / "adapter_config.json"
    config = read_peft_config(adapter_config.parent) if adapter_config.exists() else None
    if config and config.alpha_pattern:
        raise UserError(f"{adapter_config} sets alpha_pattern, which is not supported for the LoRA in {path.name}.")

    def scale_of(layer: str, rank: int) -> float:
        alpha = config.lora_alpha if config else min(rank, _HIGHEST_FILM_ALPHA)
        return alpha / (math.sqrt(rank) if config and config.use_rslora else rank)

    # A merge leaves the adapter's config behind, so it must not depend on one that departs from the trainer's rule.
    is_usual = config is None or (config.lora_alpha == min(config.r, _HIGHEST_FILM_ALPHA) and not config.use_rslora)
    return UnmergedLoraFile(file, Weights([file]), _without_wrappers, scale_of, copy_merges_all=not is_usual)
