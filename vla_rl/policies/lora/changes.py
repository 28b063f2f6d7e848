"""What the tensors in an adapter's file do to the tensors of its base."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from vla_rl.model_files.peft_config import PeftConfig
from vla_rl.model_files.unmerged_lora import matrices_fit
from vla_rl.model_files.weights import Weights

KEY_PREFIX = "base_model.model."  # peft starts every key in the tensor file with this


class Role(Enum):
    """What a tensor is for. The value is how its key ends, after the module's name."""

    LORA_A = "lora_A.weight"
    LORA_B = "lora_B.weight"
    LORA_BIAS = "lora_B.bias"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    MAGNITUDE = "lora_magnitude_vector"  # DoRA's
    TOKEN_ROWS = "trainable_tokens_delta"  # despite the name, these replace the embedding's rows
    REPLACEMENT = "a fully fine-tuned tensor"


_LORA_ROLES = {Role.LORA_A, Role.LORA_B, Role.EMBEDDING_A, Role.EMBEDDING_B, Role.MAGNITUDE}
# What peft's wrappers and the adapter's name add to a key. Some versions and ways of saving leave them in it.
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)|\.default(?=(\.weight|\.bias)?$)")


class LoraMatrices(NamedTuple):
    """One layer's LoRA weights, in float32. They add `scale * B @ A` to the layer's weight."""

    lora_a: Tensor  # [rank, inputs, ...]
    lora_b: Tensor  # [outputs, rank, ...]


