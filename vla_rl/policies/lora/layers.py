"""peft's LoRA layers, with fewer passes over the activations. Their results differ from peft's by rounding alone."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear

from vla_rl.policies.quantized_linear import QuantizedLinear


class Linear(lora.Linear):
    """Sums the adapter's product straight into the base layer's output, and never copies its input to float32."""

    def forward(self: Any, x: Tensor) -> Tensor:
        is_split = not isinstance(self.base_layer, QuantizedLinear) and isinstance(self.base_layer.weight, DTensor)
        if is_split:  # tensor parallelism works by hooks on lora_A and lora_B
            return lora.Linear.forward(self, x)
        rows = x.reshape(-1, x.shape[-1])
        output = self.base_layer(rows)
        for adapter in self.active_adapters:
            lora_a = self.lora_A[adapter].weight.to(output.dtype)
            lora_b = self.lora_B[adapter].weight.to(output.dtype)
            output.addmm_(linear(rows, lora_a), lora_b.T, alpha=self.scaling[adapter])
        return output.view(*x.shape[:-1], -1)


class Conv2d(lora.Conv2d):
    """Adds the adapter to the kernel at every call, since a kernel is tiny beside the images that it runs over."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):  # bfloat16 would round the adapter away
            return lora.Conv2d.forward(self, x)
        kernel = self.base_layer.weight
        for adapter in self.active_adapters:
            delta = self.lora_B[adapter].weight.flatten(1) @ self.lora_A[adapter].weight.flatten(1)
            kernel = kernel + self.scaling[adapter] * delta.view_as(kernel)
        return self.base_layer._conv_forward(x, kernel, self.base_layer.bias)
