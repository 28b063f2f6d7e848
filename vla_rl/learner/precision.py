"""Which weights that train in float32 may travel between ranks in bfloat16, at half the bytes."""

from typing import NamedTuple

import torch
from torch import nn

from vla_rl.policies.agent import Agent
from vla_rl.policies.lora.inject import adapter_of


class GatherPlan(NamedTuple):
    """Autocast rounds a linear layer's weights anyway, so gathering them rounded changes nothing.

    FSDP gives a whole block one dtype. The block's other weights, such as norms, must not be rounded. They are small,
    so every rank holds them whole.
    """

    blocks: list[nn.Module]  # gathered in bfloat16
    rounded: set[str]  # the names of their linear layers' parameters
    replicated: set[str]  # and of the rest


def plan_gathering(agent: Agent, offload: bool) -> GatherPlan:
    """Choose the blocks that train in full. With `offload` there are none, since no weight may stay on the device."""
    plan = GatherPlan([], set(), set())
    names = {parameter: name for name, parameter in agent.named_parameters()}
    for network in agent.networks():
        if offload or not network.autocasts_blocks or network.dtype != torch.bfloat16:
            continue
        for block in network.blocks():
            block_names = {names[parameter] for parameter in block.parameters()}
            linear_layers = [module for module in block.modules() if isinstance(module, nn.Linear)]
            linear_weights = [parameter for layer in linear_layers for parameter in layer.parameters()]
            has_adapter = any(adapter_of(name) for name in block_names)
            if has_adapter or not any(parameter.requires_grad for parameter in linear_weights):
                continue
            rounded = {names[parameter] for parameter in linear_weights}
            plan.blocks.append(block)
            plan.rounded.update(rounded)
            plan.replicated.update(block_names - rounded)
    return plan
