"""Spreading a finished agent over the ranks: FSDP2, hybrid sharding, tensor parallelism and offload to the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from vla_rl.config import schema
from vla_rl.learner.precision import GatherPlan, plan_gathering
from vla_rl.learner.sharded_tensors import full_tensor, local_slices, local_tensor
from vla_rl.learner.tensor_parallel import apply_tensor_parallel, check_tensor_parallel
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import set_parameter
from vla_rl.policies.quantization import read_quantized_layers
from vla_rl.runtime.ranks import inherit_timeout

T = TypeVar("T")


class ParallelModel:
    """Gives an agent its weights and its device. Of those still on the meta device, each rank reads only its shard."""

    def __init__(self, agent: Agent, settings: schema.Learner, world_size: int, device: torch.device) -> None:
        for network in agent.networks():
            check_tensor_parallel(network, settings.tensor_parallel)
        self.agent = agent
        self.actor = agent  # never sharded, and usable inside `gather_weights`
        self.dp_size = world_size // settings.tensor_parallel  # how many ranks FSDP averages over
        self._tp_mesh: DeviceMesh | None = None  # the ranks that split each layer with this one
        self._has_replicas = settings.replicas > 1
        self._gathering = GatherPlan([], set(), set())

        if world_size == 1 and not settings.offload:
            agent.read_weights(device)
        else:
            self._shard_and_load(settings, device)
        if settings.compile:
            for block in agent.blocks():
                block.compile()

    @property
    def is_sharded(self) -> bool:
        return self.actor is not self.agent

    @property
    def tp_size(self) -> int:
        return 1 if self._tp_mesh is None else self._tp_mesh.size()

    @contextmanager
    def gather_weights(self) -> Iterator[None]:
        """Give `actor` the whole weights, so that it needs no collectives: ranks run different numbers of batches."""
        if not self.is_sharded:
            yield
            return
        for name, parameter in self.agent.named_parameters():
            dtype = torch.bfloat16 if name in self._gathering.rounded else parameter.dtype
            set_parameter(self.actor, name, full_tensor(parameter.detach().to(dtype)), trainable=False)
        try:
            yield
        finally:
            _move_parameters_to_meta(self.actor)

    def accumulate_gradients(self, micro_batches: Sequence[T]) -> Iterator[T]:
        """Yield the micro-batches of one optimizer step. Replicas exchange their gradients once, in the last."""
        for number, micro_batch in enumerate(micro_batches, start=1):
            if self._has_replicas:
                cast(FSDPModule, self.agent).set_requires_all_reduce(number == len(micro_batches))
            yield micro_batch
        if torch.is_grad_enabled():
            self._average_replicated_gradients()

    def _average_replicated_gradients(self) -> None:
        """Do for the weights that FSDP was told to ignore what it does for the others."""
        parameters = [self.agent.get_parameter(name) for name in sorted(self._gathering.replicated)]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat)
        flat /= dist.get_world_size()
        for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))

    def all_gather_batch(self, batch: TensorDict) -> TensorDict:
        """Join the batches of the ranks that split layers, which must run the same rows. The batches have one size."""
        if self._tp_mesh is None:
            return batch
        gathered = TensorDict(batch_size=[self.tp_size * len(batch)])
        for key, column in sorted(batch.items(include_nested=True, leaves_only=True), key=lambda item: str(item[0])):
            parts = [torch.empty_like(column) for _ in range(self.tp_size)]
            if column.numel() > 0:
                dist.all_gather(parts, column.contiguous(), group=self._tp_mesh.get_group())
            gathered[key] = torch.cat(parts)
        return gathered

    def local_rows(self, gathered: Tensor) -> Tensor:
        """Return this rank's rows of a result for a gathered batch."""
        if self._tp_mesh is None:
            return gathered
        rows_by_rank = gathered.chunk(self.tp_size)
        return rows_by_rank[self._tp_mesh.get_local_rank()]

    def _shard_and_load(self, settings: schema.Learner, device: torch.device) -> None:
        """Shard the agent on the meta device, and then fill in this rank's shards."""
        agent = self.agent
        in_memory = {name: parameter.detach() for name, parameter in agent.named_parameters() if not parameter.is_meta}
        buffers = dict(agent.named_buffers())
        _move_parameters_to_meta(agent)
        self.actor = deepcopy(agent)
        self._gathering = plan_gathering(agent, settings.offload)

        dp_mesh, self._tp_mesh = _build_meshes(settings, self.dp_size, device)
        if self._tp_mesh is not None:
            for network in agent.networks():
                apply_tensor_parallel(network, self._tp_mesh)
        _apply_fsdp(agent, dp_mesh, self._gathering, settings.offload, device)

        agent.to_empty(device="cpu" if settings.offload else device)
        for name, parameter in agent.named_parameters():
            slices = local_slices(parameter)
            shard = in_memory[name][slices] if name in in_memory else agent.read_weight(name, slices)
            local_tensor(parameter).copy_(shard)
        for name, buffer in buffers.items():  # `to_empty` leaves garbage in them, the rotary frequencies included
            _set_buffer(agent, name, buffer if buffer.is_meta else buffer.to(device))
        for network in agent.networks():
            read_quantized_layers(network, device)  # each rank holds them whole, and its actor shares them
        for name, buffer in agent.named_buffers():
            _set_buffer(self.actor, name, buffer)


def _set_buffer(agent: Agent, name: str, buffer: Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(agent.get_submodule(module_name), attribute, buffer)


def _build_meshes(settings: schema.Learner, dp_size: int, device: torch.device) -> tuple[DeviceMesh, DeviceMesh | None]:
    """Return the mesh for FSDP, and the one for tensor parallelism if that is used."""
    sizes = {}
    if settings.replicas > 1:
        sizes["dp_replicate"] = settings.replicas
    sizes["dp_shard"] = dp_size // settings.replicas
    dp_axes = tuple(sizes)
    if settings.tensor_parallel > 1:
        sizes["tp"] = settings.tensor_parallel

    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    inherit_timeout(mesh.get_all_groups())
    if "tp" not in sizes:
        return mesh, None
    tp_mesh = mesh["tp"]
    return mesh[dp_axes], tp_mesh


def _apply_fsdp(agent: Agent, dp_mesh: DeviceMesh, gathering: GatherPlan, offload: bool, device: torch.device) -> None:
    offload_policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    in_bfloat16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    replicated = {agent.get_parameter(name) for name in gathering.replicated}
    for module in [*agent.blocks(), agent]:
        # The root reshards too. Left whole after a pass without gradients, it would hide its shards from saving.
        fully_shard(
            module,
            mesh=dp_mesh,
            reshard_after_forward=True,
            mp_policy=in_bfloat16 if module in gathering.blocks else MixedPrecisionPolicy(),
            offload_policy=offload_policy,
            ignored_params=replicated or None,
        )
    for method in agent.forward_methods:
        register_fsdp_forward_method(agent, method)


def _move_parameters_to_meta(agent: Agent) -> None:
    """Free the parameters' memory. They keep their shapes, and whether they train."""
    for name, parameter in list(agent.named_parameters()):
        set_parameter(agent, name, torch.empty_like(parameter, device="meta"), parameter.requires_grad)