@dataclass
class TensorChange:
    """All that an adapter does to one tensor of its base."""

    module: str  # by the adapter's name for it
    config: PeftConfig
    weights: Weights  # the adapter's
    keys: dict[Role, str] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return self.config.rank_of(self.module)

    @property
    def scale(self) -> float:
        return self.config.scale_of(self.module)

    @property
    def has_lora(self) -> bool:
        return not _LORA_ROLES.isdisjoint(self.keys)

    @property
    def has_plain_lora(self) -> bool:
        """Whether it has a linear or convolution layer's matrices, whose product is added and no more."""
        return Role.LORA_A in self.keys and Role.MAGNITUDE not in self.keys

    @property
    def is_only_plain_lora(self) -> bool:
        return self.keys.keys() == {Role.LORA_A, Role.LORA_B}

    def read_lora(self) -> LoraMatrices:
        if Role.EMBEDDING_A in self.keys:  # an embedding's weight is [inputs, outputs]
            return LoraMatrices(lora_a=self._read(Role.EMBEDDING_B).T, lora_b=self._read(Role.EMBEDDING_A).T)
        return LoraMatrices(lora_a=self._read(Role.LORA_A), lora_b=self._read(Role.LORA_B))

    def apply_all_but_plain_lora(self, read_original: Callable[[], Tensor]) -> Tensor:
        """Return the base's tensor with this change made. Plain LoRA is left to the caller, which can keep it apart."""
        tensor = self.weights.read(self.keys[Role.REPLACEMENT]) if Role.REPLACEMENT in self.keys else read_original()
        if Role.TOKEN_ROWS in self.keys:
            rows = torch.tensor(self.config.token_indices_of(self.module))
            tensor = tensor.float().index_copy(0, rows, self._read(Role.TOKEN_ROWS))
        if Role.LORA_BIAS in self.keys:
            tensor = tensor.float() + self.scale * self._read(Role.LORA_BIAS)
        if self.has_lora and not self.has_plain_lora:
            lora_a, lora_b = self.read_lora()
            delta = lora_b.flatten(1) @ lora_a.flatten(1)
            tensor = tensor.float() + self.scale * delta.view(tensor.shape)
        if Role.MAGNITUDE in self.keys:
            tensor = self._set_magnitudes(tensor)
        return tensor

    def describe_inconsistency(self) -> str | None:
        """Say where its tensors disagree with each other or with the config, if they do."""
        if self.has_lora:
            is_embedding = Role.EMBEDDING_A in self.keys
            role_a, role_b = (Role.EMBEDDING_A, Role.EMBEDDING_B) if is_embedding else (Role.LORA_A, Role.LORA_B)
            matrix_roles = (_LORA_ROLES - {Role.MAGNITUDE}).intersection(self.keys)
            has_both = matrix_roles == {role_a, role_b}
            has_rank = has_both and self._shape(role_a)[:1] == self._shape(role_b)[1:2] == (self.rank,)
            if not has_rank:
                return f"{self.module} needs both lora_A and lora_B, of rank {self.rank} (r, rank_pattern)"
            if self.config.use_dora != (Role.MAGNITUDE in self.keys):
                return f"use_dora is {self.config.use_dora}, and {self.module} {self._has_or_lacks(Role.MAGNITUDE)}"
        if Role.TOKEN_ROWS in self.keys:
            count = len(self.config.token_indices_of(self.module))
            if self._shape(Role.TOKEN_ROWS)[:1] != (count,):
                return f"trainable_token_indices lists {count} tokens for {self.module}, which has another number"
        return None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether it can be made to a tensor of this shape."""
        if any(self._shape(role) != shape for role in self.keys.keys() & {Role.REPLACEMENT, Role.LORA_BIAS}):
            return False
        if Role.TOKEN_ROWS in self.keys:
            highest_row = max(self.config.token_indices_of(self.module), default=0)
            if len(shape) != 2 or self._shape(Role.TOKEN_ROWS)[1:] != shape[1:] or highest_row >= shape[0]:
                return False
        if not self.has_lora:
            return True

        if Role.EMBEDDING_A in self.keys:
            shape = shape[::-1]
            lora_fits = matrices_fit(self._shape(Role.EMBEDDING_A), self._shape(Role.EMBEDDING_B), shape)
        else:
            lora_fits = matrices_fit(self._shape(Role.LORA_A), self._shape(Role.LORA_B), shape)
        if lora_fits and Role.MAGNITUDE in self.keys:
            return torch.Size(self._shape(Role.MAGNITUDE)).numel() == shape[0]
        return lora_fits

    def _set_magnitudes(self, weight: Tensor) -> Tensor:
        """Scale the weights of each output to the length that DoRA learned for them."""
        magnitudes = self._read(Role.MAGNITUDE).flatten()
        if Role.EMBEDDING_A in self.keys:
            return weight * (magnitudes / weight.norm(dim=0))
        rows = weight.flatten(1)
        factors = magnitudes / rows.norm(dim=1)
        return (rows * factors[:, None]).view(weight.shape)

    def _has_or_lacks(self, role: Role) -> str:
        return f"has a {role.value}" if role in self.keys else f"has no {role.value}"

    def _read(self, role: Role) -> Tensor:
        return self.weights.read(self.keys[role]).float()

    def _shape(self, role: Role) -> tuple[int, ...]:
        return self.weights.specs[self.keys[role]].shape


def read_changes(keys: Iterable[str], config: PeftConfig, weights: Weights) -> dict[str, TensorChange]:
    """Group an adapter's keys by the name of the tensor that they change."""
    changes: dict[str, TensorChange] = {}
    for key in keys:
        if ".original_module." in key:  # the untrained twin of one of the `modules_to_save`
            continue
        name, role = _parse_key(key)
        module, _, _ = name.rpartition(".")
        change = changes.setdefault(name, TensorChange(module, config, weights))
        change.keys[role] = key
    return changes


def _parse_key(key: str) -> tuple[str, Role]:
    """Return the name of the tensor that a key's tensor changes, and how it does."""
    name = _WRAPPERS.sub("", key.removeprefix(KEY_PREFIX))
    name = name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
    for role in Role:
        module = name.removesuffix(f".{role.value}")
        if module != name:
            parameter = "bias" if role is Role.LORA_BIAS else "weight"
            return f"{module}.{parameter}", role
    return name, Role.REPLACEMENT
