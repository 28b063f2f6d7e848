"""Measures the memory of a pass, by running the real network on fake tensors, which have shapes but no contents."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vla_rl.policies.agent import Agent
from vla_rl.policies.base import IMAGE_FEATURES, Inputs, set_parameter
from vla_rl.policies.prefix_cache import row_bytes
from vla_rl.policies.tuning import recompute_blocks

PROMPT_TOKENS = 30  # assumed where there is no tokenizer: a long LIBERO instruction inside a prompt template


class Allocations(TorchDispatchMode):
    """A context manager. `peak` is the most bytes that the tensors made inside its block held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live_bytes = 0
        self._live_storage_ids: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_ids = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            # A view, or an operation in place, returns its input's storage and allocates nothing.
            if id(storage) not in input_ids and id(storage) not in self._live_storage_ids:
                self._track(storage)
        self.peak = max(self.peak, self._live_bytes)
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        self._live_storage_ids.add(id(storage))
        self._live_bytes += storage.nbytes()
        weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, storage_id: int, size: int) -> None:
        self._live_storage_ids.discard(storage_id)
        self._live_bytes -= size


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    """oneDNN's tensors show no storage. They last for one layer, whose result is counted."""
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn]


def example_inputs(agent: Agent, rows: int, prompt_tokens: int) -> Inputs:
    """Return a made-up batch of the shapes that the agent takes."""
    policy = agent.policy
    images = torch.randint(256, (rows, *policy.view.shape()), dtype=torch.uint8)
    states = torch.zeros(rows, policy.state_size)
    prompts = torch.ones(rows, prompt_tokens, dtype=torch.long)
    return Inputs(images, states, prompts)


@torch.no_grad()
def act(agent: Agent, inputs: Inputs) -> tuple[Inputs, Tensor]:
    """Run inference as a collector does. Return what an update would be given: the stored inputs, and the choice."""
    if agent.frozen_prefix:
        inputs = inputs.with_prefix(agent.run_frozen_prefix(inputs))
    rngs = [np.random.default_rng(0)] * len(inputs.prompt)
    decision, _values = agent.act(inputs, 1.0, rngs)
    return inputs, decision.choice


def backward(agent: Agent, inputs: Inputs, choice: Tensor) -> None:
    """Run a forward and a backward pass, with a made-up loss that reaches all of the agent's outputs."""
    decision, values = agent(inputs, choice, 1.0)
    loss = decision.logp.mean() + values.mean()
    loss.backward()


class MemoryTracer:
    """Runs an agent on fake tensors. This replaces its weights, so it is of no other use after.

    A network that reads its tensors' values really runs instead, with weights of zero, on one row and on two.
    The peaks are in bytes, and do not include weights or their gradients.
    """

    def __init__(self, agent: Agent, prompt_tokens: int) -> None:
        self._agent = agent
        self._is_fake = all(network.runs_on_fake_tensors for network in agent.networks())
        self._mode = FakeTensorMode(allow_non_fake_inputs=True) if self._is_fake else nullcontext()
        self._prompt_tokens = prompt_tokens
        self._acting_peaks: dict[int, int] = {}
        self._training_peaks: dict[tuple[int, float], int] = {}
        with self._mode:
            use_fake_weights(agent, torch.empty if self._is_fake else _untouched_zeros)
            observation = example_inputs(agent, 1, prompt_tokens)
            stored, self._choice = act(agent, observation)
            prefix_output = stored.backbone_output or {IMAGE_FEATURES: stored.images}
            self.prefix_row_bytes = row_bytes(prefix_output) if agent.frozen_prefix else 0
            self.row_bytes = sum(column[0].nbytes for column in (*observation, self._choice))

    def acting_peak(self, batch_size: int) -> int:
        if not self._is_fake and batch_size > 2:
            return _extrapolate(self.acting_peak(1), self.acting_peak(2), batch_size)
        if batch_size not in self._acting_peaks:
            with self._mode:
                observations = example_inputs(self._agent, batch_size, self._prompt_tokens)
                with Allocations() as allocations:
                    act(self._agent, observations)
            self._acting_peaks[batch_size] = allocations.peak
        return self._acting_peaks[batch_size]

    def training_peak(self, micro_batch: int, recomputed_share: float) -> int:
        """Trace a forward and a backward pass from images, as for the rows whose frozen prefix was not stored.

        A trace takes seconds, so a share between none and all is interpolated.
        """
        if 0 < recomputed_share < 1:
            kept_all = self.training_peak(micro_batch, 0)
            kept_none = self.training_peak(micro_batch, 1)
            return round(kept_all + recomputed_share * (kept_none - kept_all))
        if not self._is_fake and micro_batch > 2:
            one_row, two_rows = (self.training_peak(rows, recomputed_share) for rows in (1, 2))
            return _extrapolate(one_row, two_rows, micro_batch)
        key = (micro_batch, recomputed_share)
        if key not in self._training_peaks:
            for network in self._agent.networks():
                recompute_blocks(network, recomputed_share)
            with self._mode, torch.enable_grad(), Allocations() as allocations:
                inputs = example_inputs(self._agent, micro_batch, self._prompt_tokens)
                backward(self._agent, inputs, self._choice[torch.zeros(micro_batch, dtype=torch.long)])
            self._training_peaks[key] = allocations.peak
        return self._training_peaks[key]


def _extrapolate(one_row: int, two_rows: int, rows: int) -> int:
    return one_row + (rows - 1) * max(0, two_rows - one_row)


def _untouched_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return zeros that take no memory for as long as they are only read."""
    data = np.zeros(shape.numel() * dtype.itemsize, np.uint8)
    return torch.from_numpy(data).view(dtype).view(shape)


def use_fake_weights(agent: Agent, make_tensor: Callable[..., Tensor] = torch.empty) -> None:
    """With `torch.empty`, call this under `FakeTensorMode`. It makes the gradients too, which no peak counts."""
    for name, parameter in list(agent.named_parameters()):
        set_parameter(agent, name, make_tensor(parameter.shape, dtype=parameter.dtype), parameter.requires_grad)
    for module in agent.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, make_tensor(buffer.shape, dtype=buffer.dtype))
    for parameter in agent.trainable().values():
        parameter.grad = make_tensor(parameter.shape, dtype=parameter.dtype)
