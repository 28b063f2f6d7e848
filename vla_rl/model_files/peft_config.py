"""peft's `adapter_config.json`. Every key is honoured, known to have no effect on a trained adapter, or refused."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError
from vla_rl.files import read_json

CONFIG_FILE = "adapter_config.json"

# These steer training or initialisation alone, or they choose tensors that the adapter's file then holds.
_WITHOUT_EFFECT = {
    "auto_mapping", "peft_type", "peft_version", "task_type", "inference_mode", "runtime_config", "merge_weights",
    "lora_dropout", "bias", "ensure_weight_tying", "megatron_core", "qalora_group_size",
    "init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
}  # fmt: skip
_UNSUPPORTED = {
    "alora_invocation_tokens": "which applies the adapter to some tokens only",
    "arrow_config": "which routes each token among several adapters",
    "enable_lora": "which adapts parts of a fused layer",
    "fan_in_fan_out": "for layers that store their weights transposed",
    "kasa_config": "which truncates the base's weights",
    "layer_replication": "which changes the network's depth",
    "megatron_config": "for Megatron's parallel layers",
    "monteclora_config": "which samples the adapter's weights",
    "target_parameters": "which adapts parameters in place of layers",
    "use_bdlora": "whose matrices are block-diagonal",
    "use_qalora": "for quantised layers",
    "velora_config": "which keeps tensors of its own",
}
# The other values of `init_lora_weights` move a part of the base's weights into the adapter, or quantise them.
_INITIALISATIONS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression ({error}).") from None
    return pattern


_Pattern = Annotated[str, AfterValidator(_check_pattern)]


class PeftConfig(Section):
    """The keys that decide what an adapter's tensors mean. Modules have the names that the adapter's file uses."""

    r: PositiveInt
    lora_alpha: PositiveFloat
    rank_pattern: dict[_Pattern, PositiveInt] = {}  # noqa: RUF012
    alpha_pattern: dict[_Pattern, PositiveFloat] = {}  # noqa: RUF012
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []  # noqa: RUF012
    modules_to_save: list[str] = []  # noqa: RUF012
    base_model_name_or_path: str | None = None
    revision: str | None = None
    target_modules: _Pattern | list[str] | None = None
    exclude_modules: _Pattern | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: _Pattern | list[_Pattern] | None = None

    def rank_of(self, module: str) -> int:
        return int(_look_up(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        """Return the factor of B @ A in a module."""
        rank = self.rank_of(module)
        alpha = _look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def token_indices_of(self, module: str) -> list[int]:
        """Return the rows of an embedding that were trained."""
        if isinstance(self.trainable_token_indices, list):
            return self.trainable_token_indices
        for name, indices in self.trainable_token_indices.items():
            if module.endswith(name):
                return indices
        return []

    def targets(self, module: str) -> bool:
        """Return whether peft would put LoRA on a module. A config that names no targets leaves that to the tensors."""
        from peft.tuners.tuners_utils import check_target_module_exists

        if self.target_modules in (None, "all-linear"):
            return True
        # A layer of ours may have LoRA and also a part that is saved whole, and peft would not count that as a target.
        config = self.model_copy(update={"modules_to_save": []})
        return bool(check_target_module_exists(config, module))


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / CONFIG_FILE
    content = read_json(path)
    if content.get("peft_type") != "LORA":
        raise UserError(f"{path} does not describe a LoRA adapter: its peft_type is {content.get('peft_type')!r:.40}.")
    _check_initialisation(path, content.get("init_lora_weights"))

    honoured = {}
    for key, value in content.items():
        if key in PeftConfig.model_fields and value is not None:
            honoured[key] = value
        elif value and key not in _WITHOUT_EFFECT:
            raise UserError(_explain_unsupported(path, key))
    return validate(PeftConfig, honoured, str(path))


def _check_initialisation(path: Path, method: Any) -> None:
    if isinstance(method, str):
        method = method.lower()
    if method not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
        raise UserError(
            f"{path} has init_lora_weights={method}, which changes the base's weights before training. Merge the "
            "adapter with peft, or save it as plain LoRA with peft's path_initial_model_for_weight_conversion."
        )


def _explain_unsupported(path: Path, key: str) -> str:
    if key in _UNSUPPORTED:
        return f"{path} uses {key}, {_UNSUPPORTED[key]}. That is not supported."
    return f"{path} sets {key}, which this release does not know. Remove it if it has no effect on the trained model."


def _look_up(patterns: dict[str, Any], module: str, default: float) -> float:
    """Return the value of the first pattern that matches the end of a module's name, from a dot on."""
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default
