"""AdamW with gradient clipping and warmup, on whatever shards this rank holds."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from vla_rl.config import schema
from vla_rl.learner.sharded_tensors import full_tensor, local_tensor, replica_count
from vla_rl.runtime.ranks import Ranks


def cosine(progress: float, final: float = 0.0) -> float:
    """Return a factor that falls along half a cosine, from 1 at progress 0 to `final` at progress 1."""
    return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2


def gather_to_cpu(tensors: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Return copies of the full tensors. Every rank must call this, but only one needs to `keep` the result."""
    copies = {}
    for name, tensor in tensors.items():
        gathered = full_tensor(tensor)
        if keep:
            copies[name] = gathered.to("cpu", copy=True).contiguous()
    return copies


class Optimizer:
    """Updates a set of named parameters, and skips any step whose gradient is not finite."""

    def __init__(
        self, parameters: Mapping[str, Tensor], peak_lrs: Mapping[str, float], settings: schema.Learner, ranks: Ranks
    ) -> None:
        """`peak_lrs` has a learning rate for each network, which is the first word of a parameter's name."""
        self.scale = 1.0  # multiplies every learning rate, and is for a schedule to set
        self._parameters = parameters
        self._settings = settings
        self._ranks = ranks
        self._skipped_steps = torch.tensor(0)  # a tensor, so that resuming can write into it
        self._adam = torch.optim.AdamW(
            _parameter_groups(parameters, peak_lrs),
            betas=(0.9, settings.beta2),
            weight_decay=settings.weight_decay,
            foreach=True,
        )
        # Adam would make its state at a parameter's first step, but a save during critic warmup must hold all of it.
        for parameter in parameters.values():
            self._adam.state[parameter] = {
                "step": torch.zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    @property
    def skipped_steps(self) -> int:
        return int(self._skipped_steps)

    def step(self) -> float | None:
        """Clip, step and clear the gradients. Return their norm, or None if it was not finite and nothing stepped.

        A parameter without a gradient is left wholly alone: no decay, and its step count and warmup do not advance.
        """
        grad_norm = self._clip_gradients()
        if not math.isfinite(grad_norm):
            self._skipped_steps += 1
            self.clear()
            return None

        self._set_learning_rates()
        self._adam.step()
        self.clear()
        return grad_norm

    def clear(self) -> None:
        """Drop the gradients."""
        self._adam.zero_grad(set_to_none=True)

    def state(self) -> dict[str, Tensor]:
        """Return the trainable weights and Adam's state for them. Writing into these tensors restores the optimizer."""
        tensors = {"skipped_steps": self._skipped_steps}
        for name, parameter in self._parameters.items():
            tensors[f"weight/{name}"] = parameter.detach()
            for key, value in self._adam.state[parameter].items():
                tensors[f"{key}/{name}"] = value
        return tensors

    def export(self, keep: bool = True, prefix: str = "") -> dict[str, Tensor]:
        """Return the part of `state` under `prefix`, as full tensors on the CPU.

        Every rank must call this, but only one needs to `keep` the result.
        """
        chosen = {key.removeprefix(prefix): tensor for key, tensor in self.state().items() if key.startswith(prefix)}
        return gather_to_cpu(chosen, keep)

    def _set_learning_rates(self) -> None:
        for group in self._adam.param_groups:
            steps_taken = max(int(self._adam.state[parameter]["step"]) for parameter in group["params"])
            warmup = min(1, (steps_taken + 1) / max(1, self._settings.warmup_steps))
            group["lr"] = group["peak_lr"] * self.scale * warmup

    def _clip_gradients(self) -> float:
        """Clip by the norm over all ranks, and return that norm. torch's own clipping refuses a mix of meshes."""
        shards_by_replicas = defaultdict(list)
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                replicas = replica_count(parameter, self._ranks.world_size)
                shards_by_replicas[replicas].append(local_tensor(parameter.grad))

        # A value that several ranks hold must count only once in the sum over the ranks.
        local_squared_norm = sum(
            get_total_norm(shards).item() ** 2 / replicas for replicas, shards in shards_by_replicas.items()
        )
        grad_norm = math.sqrt(sum(self._ranks.all_gather(local_squared_norm)))

        clip_factor = (self._settings.max_grad_norm / (torch.tensor(grad_norm) + 1e-6)).item()  # in float32, as torch's
        if clip_factor < 1:
            for shards in shards_by_replicas.values():
                torch._foreach_mul_(shards, clip_factor)
        return grad_norm


def _parameter_groups(parameters: Mapping[str, Tensor], peak_lrs: Mapping[str, float]) -> list[dict[str, Any]]:
    """Group by network and by mesh. Tensor parallelism makes several meshes, which one operation cannot mix."""
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        network = name.partition(".")[0]
        mesh = getattr(parameter, "device_mesh", None)
        groups[network, mesh].append(parameter)
    return [{"params": members, "peak_lr": peak_lrs[network]} for (network, _), members in groups.items()]
