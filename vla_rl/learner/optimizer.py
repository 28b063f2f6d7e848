"""AdamW with a learning rate each for the policy and the value head, and state that any number of ranks can load."""

import torch
from torch import Tensor

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.learner.sharding import like, whole
from vla_rl.policies.agent import Agent
from vla_rl.policies.tensor_files import TensorFile

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, agent: Agent, config: schema.Learner) -> None:
        self._config, self._parameters = config, agent.trainable()
        self.skipped_steps = 0
        groups = [
            {"params": [p for name, p in self._parameters.items() if name.startswith(part)], "peak_lr": lr}
            for part, lr in (("policy.", config.lr), ("value_head.", config.value_lr))
        ]
        self._adam = torch.optim.AdamW(
            [g for g in groups if g["params"]],
            betas=(0.9, config.beta2),
            weight_decay=config.weight_decay,
            foreach=True,
        )
        # Made now rather than at the first step, so that a save during critic warmup holds every parameter's state.
        for parameter in self._parameters.values():
            self._adam.state[parameter] = {"step": torch.zeros(())} | {
                key: torch.zeros_like(parameter) for key in _MOMENTS
            }

    def step(self) -> float | None:
        """Clip, step and clear. Returns the gradient's norm, or None if it was not finite and the step was skipped.

        A parameter without a gradient is left wholly alone: no decay, and its step count and warmup do not advance.
        """
        norm = whole(torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._config.max_grad_norm))
        if finite := bool(norm.isfinite()):
            for group in self._adam.param_groups:
                taken = max(int(self._adam.state[parameter]["step"]) for parameter in group["params"])
                group["lr"] = group["peak_lr"] * min(1, (taken + 1) / max(1, self._config.warmup_steps))
            self._adam.step()
        else:
            self.skipped_steps += 1
        self._adam.zero_grad(set_to_none=True)
        return norm.item() if finite else None

    def export(self, keep: bool = True) -> dict[str, Tensor]:
        """The trainable weights and their moments, whole and on the CPU. Every rank must call it, but only one need
        `keep` them."""
        exported = {"skipped_steps": torch.tensor(self.skipped_steps)}
        for key, tensor in self._tensors().items():
            gathered = whole(tensor.detach())
            if keep:
                exported[key] = gathered.to("cpu", copy=True).contiguous()
        return exported

    @torch.no_grad()
    def restore(self, file: TensorFile) -> None:
        tensors = self._tensors()
        shapes = {key: spec.shape for key, spec in file.specs.items() if key != "skipped_steps"}
        if shapes != {key: tensor.shape for key, tensor in tensors.items()}:
            raise UserError(f"{file.path} does not fit this policy and these adapters. Use a new run.dir.")
        for key, tensor in tensors.items():
            tensor.copy_(like(file.read(key), tensor))
        self.skipped_steps = int(file.read("skipped_steps"))

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            tensors[f"weight/{name}"] = parameter
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state[parameter].items()}
        return tensors
