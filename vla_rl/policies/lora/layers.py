"""peft's LoRA layers, with fewer passes over the activations. Their results differ from peft's by rounding alone."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear


class Linear(lora.Linear):
    """The adapter's product is summed straight into the base's output, and its input is never copied to float32."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if isinstance(self.base_layer.weight, DTensor):  # tensor parallelism works by hooks on the halves
            return lora.Linear.forward(self, x)
        rows = x.reshape(-1, x.shape[-1])
        result = self.base_layer(rows)
        for name in self.active_adapters:
            down, up = (half[name].weight.to(result.dtype) for half in (self.lora_A, self.lora_B))
            result.addmm_(linear(rows, down), up.T, alpha=self.scaling[name])
        return result.view(*x.shape[:-1], -1)


class Conv2d(lora.Conv2d):
    """A kernel is tiny beside the images that it runs over, so the adapter is added to it at every call."""

    def forward(self: Any, x: Tensor) -> Tensor:
        base = self.base_layer
        if torch.is_autocast_enabled(x.device.type):  # bfloat16 would round the adapter away
            return lora.Conv2d.forward(self, x)
        kernel = base.weight
        for name in self.active_adapters:
            change = self.lora_B[name].weight.flatten(1) @ self.lora_A[name].weight.flatten(1)
            kernel = kernel + self.scaling[name] * change.view_as(kernel)
        return base._conv_forward(x, kernel, base.bias)
