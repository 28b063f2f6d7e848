"""Tensor parallelism: splitting the linear layers that a policy names in `split_layers` among several ranks."""

import math
import re

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from vla_rl.errors import UserError
from vla_rl.policies.base import Policy


def check_tensor_parallel(policy: Policy, tp_size: int) -> None:
    """Refuse a policy whose layers cannot be split evenly among `tp_size` ranks."""
    if tp_size == 1:
        return
    if policy.quantization:
        raise UserError(
            f"Tensor parallelism cannot split the layers of policy.quantization={policy.quantization}. "
            "Set learner.tensor_parallel=1, or do without quantisation."
        )
    if policy.split_layers is None:
        raise UserError(f"{policy.family} does not support tensor parallelism. Set learner.tensor_parallel=1.")
    colwise_pattern, _ = policy.split_layers
    output_sizes = [len(layer.get_parameter("weight")) for layer in _find_layers(policy, colwise_pattern)]
    divisor = math.gcd(*output_sizes, *policy.split_units())
    if divisor % tp_size != 0:
        raise UserError(f"learner.tensor_parallel is {tp_size}. For this policy's layers, it has to divide {divisor}.")


def apply_tensor_parallel(policy: Policy, tp_mesh: DeviceMesh) -> None:
    """Split the policy's layers among the ranks of the mesh, in place."""
    assert policy.split_layers
    colwise_pattern, rowwise_pattern = policy.split_layers
    for layer in _find_layers(policy, colwise_pattern):
        for linear in _linears_to_split(layer, lora_half="lora_B"):
            parallelize_module(linear, tp_mesh, ColwiseParallel())
    for layer in _find_layers(policy, rowwise_pattern):
        for linear in _linears_to_split(layer, lora_half="lora_A"):
            parallelize_module(linear, tp_mesh, RowwiseParallel())


def _find_layers(policy: Policy, pattern: str) -> list[nn.Module]:
    return [module for name, module in policy.named_modules() if re.fullmatch(pattern, name)]


def _linears_to_split(layer: nn.Module, lora_half: str) -> list[nn.Module]:
    """torch's styles refuse a peft layer, so they go on its base and on the LoRA half that has the split axis."""
    if not hasattr(layer, "base_layer"):
        return [layer]
    return [layer.get_submodule("base_layer"), *getattr(layer, lora_half).values()]
