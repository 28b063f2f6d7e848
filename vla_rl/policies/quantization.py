"""`policy.quantization`: choosing the layers of a frozen base to hold in 8 or 4 bits, and reading them.

The layers are swapped while their weights are still on the meta device, once it is known which of them stay frozen.
"""

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import nn

from vla_rl.policies.quantized_linear import QuantizedLinear

if TYPE_CHECKING:
    from vla_rl.policies.base import Policy

# These hand their layers' weights to fused kernels, and would keep dequantised copies for the backward pass.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def quantize_frozen_layers(policy: "Policy", changed_tensors: Collection[str] = ()) -> None:
    """Swap the frozen linear layers of the policy's blocks for quantised ones, if `policy.quantization` is set.

    Nothing is read. `changed_tensors` are the stored names of weights that an adapter will overwrite, which are left.
    """
    if policy.quantization is None:
        return
    replacements = {}
    for name, layer in _frozen_layers(policy).items():
        weight_name = f"{name.removesuffix('.base_layer')}.weight"
        if not policy.keeps_float32(weight_name) and policy.stored_name(weight_name) not in changed_tensors:
            replacements[layer] = QuantizedLinear(layer, policy.quantization)
    for name, module in list(policy.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.Linear) and module in replacements:
            policy.set_submodule(name, replacements[module])

    if not any(isinstance(module, QuantizedLinear) for module in policy.modules()):
        warnings.warn(
            f"policy.quantization={policy.quantization} has no effect on this {policy.family} policy. It applies to "
            "the linear layers of a policy's blocks, unless they are tuned in full or kept in float32.",
            stacklevel=1,
        )


def read_quantized_layers(policy: "Policy", device: torch.device) -> None:
    """Read and quantise the layers that are still on the meta device. One at a time is there in full precision."""
    for name, layer in policy.named_modules():
        if isinstance(layer, QuantizedLinear) and layer.qweight.is_meta:
            layer.set_weight(policy.read_weight(f"{name}.weight").to(device))


def _frozen_layers(policy: "Policy") -> dict[str, nn.Linear]:
    """Return the plain linear layers in the blocks that are yet to be read and do not train, by name."""
    candidates = {module for block in policy.blocks() for module in block.modules()}
    for module in policy.modules():
        if isinstance(module, _WEIGHT_READERS):
            candidates.difference_update(module.modules())

    layers = {}
    for name, module in policy.named_modules():
        # A subclass may compute something else.
        if type(module) is nn.Linear and module in candidates:
            is_frozen_and_unread = module.weight.is_meta and not module.weight.requires_grad
            if is_frozen_and_unread:
                layers[name] = module
    return layers
