"""LoRA through peft, and adapter folders in peft's format."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from torch import Tensor

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.policies.base import Policy
from vla_rl.policies.card import read_card
from vla_rl.policies.source import name_some
from vla_rl.policies.weights import Weights

if TYPE_CHECKING:
    from peft import LoraConfig

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias", "alora_invocation_tokens")


def _config(targets: list[str], rank: int, alpha: float) -> "LoraConfig":
    from peft import LoraConfig  # takes seconds, and a merged checkpoint does without it

    return LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)  # type: ignore[arg-type]


def add_lora(policy: Policy, targets: list[str], rank: int, alpha: float) -> None:
    """Add float32 adapters in place. They change nothing yet, and only they are trainable."""
    from peft import inject_adapter_in_model

    # As one pattern: peft matches a list's entries against the ends of names, which can catch other modules.
    config = _config(targets, rank, alpha)
    config.target_modules = "|".join(map(re.escape, targets))
    inject_adapter_in_model(config, policy)
    for name, parameter in policy.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()


def save_adapter(folder: Path, policy: Policy, trained: dict[str, Tensor], rank: int, alpha: float, base: str) -> None:
    """`trained` maps the names of the policy's trainable parameters to their whole values."""
    tensors, targets = {}, set()
    for name, tensor in trained.items():
        module, half = re.split(r"\.(lora_[AB])\.default\.weight", name)[:2]
        targets.add(policy.stored_name(module))
        tensors[f"{_PREFIX}{policy.stored_name(module)}.{half}.weight"] = tensor.contiguous()
    config = _config(sorted(targets), rank, alpha)
    config.base_model_name_or_path = base
    config.save_pretrained(str(folder))
    save_file(tensors, folder / _TENSORS, metadata={"format": "pt"})


def is_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and not (folder / "config.json").is_file()


class Adapter:
    """An adapter folder, ours or another trainer's. Modules are named as the base's files name them."""

    def __init__(self, folder: Path) -> None:
        if not (folder / _CONFIG).is_file():
            raise UserError(
                f"{folder} is not an adapter: it has no {_CONFIG}. A run keeps its adapter in latest/adapter."
            )
        self.folder, self.card = folder, read_card(folder)
        self._settings = settings = read_json(folder / _CONFIG)
        if settings.get("peft_type") != "LORA" or not all(
            isinstance(settings.get(k), int | float) for k in ("r", "lora_alpha")
        ):
            raise UserError(f"{folder / _CONFIG} does not describe a LoRA adapter.")
        if unsupported := [key for key in _UNSUPPORTED if settings.get(key)]:
            raise UserError(f"{folder} uses {', '.join(unsupported)}. Only plain LoRA is supported.")
        self.rank: int = settings["r"]
        self.scale: float = settings["lora_alpha"] / (math.sqrt(self.rank) if settings.get("use_rslora") else self.rank)
        self.weights = Weights([folder / _TENSORS])
        self.modules: list[str] = []
        self.replaced: dict[str, str] = {}  # whole tensors that it brings: the base's name, and its own
        for key in self.weights.stored:
            name = key.removeprefix(_PREFIX)
            if half := re.fullmatch(r"(.+)\.lora_[AB]\.weight", name):
                self.modules += [half[1]] if half[1] not in self.modules else []
            else:
                self.replaced[name.replace(".base_layer.", ".")] = key

    def base(self) -> str:
        if self.card.base:
            return self.card.base.locate(self.folder)
        if named := self._settings.get("base_model_name_or_path"):
            return str(named)
        raise UserError(f"{self.folder} does not name its base. Give the base checkpoint as well.")

    def check(self, folder: Path, base: Weights) -> None:
        """Refuse a base that this adapter was not made for."""
        if self.weights.fingerprint() in read_card(folder).merged:
            raise UserError(f"{self.folder} is already merged into {folder}. Applying it again would double it.")
        if self.card.base and self.card.base.fingerprint != base.fingerprint():
            raise UserError(
                f"{self.folder} was trained on other weights than those in {folder}. Its base was {self.card.base.path}."
            )
        wanted = {name: self.weights.stored[key].shape for name, key in self.replaced.items()}
        for module in self.modules:
            down, up = (self.weights.stored.get(key) for key in self._keys(module))
            if down is None or up is None or down.shape[0] != self.rank or up.shape[1] != self.rank:
                raise UserError(f"{self.folder}: {module} needs both lora_A and lora_B, of rank {self.rank}.")
            wanted[f"{module}.weight"] = (up.shape[0], *down.shape[1:])
        if misfits := [
            name for name, shape in wanted.items() if name not in base.stored or base.stored[name].shape != shape
        ]:
            raise UserError(
                f"{self.folder} does not fit {folder}, which has no tensor of the right shape for {name_some(misfits)}."
            )

    def halves(self, module: str) -> tuple[Tensor, Tensor]:
        """A [rank, inputs, ...] and B [outputs, rank, ...], in float32."""
        down, up = (self.weights.read(key).float() for key in self._keys(module))
        return down, up

    @torch.no_grad()
    def attach(self, policy: Policy) -> None:
        """Add it to a policy as peft layers, leaving the base's weights unrounded."""
        parameters = {policy.stored_name(name): parameter for name, parameter in policy.named_parameters()}
        for name, key in self.replaced.items():
            parameters[name].copy_(self.weights.read(key))
        names = {policy.stored_name(name): name for name, _ in policy.named_modules()}
        add_lora(policy, [names[module] for module in self.modules], self.rank, self.scale * self.rank)
        for module in self.modules:
            for half, values in zip("AB", self.halves(module), strict=True):
                policy.get_parameter(f"{names[module]}.lora_{half}.default.weight").copy_(values)

    @staticmethod
    def _keys(module: str) -> tuple[str, str]:
        return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"
