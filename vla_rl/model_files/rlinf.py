"""RLinf's saves, which lie in `LOG_PATH/EXPERIMENT/checkpoints/global_step_N/`, and the config of their run."""

import os
import warnings
from pathlib import Path
from typing import Any

import yaml

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError
from vla_rl.model_files import peft_config
from vla_rl.model_files.card import read_card
from vla_rl.model_files.peft_config import PeftConfig, read_peft_config
from vla_rl.model_files.tensor_files import is_present

# The one file of weights, from `global_step_N/` and from each folder below it.
WEIGHT_FILES = ("model_state_dict/full_weights.pt", "actor/model_state_dict/full_weights.pt", "full_weights.pt")
# Where RLinf 0.1, and the commits soon after it, wrote shards and the base's JSON files instead.
MODEL_FOLDERS = ("actor/model", "actor/huggingface_model")
TRAINING_STATE_FOLDERS = ("dcp_checkpoint", "local_shard_checkpoint")
_RUN_CONFIGS = ("config.yaml", "tensorboard/config.yaml", "tensorboard/all/config.yaml")
_LEVELS_TO_STEP = 2  # up from the weights
_LEVELS_TO_LOG_PATH = 3  # up from the step


class RunConfig(Section):
    """The keys of a run's `actor.model` that decide how its saves are read."""

    model_type: str | None = None
    model_path: str | None = None
    lora_path: str | None = None
    implement_version: str = "rlinf"
    unnorm_key: str | None = None
    num_action_chunks: int | None = None
    num_images_in_input: int | None = None
    num_steps: int | None = None
    openpi: dict[str, Any] = {}  # noqa: RUF012  (pi0's own keys)


def find_run_config(folder: Path) -> RunConfig | None:
    """Return the config of the run that wrote a save, if the save still lies in that run's folder."""
    step = _find_step_folder(folder)
    if step is None:
        return None
    for parent in (step, *step.parents[:_LEVELS_TO_LOG_PATH]):
        for name in _RUN_CONFIGS:
            model = _read_actor_model(parent / name, step)
            if model:
                keys = {key: model[key] for key in RunConfig.model_fields if model.get(key) is not None}
                return validate(RunConfig, keys, f"actor.model in {parent / name}")
    return None


def find_lora_config(folder: Path) -> PeftConfig | None:
    """Return the config of the LoRA layers in the save in `folder`, or None if their alpha equals their rank.

    RLinf gives new layers that alpha. A run that continues the adapter `lora_path` keeps that adapter's.
    """
    if read_card(folder).merged:  # a merge leaves the layers at zero
        return None
    if is_present(folder / peft_config.CONFIG_FILE):
        return read_peft_config(folder)

    run = find_run_config(folder)
    if run is None:
        warnings.warn(
            f"{folder} holds unmerged LoRA layers, and does not record their lora_alpha. It is taken to be the rank, "
            f"as in RLinf. If the run set lora_path, copy that adapter's {peft_config.CONFIG_FILE} into the folder.",
            stacklevel=1,
        )
        return None
    if run.lora_path is None:
        return None
    if not os.path.isfile(Path(run.lora_path, peft_config.CONFIG_FILE)):  # noqa: PTH113  (it may not be permitted)
        raise UserError(
            f"{folder} continues the adapter {run.lora_path} (lora_path), whose lora_alpha it needs. "
            f"Copy that adapter's {peft_config.CONFIG_FILE} into the folder."
        )
    return read_peft_config(Path(run.lora_path))


def _find_step_folder(folder: Path) -> Path | None:
    """Return the `global_step_N/` that a folder lies in, or that it links to, as one prepared for a dataset does."""
    links = [
        folder / "actor",
        folder / "model_state_dict",
        folder / "full_weights.pt",
        *folder.glob("model*.safetensors"),
    ]
    for start in (folder, *(Path(os.path.realpath(link)).parent for link in links if link.is_symlink())):
        for path in (start, *start.parents[:_LEVELS_TO_STEP]):
            if path.name.startswith("global_step_"):
                return path
    return None


def _read_actor_model(path: Path, step: Path) -> dict[str, Any] | None:
    """Return `actor.model` from a YAML file, if it is RLinf's config of the experiment that the save `step` is from."""
    try:
        config = yaml.safe_load(path.read_bytes())
        model = dict(config["actor"]["model"])
        experiment = config.get("runner", {}).get("logger", {}).get("experiment_name")
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError):
        return None  # it is missing, or another program's
    # Experiments that share a log path overwrite each other's config.
    is_in_experiment_folder = step.parent.name == "checkpoints"
    if experiment and is_in_experiment_folder and step.parents[1].name != str(experiment):
        return None
    return model
