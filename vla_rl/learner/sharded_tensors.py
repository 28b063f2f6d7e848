"""Moving between a sharded tensor, this rank's part of it, and the whole. Plain tensors are accepted too."""

import math

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from vla_rl.model_files.tensor_files import Box


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the whole tensor. For a sharded one this is a collective, so every rank must call it."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    on_mesh_device = tensor.detach().to(tensor.device_mesh.device_type)  # it may be offloaded to the CPU
    return on_mesh_device.full_tensor()  # type: ignore[attr-defined]


def local_tensor(tensor: Tensor) -> Tensor:
    """Return the values that this rank holds. They share the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_slices(tensor: Tensor) -> Box:
    """Return where in the whole tensor `local_tensor(tensor)` lies."""
    if not isinstance(tensor, DTensor):
        return ()
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def replica_count(tensor: Tensor, world_size: int) -> int:
    """Return how many ranks hold each of the tensor's values."""
    if not isinstance(tensor, DTensor):
        return world_size
    sharded_axes = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    shard_count = math.prod(tensor.device_mesh.size(axis) for axis in sharded_axes)
    return world_size // shard_count
