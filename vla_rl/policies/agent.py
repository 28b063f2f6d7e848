"""A policy with an optional critic: the one module that is trained, sharded and asked for actions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.model_files.tensor_files import Box
from vla_rl.policies.base import Decision, Inputs, Policy
from vla_rl.policies.lora.inject import DEFAULT_ADAPTER, adapter_of


class ValueHead(nn.Sequential):
    def __init__(self, features: int, values: int = 1) -> None:
        last = nn.Linear(128, values)
        nn.init.normal_(last.weight, std=0.01)
        nn.init.zeros_(last.bias)
        super().__init__(nn.Linear(features, 256), nn.GELU(), nn.Linear(256, 128), nn.GELU(), last)


class Agent(nn.Module):
    """Values are [B], or [B, values] if there are several, and zero without a value head. The head reads the policy's
    features, or those of a `separate` network."""

    ENTRIES = ("imitate", "value")  # the methods, besides `forward`, by which a sharded agent is run

    def __init__(self, policy: Policy, critic: bool = False, values: int = 1, separate: Policy | None = None) -> None:
        super().__init__()
        self.policy, self.critic = policy, separate
        self.reuses_vision = False  # whether what the frozen towers saw while acting is stored for the update
        self.value_head = ValueHead((separate or policy).feature_size, values).to(policy.device) if critic else None

    def forward(
        self, inputs: Inputs, choice: Tensor, temperature: float, value_only: bool = False, with_value: bool = True
    ) -> tuple[Decision, Tensor]:
        """With `value_only`, no gradient can reach the policy, not even through the features that it shares."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not value_only):
            decision = self.policy.score(inputs, choice, temperature)
        # Copies, because FSDP cannot safely put its hooks on views.
        return Decision(*(part.clone() for part in decision)), self._value(
            inputs, decision.features, with_value
        ).clone()

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> tuple[Decision, Tensor]:
        decision = self.policy.act(inputs, temperature, rngs)
        return decision, self._value(inputs, decision.features)

    def imitate(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        return self.policy.imitation_loss(inputs, actions).clone()

    def value(self, inputs: Inputs) -> Tensor:
        """The values alone."""
        return self._value(inputs, self.policy.features(inputs)).clone()

    def _value(self, inputs: Inputs, features: Tensor, with_value: bool = True) -> Tensor:
        if self.value_head is None or not with_value:
            return torch.zeros(len(features), device=features.device)
        return self.value_head((self.critic.features(inputs) if self.critic else features).float()).squeeze(-1)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def acting_weights(self) -> list[nn.Parameter]:
        """Return the trainable parameters that `act` uses, which leaves out any second adapter."""
        return [
            parameter for name, parameter in self.trainable().items() if adapter_of(name) in (None, DEFAULT_ADAPTER)
        ]

    def networks(self) -> list[Policy]:
        return [self.policy, self.critic] if self.critic else [self.policy]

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
