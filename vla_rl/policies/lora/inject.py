"""Adding LoRA layers to a policy through peft, and switching between adapters."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from vla_rl.policies.base import Policy, set_parameter

DEFAULT_ADAPTER = "default"  # peft's name for the policy's own


def add_lora(policy: Policy, targets: list[str], rank: int, scale: float, second: str | None = None) -> None:
    """Add float32 adapters in place. They change nothing yet, and only they are left trainable.

    A `second` adapter of that name goes on the same layers, and acts only inside `use_adapter`.
    """
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds, and a merged checkpoint does without it

    from vla_rl.policies.lora import layers

    # peft puts an adapter on its layer's device. Unread layers pose as being on the CPU, so that it gets real values.
    unread = {name: p for name in targets if (p := policy.get_parameter(f"{name}.weight")).is_meta}
    for name, weight in unread.items():
        set_parameter(policy, f"{name}.weight", torch.zeros((), dtype=weight.dtype).expand_as(weight), False)
    # As one pattern: peft matches a list's entries against the ends of names, which can catch other modules.
    pattern = "|".join(map(re.escape, targets))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Already found a `peft_config`")
        for adapter in (DEFAULT_ADAPTER, second) if second else (DEFAULT_ADAPTER,):
            settings = LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=pattern)  # type: ignore[arg-type]
            settings._register_custom_module({nn.Linear: layers.Linear, nn.Conv2d: layers.Conv2d})
            inject_adapter_in_model(settings, policy, adapter)
    for name, weight in unread.items():
        set_parameter(policy, f"{name}.base_layer.weight", weight, False)
    for name, parameter in policy.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()
            parameter.requires_grad_(True)
    _activate(policy, DEFAULT_ADAPTER)


def adapter_of(parameter_name: str) -> str | None:
    """Return the name of the adapter that a parameter belongs to, or None if it is no LoRA weight."""
    match = re.search(r"\.lora_[AB]\.(\w+)\.weight$", parameter_name)
    return match[1] if match else None


def _activate(policy: Policy, adapter: str | None) -> None:
    """peft's own switches also change which parameters need gradients, and under FSDP that loses some silently."""
    for module in policy.modules():
        if hasattr(module, "lora_A"):
            module._active_adapter = [adapter] if adapter else []  # type: ignore[assignment]


@contextmanager
def use_adapter(policy: Policy, adapter: str | None) -> Iterator[None]:
    """None is the base alone. Blocks are recomputed in the backward pass, so that belongs inside too."""
    _activate(policy, adapter)
    try:
        yield
    finally:
        _activate(policy, DEFAULT_ADAPTER)
