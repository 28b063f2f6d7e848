"""Spreading a finished agent over the ranks (FSDP2, hybrid sharding, tensor parallelism, offload), and the moves
between sharded and whole tensors."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import Box
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy, set_parameter


class ParallelModel:
    """Gives an agent its weights and its device. Each rank reads only its share of those that are still unread."""

    def __init__(self, agent: Agent, settings: schema.Learner, world_size: int, device: torch.device) -> None:
        for network in agent.networks():
            check_tensor_parallel(network, settings.tensor_parallel)
        self.agent = self.actor = agent  # `actor` is whole, and usable inside `gather_weights`
        self._peers: DeviceMesh | None = None  # the ranks that split each layer with this one
        self.dp_size = world_size // settings.tensor_parallel  # those that FSDP averages over
        if world_size == 1 and not settings.offload:
            agent.read_weights(device)
        else:
            self._spread(settings, world_size, device)
        for block in agent.blocks() if settings.compile else ():
            block.compile()

    def _spread(self, settings: schema.Learner, world_size: int, device: torch.device) -> None:
        agent = self.agent
        given = {name: parameter.detach() for name, parameter in agent.named_parameters() if not parameter.is_meta}
        buffers = dict(agent.named_buffers())
        _empty(agent)
        self.actor = deepcopy(agent)
        self._shard(settings, world_size, device)
        agent.to_empty(device="cpu" if settings.offload else device)
        for name, parameter in agent.named_parameters():
            box = local_slices(parameter)
            local_tensor(parameter).copy_(given[name][box] if name in given else agent.read_weight(name, box))
        for name, buffer in buffers.items():  # `to_empty` leaves garbage in them, the rotary frequencies included
            owner, _, attribute = name.rpartition(".")
            for root in (agent, self.actor):
                setattr(root.get_submodule(owner), attribute, buffer.to(device))

    def _shard(self, settings: schema.Learner, world_size: int, device: torch.device) -> None:
        sizes = {
            "replica": settings.replicas,
            "shard": self.dp_size // settings.replicas,
            "peer": settings.tensor_parallel,
        }
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        if "peer" in sizes:
            self._peers, mesh = mesh["peer"], mesh[tuple(sizes)[:-1]]
            for network in self.agent.networks():
                _split_layers(network, self._peers)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if settings.offload else OffloadPolicy()
        for module in [*self.agent.blocks(), self.agent]:
            # The root reshards too. Left whole after a pass without gradients, it would hide its shards from saving.
            fully_shard(module, mesh=mesh, reshard_after_forward=True, offload_policy=offload)
        for method in Agent.ENTRIES:
            register_fsdp_forward_method(self.agent, method)

    @contextmanager
    def gather_weights(self) -> Iterator[None]:
        """Give `actor` the whole weights, so that it needs no collectives: ranks run different numbers of batches."""
        if not self.is_sharded:
            yield
            return
        for name, parameter in self.agent.named_parameters():
            set_parameter(self.actor, name, full_tensor(parameter), trainable=False)
        try:
            yield
        finally:
            _empty(self.actor)

    @property
    def is_sharded(self) -> bool:
        return self.actor is not self.agent

    @property
    def tp_size(self) -> int:
        return self._peers.size() if self._peers else 1

    def all_gather_batch(self, batch: TensorDict) -> TensorDict:
        """Ranks that split layers must run the same rows: their batches, which have one size, end to end."""
        if self._peers is None:
            return batch
        gathered = TensorDict(batch_size=[self.tp_size * len(batch)])
        for key, column in sorted(batch.items()):
            parts = [torch.empty_like(column) for _ in range(self.tp_size)]
            if column.numel():
                dist.all_gather(parts, column.contiguous(), group=self._peers.get_group())
            gathered[key] = torch.cat(parts)
        return gathered

    def local_rows(self, gathered: Tensor) -> Tensor:
        """This rank's rows of a result for a gathered batch."""
        return gathered.chunk(self.tp_size)[self._peers.get_local_rank()] if self._peers else gathered


def check_tensor_parallel(policy: Policy, peers: int) -> None:
    if peers == 1:
        return
    if policy.split_layers is None:
        raise UserError(f"{policy.family} does not support tensor parallelism. Set learner.tensor_parallel=1.")
    widths = [len(layer.get_parameter("weight")) for layer in _matching(policy, policy.split_layers[0])]
    if (common := math.gcd(*widths, *policy.split_units())) % peers:
        raise UserError(f"learner.tensor_parallel is {peers}. For this policy's layers, it has to divide {common}.")


def _matching(policy: Policy, pattern: str) -> list[nn.Module]:
    return [module for name, module in policy.named_modules() if re.fullmatch(pattern, name)]


def _split_layers(policy: Policy, peers: DeviceMesh) -> None:
    """torch's styles refuse a peft layer, so they go on its base and on the LoRA half that has the split axis."""
    assert policy.split_layers
    for pattern, style, half in zip(
        policy.split_layers, (ColwiseParallel, RowwiseParallel), ("lora_B", "lora_A"), strict=True
    ):
        for layer in _matching(policy, pattern):
            adapted = hasattr(layer, "base_layer")
            for part in [layer.base_layer, *getattr(layer, half).values()] if adapted else [layer]:
                parallelize_module(part, peers, style())  # type: ignore[arg-type]


def _empty(agent: Agent) -> None:
    for name, parameter in list(agent.named_parameters()):
        set_parameter(agent, name, torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def full_tensor(tensor: Tensor) -> Tensor:
    """A collective for a sharded tensor: every rank must call it."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def local_tensor(tensor: Tensor) -> Tensor:
    """The values that this rank holds. They share the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_slices(tensor: Tensor) -> Box:
    """Where in the whole tensor `local_tensor(tensor)` lies."""
    if not isinstance(tensor, DTensor):
        return ()
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def replica_count(tensor: Tensor, world_size: int) -> int:
    """How many ranks hold each of its values."""
    if not isinstance(tensor, DTensor):
        return world_size
    mesh = tensor.device_mesh
    return world_size // math.prod(
        mesh.size(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate()
    )
