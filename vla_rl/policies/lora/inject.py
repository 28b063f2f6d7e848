"""Adding LoRA layers to a policy through peft, and switching between adapters."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import nn

from vla_rl.policies.base import Policy, set_parameter
from vla_rl.policies.quantized_linear import QuantizedLinear, import_bitsandbytes

DEFAULT_ADAPTER = "default"  # the policy's own adapter, under peft's default name


def add_lora(policy: Policy, targets: list[str], rank: int, scale: float, second_adapter: str | None = None) -> None:
    """Add float32 LoRA weights to the layers `targets`, in place. They change no output yet, and only they train.

    If `second_adapter` names one, it goes on the same layers, and acts only inside `use_adapter`.
    """
    # peft puts an adapter on its layer's device. So that the adapter gets real values, a weight on the meta device is
    # swapped meanwhile for a placeholder on the CPU, which takes no memory.
    meta_weights = {}
    for target in targets:
        if isinstance(policy.get_submodule(target), QuantizedLinear):  # which was read before it gets an adapter
            continue
        weight = policy.get_parameter(f"{target}.weight")
        if weight.is_meta:
            meta_weights[target] = weight
            placeholder = torch.zeros((), dtype=weight.dtype).expand_as(weight)
            set_parameter(policy, f"{target}.weight", placeholder, trainable=False)

    _inject_adapter(policy, DEFAULT_ADAPTER, targets, rank, scale)
    if second_adapter:
        _inject_adapter(policy, second_adapter, targets, rank, scale)

    for target, weight in meta_weights.items():
        set_parameter(policy, f"{target}.base_layer.weight", weight, trainable=False)
    for name, parameter in policy.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()
            parameter.requires_grad_(True)
    _set_active_adapter(policy, DEFAULT_ADAPTER)


def adapter_of(parameter_name: str) -> str | None:
    """Return the name of the adapter that a parameter belongs to, or None if it is not a LoRA weight."""
    match = re.search(r"\.lora_[AB]\.(?P<adapter>\w+)\.weight$", parameter_name)
    return match["adapter"] if match else None


@contextmanager
def use_adapter(policy: Policy, adapter: str | None) -> Iterator[None]:
    """Run the policy with another adapter, or as its base alone if `adapter` is None.

    The backward pass belongs inside too, because activation checkpointing runs the blocks again.
    """
    _set_active_adapter(policy, adapter)
    try:
        yield
    finally:
        _set_active_adapter(policy, DEFAULT_ADAPTER)


def _inject_adapter(policy: Policy, adapter: str, targets: list[str], rank: int, scale: float) -> None:
    # Importing peft takes seconds, and a merged checkpoint does without it.
    from peft import LoraConfig, inject_adapter_in_model

    from vla_rl.policies.lora import layers

    if find_spec("bitsandbytes"):
        import_bitsandbytes()  # else peft does, and lets it contact the hub

    # peft matches a list's entries against the ends of names, which can catch other modules. A pattern is exact.
    pattern = "|".join(re.escape(target) for target in targets)
    config = LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=pattern)  # type: ignore[arg-type]
    config._register_custom_module({nn.Linear: layers.Linear, nn.Conv2d: layers.Conv2d})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Already found a `peft_config`")
        inject_adapter_in_model(config, policy, adapter)


def _set_active_adapter(policy: Policy, adapter: str | None) -> None:
    """Switch adapters directly.

    peft's own switches also change which parameters need gradients, and under FSDP that silently loses some gradients.
    """
    for module in policy.modules():
        if hasattr(module, "lora_A"):
            module._active_adapter = [adapter] if adapter else []  # type: ignore[assignment]
