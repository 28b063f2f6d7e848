"""The published networks with random weights."""

from typing import Any

import torch
from torch import Tensor

from vla_rl.config import schema
from vla_rl.model_files.tensor_files import Box
from vla_rl.policies.base import Policy
from vla_rl.policies.registry import published_model


class RandomWeights:
    """Stands in for a checkpoint's files. Policies that share this object share its tensors."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self._meta_tensors = {policy.stored_name(name): tensor for name, tensor in policy.named_parameters()}
        self._device = device
        self._tensors: dict[str, Tensor] = {}

    def read(self, name: str, box: Box = ()) -> Tensor:
        if name not in self._tensors:
            tensor = torch.empty_like(self._meta_tensors[name], device=self._device)
            is_scale = tensor.ndim == 1 and not name.endswith("bias")
            if is_scale:
                tensor.fill_(1)
            else:
                tensor.uniform_(-0.02, 0.02)
            self._tensors[name] = tensor
        return self._tensors[name]


class RandomNetworks:
    """An algorithm's `NetworkLoader`. Each part of a network has `depth` layers, or all of them if that is None."""

    def __init__(self, options: schema.Policy, device: torch.device, depth: int | None) -> None:
        self._options = options
        self._device = device
        self._depths = (depth, depth) if depth else None

    def load_policy(self) -> Policy:
        """Return a policy on the meta device, whose weights are drawn when they are read."""
        policy: Any = published_model(self._options, self._depths)
        policy.weights = RandomWeights(policy, self._device)
        return policy

    def load_network(self, path: str, key: str) -> Policy:
        return self.load_policy()
