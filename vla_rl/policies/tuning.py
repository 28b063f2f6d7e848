"""Choosing what trains: each part of a policy takes LoRA, trains in full, or stays frozen."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import nn
from torch.utils.checkpoint import checkpoint

from vla_rl.config import schema
from vla_rl.policies.base import Policy
from vla_rl.policies.lora.inject import add_lora
from vla_rl.policies.quantization import quantize_frozen_layers


@dataclass(frozen=True)
class TuningSettings:
    tune: schema.Tune
    lora: schema.Lora
    activation_checkpointing: float  # the share of the blocks

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        share = config.learner.activation_checkpointing
        return cls(config.tune, config.lora, 1.0 if share == "auto" else float(share))  # only RL resolves `auto`


def make_trainable(
    policy: Policy,
    settings: TuningSettings,
    second_adapter: str | None = None,
    features_only: bool = False,
    new_parts: tuple[str, ...] = (),
) -> None:
    """Add adapters and unfreeze parameters, in place. All that trains is float32, whatever the dtype of the rest.

    With `features_only`, the network feeds a value head, so its own head and its exploration stay frozen. The modules
    whose names begin with one of `new_parts` have random weights, and train in full.
    """
    modes = settings.tune.model_dump()
    if features_only:
        modes["head"] = "frozen"

    def mode_of(name: str) -> str:
        if name.startswith(new_parts):
            return "full"
        part = policy.part(name)
        return "frozen" if part is None else modes[part]

    trained_in_full = [parameter for name, parameter in policy.named_parameters() if mode_of(name) == "full"]
    layers = [name for name, module in policy.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    lora_targets = [name for name in layers if mode_of(name) == "lora"]
    _warn_of_parts_without_adapters(policy, modes, lora_targets, new_parts)
    if lora_targets:
        add_lora(policy, lora_targets, settings.lora.rank, settings.lora.scale, second_adapter)
    if not features_only:
        trained_in_full += policy.exploration.parameters()
    for parameter in trained_in_full:
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
    quantize_frozen_layers(policy)

    recompute_blocks(policy, settings.activation_checkpointing)


def _warn_of_parts_without_adapters(
    policy: Policy, modes: dict[str, str], lora_targets: list[str], new_parts: tuple[str, ...]
) -> None:
    """Warn of a part that is set to LoRA, but has no layer that takes an adapter. GPT-2's are of their own kind."""
    parts = {policy.part(name) for name, _ in policy.named_parameters() if not name.startswith(new_parts)}
    for part in sorted(filter(None, parts - set(map(policy.part, lora_targets)))):
        if modes[part] == "lora":
            warnings.warn(
                f"This {policy.family} policy has no layer for tune.{part}=lora, so that part stays frozen. "
                f"Set tune.{part} to full or frozen.",
                stacklevel=1,
            )


def recompute_blocks(policy: Policy, share: float) -> None:
    """Make the backward pass run this share of the blocks again, in place of keeping their activations."""
    policy.recomputed_share = share
    for index, block in enumerate(policy.blocks()):
        is_chosen = math.ceil((index + 1) * share) > math.ceil(index * share)
        is_wrapped = getattr(block.forward, "func", None) is checkpoint
        if is_chosen and not is_wrapped:
            # Wrapping the method leaves the names of parameters alone, and FSDP's hooks outside the recomputation.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        elif is_wrapped and not is_chosen:
            (block.forward,) = block.forward.args  # type: ignore[attr-defined]
