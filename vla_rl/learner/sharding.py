"""FSDP2, applied to a finished agent, and the moves between sharded and whole tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from vla_rl.policies.agent import Agent


def shard(agent: Agent, ranks: int, device: torch.device) -> None:
    """Every rank must hold the same weights. They move to the device as they are sharded."""
    mesh = init_device_mesh(device.type, (ranks,))
    for module in [*agent.policy.blocks(), *([agent.value_head] if agent.value_head else []), agent]:
        # The root reshards too. Left whole after a pass without gradients, it would hide its shards from saving.
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(agent, "act")


@contextmanager
def gathered(agent: Agent) -> Iterator[None]:
    """Hold the whole weights, so that acting needs no collectives: ranks run different numbers of batches."""
    modules = [module for module in agent.modules() if isinstance(module, FSDPModule)]
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in modules:
        module.reshard()
        module.set_reshard_after_forward(True, recurse=False)


def whole(tensor: Tensor) -> Tensor:
    """A collective for a sharded tensor: every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def like(tensor: Tensor, template: Tensor) -> Tensor:
    """A whole tensor, on the template's device and sharded as it is."""
    tensor = tensor.to(template.device)
    if isinstance(template, DTensor):
        return distribute_tensor(tensor, template.device_mesh, template.placements, src_data_rank=None)
    return tensor
