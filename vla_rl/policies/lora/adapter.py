"""Adapter folders in peft's format."""

import math
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from vla_rl.config import schema
from vla_rl.errors import UserError, name_some
from vla_rl.files import read_json
from vla_rl.model_files.card import read_card
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.model_files.weights import Weights
from vla_rl.policies.base import Policy
from vla_rl.policies.lora.inject import add_lora

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
UPSTREAM_FOLDER = "lora_adapter"  # where OFT's trainer puts the adapter, beside the merged shards
_PREFIX = "base_model.model."
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias", "alora_invocation_tokens")


def save_adapter(folder: Path, policy: Policy, trained: dict[str, Tensor], lora: schema.Lora, base: str) -> None:
    """`trained` maps the names of the policy's trainable parameters to their values: LoRA halves, or whole tensors."""
    from peft import LoraConfig

    tensors, adapted, whole = {}, set(), set()
    for name, tensor in trained.items():
        if half := re.fullmatch(r"(.+)\.(lora_[AB])\.default\.weight", name):
            adapted.add(policy.stored_name(half[1]))
            tensors[f"{_PREFIX}{policy.stored_name(half[1])}.{half[2]}.weight"] = tensor
        else:
            whole.add(policy.stored_name(name).rpartition(".")[0])
            tensors[f"{_PREFIX}{policy.stored_name(name)}"] = tensor
    config = LoraConfig(r=lora.rank, lora_alpha=lora.scale * lora.rank, target_modules=sorted(adapted))  # type: ignore[arg-type]
    config.base_model_name_or_path, config.modules_to_save = base, sorted(whole) or None
    config.save_pretrained(str(folder))
    save_file(tensors, folder / TENSOR_FILE, metadata={"format": "pt"})


def is_adapter(folder: Path) -> bool:
    """Some trainers put an adapter and the merged model in one folder. That folder is a model."""
    return (folder / CONFIG_FILE).is_file() and not any(folder.glob("model*.safetensors"))


class Adapter:
    """An adapter folder, ours or another trainer's. Modules are named as the base's files name them."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG_FILE).is_file():
            raise UserError(
                f"{folder} is not an adapter: it has no {CONFIG_FILE}. A run keeps its own in latest/adapter."
            )
        self.folder, self.card = folder, read_card(folder)
        self._settings = settings = read_json(folder / CONFIG_FILE)
        numbers = [settings.get(key) for key in ("r", "lora_alpha")]
        if settings.get("peft_type") != "LORA" or not all(isinstance(n, int | float) and n > 0 for n in numbers):
            raise UserError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
        if unsupported := [key for key in _UNSUPPORTED if settings.get(key)]:
            raise UserError(f"{folder} uses {', '.join(unsupported)}. Only plain LoRA is supported.")
        self.rank: int = settings["r"]
        self.scale: float = settings["lora_alpha"] / (math.sqrt(self.rank) if settings.get("use_rslora") else self.rank)
        self.weights = Weights([SafetensorsFile(folder / TENSOR_FILE)])
        self.modules: set[str] = set()
        self.replaced: dict[str, str] = {}  # whole tensors that it brings: the base's name for each, and its own
        for key in self.weights.specs:
            name = key.removeprefix(_PREFIX)
            if half := re.fullmatch(r"(.+)\.lora_[AB]\.weight", name):
                self.modules.add(half[1])
            elif not name.startswith("value_head."):  # RLinf saves its critic with the adapter
                self.replaced[name.replace(".base_layer.", ".")] = key

    @property
    def home(self) -> Path:
        """Where the files that were trained with it lie. OFT keeps its heads and statistics one folder up."""
        folder = self.folder.resolve()
        return folder.parent if folder.name == UPSTREAM_FOLDER else folder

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
                f"{self.folder} was trained on other weights than {folder}. Its base was {self.card.base.path}."
            )
        wanted = {name: self.weights.specs[key].shape for name, key in self.replaced.items()}
        for module in self.modules:
            down, up = (self.weights.specs.get(key) for key in self._keys(module))
            if down is None or up is None or down.shape[:1] != (self.rank,) or up.shape[1:2] != (self.rank,):
                raise UserError(f"{self.folder}: {module} needs both lora_A and lora_B, of rank {self.rank}.")
            wanted[f"{module}.weight"] = (up.shape[0], *down.shape[1:])
        if misfits := [
            name for name, shape in wanted.items() if name not in base.specs or base.specs[name].shape != shape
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
        """Add it to a policy as peft layers, so that none of its effect is lost to rounding. It replaces an earlier
        adapter of the same run, and changes nothing until all of it has been read."""

        def stored(name: str) -> str:
            return policy.stored_name(name.replace(".base_layer", ""))

        parameters = {stored(name): parameter for name, parameter in policy.named_parameters()}
        layers = {stored(name): name for name, m in policy.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
        if strangers := (self.modules - layers.keys()) | (self.replaced.keys() - parameters.keys()):
            raise UserError(
                f"{self.folder} changes {name_some(strangers)}, which {policy.family} cannot adapt. Merge it first."
            )
        replaced = {name: self.weights.read(key) for name, key in self.replaced.items()}
        halves = {layers[module]: self.halves(module) for module in sorted(self.modules)}
        for name, values in replaced.items():
            parameters[name].data = values.to(policy.device, torch.promote_types(values.dtype, parameters[name].dtype))
        if new := [layer for layer in halves if not layer.endswith(".base_layer")]:
            add_lora(policy, new, self.rank, self.scale)
        for layer, pair in halves.items():
            for half, values in zip("AB", pair, strict=True):
                policy.get_parameter(f"{layer.removesuffix('.base_layer')}.lora_{half}.default.weight").copy_(values)

    @staticmethod
    def _keys(module: str) -> tuple[str, str]:
        return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"
