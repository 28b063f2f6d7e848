"""The published networks with random weights."""

from typing import Any

import torch
from torch import Tensor

from vla_rl.config import schema
from vla_rl.model_files.tensor_files import Box
from vla_rl.policies.base import Policy
from vla_rl.policies.registry import published_model

_TEMPLATE_TOKENS = 12  # that a prompt has besides its instruction's words


class RandomWeights:
    """Stands in for a checkpoint's files.

    With `shared`, it keeps what it draws, so that policies that share this object share its tensors. Without, it holds
    no memory, as files do not.
    """

    def __init__(self, policy: Policy, device: torch.device, shared: bool = True) -> None:
        self._meta_tensors = {policy.stored_name(name): tensor for name, tensor in policy.named_parameters()}
        self._device = device
        self._shared = shared
        self._tensors: dict[str, Tensor] = {}

    def read(self, name: str, box: Box = ()) -> Tensor:
        tensor = self._tensors[name] if name in self._tensors else self._draw(name)
        if self._shared:
            self._tensors[name] = tensor
        return tensor[box] if box else tensor

    def _draw(self, name: str) -> Tensor:
        tensor = torch.empty_like(self._meta_tensors[name], device=self._device)
        is_scale = tensor.ndim == 1 and not name.endswith("bias")
        if is_scale:
            return tensor.fill_(1)
        return tensor.uniform_(-0.02, 0.02)


def stand_in_tokenize(instruction: str) -> list[int]:
    """Return about as many tokens as a real prompt has. Their ids are in every vocabulary."""
    word_ids = [sum(word.encode()) % 256 for word in instruction.split()]
    return [1] * _TEMPLATE_TOKENS + word_ids


class RandomNetworks:
    """An algorithm's `NetworkLoader`. Each part of a network has `depth` layers, or all of them if that is None."""

    def __init__(self, options: schema.Policy, device: torch.device, depth: int | None, shared: bool = True) -> None:
        self._options = options
        self._device = device
        self._depths = (depth, depth) if depth else None
        self._shared = shared

    def load_policy(self) -> Policy:
        """Return a policy on the meta device, whose weights are drawn when they are read."""
        policy: Any = published_model(self._options, self._depths)
        policy.weights = RandomWeights(policy, self._device, self._shared)
        policy.tokenize = stand_in_tokenize
        return policy

    def load_network(self, path: str, key: str) -> Policy:
        return self.load_policy()
