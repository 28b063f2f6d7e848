"""AdamW with clipping and warmup, on whatever shards this rank holds."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from vla_rl.config import schema
from vla_rl.learner.sharding import full_tensor, local_tensor, replica_count
from vla_rl.runtime.ranks import Ranks

_MOMENTS = ("exp_avg", "exp_avg_sq")


def cosine(progress: float, final: float = 0.0) -> float:
    """From 1 at no progress to `final` at 1."""
    return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, Tensor], rates: Mapping[str, float], config: schema.Learner, ranks: Ranks
    ) -> None:
        """`rates` has the peak learning rate for each first word of a parameter's name."""
        self._config, self._parameters, self._ranks = config, parameters, ranks
        self.scale = 1.0  # of every rate, for a schedule to set
        self._skipped = torch.tensor(0)
        # One operation cannot mix tensors of different meshes, as tensor parallelism makes them.
        groups = defaultdict(list)
        for name, parameter in parameters.items():
            groups[name.partition(".")[0], getattr(parameter, "device_mesh", None)].append(parameter)
        self._adam = torch.optim.AdamW(
            [{"params": members, "peak_lr": rates[part]} for (part, _), members in groups.items()],
            betas=(0.9, config.beta2),
            weight_decay=config.weight_decay,
            foreach=True,
        )
        # Made now rather than at the first step, so that a save during critic warmup holds every parameter's state.
        for parameter in self._parameters.values():
            self._adam.state[parameter] = {"step": torch.zeros(())} | {
                key: torch.zeros_like(parameter) for key in _MOMENTS
            }

    @property
    def skipped_steps(self) -> int:
        return int(self._skipped)

    def step(self) -> float | None:
        """Clip, step and clear. Returns the gradient's norm, or None if it was not finite and the step was skipped.

        A parameter without a gradient is left wholly alone: no decay, and its step count and warmup do not advance.
        """
        norm = self._clip()
        if finite := math.isfinite(norm):
            for group in self._adam.param_groups:
                taken = max(int(self._adam.state[parameter]["step"]) for parameter in group["params"])
                group["lr"] = group["peak_lr"] * self.scale * min(1, (taken + 1) / max(1, self._config.warmup_steps))
            self._adam.step()
        else:
            self._skipped += 1
        self.clear()
        return norm if finite else None

    def clear(self) -> None:
        self._adam.zero_grad(set_to_none=True)

    def _clip(self) -> float:
        """torch's own clipping refuses the mix of meshes."""
        shards = defaultdict(list)
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                shards[replica_count(parameter, self._ranks.world_size)].append(local_tensor(parameter.grad))
        mine = sum(torch.nn.utils.get_total_norm(part).item() ** 2 / copies for copies, part in shards.items())
        norm = math.sqrt(sum(self._ranks.all_gather(mine)))
        if (factor := (self._config.max_grad_norm / (torch.tensor(norm) + 1e-6)).item()) < 1:
            for part in shards.values():
                torch._foreach_mul_(part, factor)
        return norm

    def state(self) -> dict[str, Tensor]:
        """The trainable weights and all that Adam knows of them. Writing into these tensors restores it."""
        tensors = {"skipped_steps": self._skipped}
        for name, parameter in self._parameters.items():
            tensors[f"weight/{name}"] = parameter.detach()
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state[parameter].items()}
        return tensors

    def export(self, keep: bool = True, prefix: str = "") -> dict[str, Tensor]:
        """The part of `state` under `prefix`, whole and on the CPU. Every rank must call it, but only one need `keep`
        the result."""
        exported = {}
        for key, tensor in self.state().items():
            if key.startswith(prefix):
                gathered = full_tensor(tensor)
                if keep:
                    exported[key.removeprefix(prefix)] = gathered.to("cpu", copy=True).contiguous()
        return exported
