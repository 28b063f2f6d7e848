"""Reading and writing adapter folders in peft's format."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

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
from vla_rl.policies.lora.inject import DEFAULT_ADAPTER, add_lora

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"
UPSTREAM_FOLDER = "lora_adapter"  # where OpenVLA-OFT's trainer puts the adapter, beside the merged shards

_KEY_PREFIX = "base_model.model."  # peft starts every key in the tensor file with this
_LORA_KEY = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")  # in the file, after the prefix
_LORA_PARAMETER = re.compile(rf"(?P<module>.+)\.(?P<matrix>lora_[AB])\.{DEFAULT_ADAPTER}\.weight")  # in a policy
_UNSUPPORTED_SETTINGS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "lora_bias",
    "alora_invocation_tokens",
)


class LoraMatrices(NamedTuple):
    """One layer's LoRA weights. They add `scale * B @ A` to the layer's weight."""

    lora_a: Tensor  # [rank, inputs, ...]
    lora_b: Tensor  # [outputs, rank, ...]


def save_adapter(folder: Path, policy: Policy, trained: dict[str, Tensor], lora: schema.Lora, base: str) -> None:
    """Write an adapter for the checkpoint `base`.

    `trained` maps the names of the policy's trainable parameters to their values, which are LoRA matrices or fully
    fine-tuned tensors.
    """
    from peft import LoraConfig

    tensors = {}
    lora_modules = set()
    fully_tuned_modules = set()
    for name, tensor in trained.items():
        match = _LORA_PARAMETER.fullmatch(name)
        if match:
            module = policy.stored_name(match["module"])
            lora_modules.add(module)
            tensors[_lora_key(module, match["matrix"])] = tensor
        else:
            stored_name = policy.stored_name(name)
            module, _, _ = stored_name.rpartition(".")
            fully_tuned_modules.add(module)
            tensors[_KEY_PREFIX + stored_name] = tensor

    alpha = lora.scale * lora.rank
    config = LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=sorted(lora_modules))  # type: ignore[arg-type]
    config.base_model_name_or_path = base
    config.modules_to_save = sorted(fully_tuned_modules) or None
    config.save_pretrained(str(folder))
    save_file(tensors, folder / TENSOR_FILE, metadata={"format": "pt"})


def is_adapter(folder: Path) -> bool:
    """Return whether a folder is an adapter. One that also holds the merged model, as some trainers save it, is not."""
    return (folder / CONFIG_FILE).is_file() and not any(folder.glob("model*.safetensors"))


class Adapter:
    """An adapter folder, from vla-rl or another trainer. Modules and tensors have the names of the base's files."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG_FILE).is_file():
            raise UserError(
                f"{folder} is not an adapter: it has no {CONFIG_FILE}. A run keeps its own in latest/adapter."
            )
        self.folder = folder
        self.card = read_card(folder)
        self._config = _read_config(folder)
        self.rank: int = self._config["r"]
        alpha_divisor = math.sqrt(self.rank) if self._config.get("use_rslora") else self.rank
        self.scale: float = self._config["lora_alpha"] / alpha_divisor
        self.weights = Weights([SafetensorsFile(folder / TENSOR_FILE)])

        self.modules: set[str] = set()  # the layers that have LoRA matrices
        self.full_tensor_keys: dict[str, str] = {}  # the keys of fully fine-tuned tensors, by their names in the base
        for key in self.weights.specs:
            name = key.removeprefix(_KEY_PREFIX)
            match = _LORA_KEY.fullmatch(name)
            if match:
                self.modules.add(match["module"])
            elif not name.startswith("value_head."):  # RLinf saves its critic with the adapter
                self.full_tensor_keys[name.replace(".base_layer.", ".")] = key

    @property
    def home(self) -> Path:
        """The folder of the files trained with it. OpenVLA-OFT keeps its heads and statistics one level up."""
        folder = self.folder.resolve()
        return folder.parent if folder.name == UPSTREAM_FOLDER else folder

    def base(self) -> str:
        """Return the path or hub name of the checkpoint that this adapter was trained on."""
        if self.card.base:
            return self.card.base.locate(self.folder)
        name = self._config.get("base_model_name_or_path")
        if not name:
            raise UserError(f"{self.folder} does not name its base. Give the base checkpoint as well.")
        return str(name)

    def check(self, folder: Path, base: Weights) -> None:
        """Refuse the checkpoint in `folder`, whose weights are `base`, if this adapter was not made for it."""
        if self.weights.fingerprint() in read_card(folder).merged:
            raise UserError(f"{self.folder} is already merged into {folder}. Applying it again would double it.")
        if self.card.base and self.card.base.fingerprint != base.fingerprint():
            raise UserError(
                f"{self.folder} was trained on other weights than {folder}. Its base was {self.card.base.path}."
            )

        base_shapes = {name: spec.shape for name, spec in base.specs.items()}
        mismatched = [name for name, shape in self._expected_shapes().items() if base_shapes.get(name) != shape]
        if mismatched:
            names = name_some(mismatched)
            raise UserError(f"{self.folder} does not fit {folder}, which has no tensor of the right shape for {names}.")

    def read_lora(self, module: str) -> LoraMatrices:
        """Read a layer's LoRA matrices, in float32."""
        return LoraMatrices(
            lora_a=self.weights.read(_lora_key(module, "lora_A")).float(),
            lora_b=self.weights.read(_lora_key(module, "lora_B")).float(),
        )

    def read_full_tensor(self, name: str) -> Tensor:
        """Read the fully fine-tuned tensor that replaces the base's tensor `name`."""
        return self.weights.read(self.full_tensor_keys[name])

    @torch.no_grad()
    def attach(self, policy: Policy) -> None:
        """Add this adapter to a policy as peft layers, so that none of its effect is lost to rounding.

        It replaces an earlier adapter of the same run. The policy does not change until all of it has been read.
        """
        parameters = {_name_in_base(policy, name): parameter for name, parameter in policy.named_parameters()}
        layer_names = {}
        for name, layer in policy.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer_names[_name_in_base(policy, name)] = name
        unknown = (self.modules - layer_names.keys()) | (self.full_tensor_keys.keys() - parameters.keys())
        if unknown:
            raise UserError(
                f"{self.folder} changes {name_some(unknown)}, which {policy.family} cannot adapt. Merge it first."
            )

        full_tensors = {name: self.read_full_tensor(name) for name in self.full_tensor_keys}
        matrices_by_layer = {layer_names[module]: self.read_lora(module) for module in sorted(self.modules)}

        for name, tensor in full_tensors.items():
            parameter = parameters[name]
            wider_dtype = torch.promote_types(tensor.dtype, parameter.dtype)
            parameter.data = tensor.to(policy.device, wider_dtype)

        # A layer that already has LoRA weights is the `base_layer` of peft's wrapper.
        unwrapped_layers = [name for name in matrices_by_layer if not name.endswith(".base_layer")]
        if unwrapped_layers:
            add_lora(policy, unwrapped_layers, self.rank, self.scale)
        for name, matrices in matrices_by_layer.items():
            wrapper = name.removesuffix(".base_layer")
            policy.get_parameter(f"{wrapper}.lora_A.{DEFAULT_ADAPTER}.weight").copy_(matrices.lora_a)
            policy.get_parameter(f"{wrapper}.lora_B.{DEFAULT_ADAPTER}.weight").copy_(matrices.lora_b)

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape that the base must have for each tensor that this adapter changes."""
        adapter_shapes = {key: spec.shape for key, spec in self.weights.specs.items()}
        expected = {name: adapter_shapes[key] for name, key in self.full_tensor_keys.items()}
        for module in self.modules:
            shape_a = adapter_shapes.get(_lora_key(module, "lora_A"), ())  # [rank, inputs, ...]
            shape_b = adapter_shapes.get(_lora_key(module, "lora_B"), ())  # [outputs, rank, ...]
            a_has_rank = len(shape_a) > 0 and shape_a[0] == self.rank
            b_has_rank = len(shape_b) > 1 and shape_b[1] == self.rank
            if not (a_has_rank and b_has_rank):
                raise UserError(f"{self.folder}: {module} needs both lora_A and lora_B, of rank {self.rank}.")
            expected[f"{module}.weight"] = (shape_b[0], *shape_a[1:])
        return expected


def _read_config(folder: Path) -> dict[str, Any]:
    """Read peft's config, and refuse anything but plain LoRA."""
    config = read_json(folder / CONFIG_FILE)
    has_rank_and_alpha = _is_positive_number(config.get("r")) and _is_positive_number(config.get("lora_alpha"))
    if config.get("peft_type") != "LORA" or not has_rank_and_alpha:
        raise UserError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
    unsupported = [key for key in _UNSUPPORTED_SETTINGS if config.get(key)]
    if unsupported:
        raise UserError(f"{folder} uses {', '.join(unsupported)}. Only plain LoRA is supported.")
    return config


def _is_positive_number(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _lora_key(module: str, matrix: str) -> str:
    """Return the tensor file's key for the `matrix` of a layer, which is `lora_A` or `lora_B`."""
    return f"{_KEY_PREFIX}{module}.{matrix}.weight"


def _name_in_base(policy: Policy, name: str) -> str:
    """Return the name that the base's files have for a parameter or layer, whether or not peft has wrapped it."""
    return policy.stored_name(name.replace(".base_layer", ""))
