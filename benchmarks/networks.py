"""The published networks with random weights."""

import torch

from vla_rl.config import schema
from vla_rl.policies.base import Policy
from vla_rl.policies.registry import published_model


class RandomWeights:
    def __init__(self, policy: Policy, device: torch.device) -> None:
        self._unread = {policy.stored_name(name): tensor for name, tensor in policy.named_parameters()}
        self._device, self._made = device, {}

    def read(self, name: str, box: tuple = ()) -> torch.Tensor:
        """Policies that share this object share its tensors."""
        if name not in self._made:
            tensor = torch.empty_like(self._unread[name], device=self._device)
            scales = tensor.ndim == 1 and not name.endswith("bias")
            self._made[name] = tensor.fill_(1) if scales else tensor.uniform_(-0.02, 0.02)
        return self._made[name]


def random_policy(options: schema.Policy, device: torch.device, depth: int | None) -> Policy:
    """With `depth` layers in each part, or all of them. Its weights are still unread."""
    policy = published_model(options, depth and (depth, depth))
    policy.weights = RandomWeights(policy, device)
    return policy
