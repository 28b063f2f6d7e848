"""Faster float32 inference on a CPU. torch gives linear layers to MKL, which leaves half of an AMD processor idle."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_MIN_OPERATIONS = 2**26  # in a smaller product, converting the tensors takes longer than it saves


def fast_cpu_inference(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which oneDNN runs the large linear layers, where it can. Only the rounding changes."""
    is_float32_inference = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    if device.type == "cpu" and is_float32_inference and torch.backends.mkldnn.is_available():
        return _OneDnnLinear()
    return nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and _is_worth_converting(*args[:2]):
            x, *parameters = args
            return linear(x.contiguous().to_mkldnn(), *parameters).to_dense()
        return func(*args, **(kwargs or {}))


def _is_worth_converting(x: Tensor, weight: Tensor) -> bool:
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 for tensor in (x, weight))
    return is_plain and x.numel() * len(weight) >= _MIN_OPERATIONS
