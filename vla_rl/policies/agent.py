"""A policy with an optional value head: the one module that is trained, sharded and asked for actions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.policies.base import Decision, Inputs, Policy
from vla_rl.policies.tensor_files import Box


class ValueHead(nn.Sequential):
    def __init__(self, features: int) -> None:
        last = nn.Linear(128, 1)
        nn.init.normal_(last.weight, std=0.01)
        nn.init.zeros_(last.bias)
        super().__init__(nn.Linear(features, 256), nn.GELU(), nn.Linear(256, 128), nn.GELU(), last)


class Agent(nn.Module):
    """Both methods return the decision and the values [B], which are zero without a value head."""

    def __init__(self, policy: Policy, critic: bool = False) -> None:
        super().__init__()
        self.policy = policy
        self.value_head = ValueHead(policy.feature_size).to(policy.device) if critic else None

    def forward(
        self, inputs: Inputs, choice: Tensor, temperature: float, value_only: bool = False
    ) -> tuple[Decision, Tensor]:
        """With `value_only`, no gradient can reach the policy, not even through the features that it shares."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not value_only):
            decision = self.policy.score(inputs, choice, temperature)
        # Copies, because FSDP cannot safely put its hooks on views.
        return Decision(*(part.clone() for part in decision)), self._value(decision.features).clone()

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> tuple[Decision, Tensor]:
        decision = self.policy.act(inputs, temperature, rngs)
        return decision, self._value(decision.features)

    def _value(self, features: Tensor) -> Tensor:
        if self.value_head is None:
            return torch.zeros(len(features), device=features.device)
        return self.value_head(features.float()).squeeze(-1)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def networks(self) -> list[Policy]:
        return [self.policy]

    def blocks(self) -> list[nn.Module]:
        """What is sharded apart from the rest."""
        blocks = [block for network in self.networks() for block in network.blocks()]
        return [*blocks, self.value_head] if self.value_head else blocks

    def read_weight(self, name: str, box: Box) -> Tensor:
        network, _, inner = name.partition(".")
        return getattr(self, network).read_weight(inner, box)

    def read_weights(self, device: torch.device) -> None:
        for network in self.networks():
            network.read_weights(device)
        self.to(device)
