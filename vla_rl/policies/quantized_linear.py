"""A frozen linear layer whose weight is stored in 8 or 4 bits, in bitsandbytes' formats.

Only the weight is quantised. Each call expands it and runs an ordinary matrix product, so a row's result does not
depend on its batch. bitsandbytes' own layers would break that: the 8-bit one picks outlier columns over the whole
batch, and the 4-bit one picks its kernel by the number of rows.
"""

import logging
import math
import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from vla_rl.config.sections.policy import Quantization

_NF4_BLOCK = 64  # the weights that share a scale, as in QLoRA
_INT8_MAX = 127


def import_bitsandbytes() -> Any:
    """Import it without using the network.

    On a CPU with AVX512-BF16, its import has the `kernels` package fetch code from the hub, for a product that is not
    used here. It does without if that package is missing, and logs a warning.
    """
    if "bitsandbytes" in sys.modules:
        return import_module("bitsandbytes")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


class QuantizedLinear(nn.Linear):
    """Takes the place of `layer`, with its bias. The weight is on the meta device until `set_weight` is called.

    The codes and scales are buffers, so FSDP leaves them whole on each rank, and no checkpoint holds them.
    """

    qweight: Tensor  # the codes, under the name where peft looks for a quantised layer's device
    scales: Tensor  # float32: the largest magnitude in each row (int8) or block (nf4)

    def __init__(self, layer: nn.Linear, quantization: Quantization) -> None:
        nn.Module.__init__(self)  # `nn.Linear` would allocate a weight
        import_bitsandbytes()  # which registers its operators
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.quantization = quantization
        self.compute_dtype = layer.weight.dtype
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)

        if quantization == "int8":
            qweight = torch.empty(self._shape, dtype=torch.int8, device="meta")
            scale_count = self.out_features
        else:
            scale_count = math.ceil(layer.weight.numel() / _NF4_BLOCK)
            qweight = torch.empty(scale_count * _NF4_BLOCK // 2, 1, dtype=torch.uint8, device="meta")
        self.register_buffer("qweight", qweight, persistent=False)
        self.register_buffer("scales", torch.empty(scale_count, dtype=torch.float32, device="meta"), persistent=False)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantised copy, for code that reads a layer's weight without calling the layer."""
        return _dequantize(self.qweight, self.scales, self._shape, self.compute_dtype)

    def set_weight(self, weight: Tensor) -> None:
        """Quantise `weight` on its own device, and keep the result there."""
        functional = import_bitsandbytes().functional
        if self.quantization == "int8":
            self.qweight, self.scales, _ = functional.int8_vectorwise_quant(weight.half())  # CUDA takes no other dtype
        else:
            blocks = pad(weight.float().flatten(), (0, -weight.numel() % _NF4_BLOCK))
            self.qweight, state = functional.quantize_4bit(blocks, blocksize=_NF4_BLOCK, quant_type="nf4")
            self.scales = state.absmax

    def forward(self, x: Tensor) -> Tensor:
        device_type = x.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        # Reshaping stays outside the product, since a view that an autograd function returns cannot be added to.
        rows = x.reshape(-1, self.in_features).to(dtype)
        if torch.compiler.is_compiling():  # the compiler would merge the two passes' expansions, and keep the result
            weight = checkpoint(_dequantize, self.qweight, self.scales, self._shape, dtype, use_reentrant=False)
            output = linear(rows, weight, bias)
        else:
            output = _QuantizedProduct.apply(rows, self.qweight, self.scales, bias, self._shape)
        return output if x.ndim == 2 else output.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quantization={self.quantization}"


class _QuantizedProduct(torch.autograd.Function):
    """`linear` for rows [N, inputs]. The backward pass expands the weight again, where autograd would keep a copy."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, qweight: Tensor, scales: Tensor, bias: Tensor | None, shape: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(qweight, scales)
        ctx.shape = shape
        return linear(rows, _dequantize(qweight, scales, shape, rows.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, None, Tensor | None, None]:
        qweight, scales = ctx.saved_tensors
        rows_need_grad, _, _, bias_needs_grad, _ = ctx.needs_input_grad
        grad_rows = None
        if rows_need_grad:
            grad_rows = grad_output @ _dequantize(qweight, scales, ctx.shape, grad_output.dtype)
        grad_bias = grad_output.sum(0) if bias_needs_grad else None
        return grad_rows, None, None, grad_bias, None


def _dequantize(qweight: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if qweight.dtype == torch.int8:
        # bitsandbytes' function for this makes two float32 copies on the way.
        return torch.mul(qweight, scales[:, None] / _INT8_MAX, out=qweight.new_empty(shape, dtype=dtype))
    # Each block is passed as a row, so that the layer's own rows may end inside a block.
    block_shape = (len(scales), _NF4_BLOCK)
    blocks = torch.ops.bitsandbytes.dequantize_4bit(qweight, scales, _NF4_BLOCK, "nf4", block_shape, dtype)
    return blocks.flatten()[: shape[0] * shape[1]].view(shape)
