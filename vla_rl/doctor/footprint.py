"""Estimates a recipe's memory, by running the real network on fake tensors, which have shapes but no contents."""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vla_rl.config import schema
from vla_rl.config.schema import Config
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.registry import make_algorithm
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Inputs, Policy, set_parameter
from vla_rl.policies.registry import published_model

PROMPT_TOKENS = 30  # assumed where there is no tokenizer: a long LIBERO instruction inside a prompt template


class MemoryEstimate(NamedTuple):
    """Bytes on one device. The allocator's spare blocks, the libraries and a reward model are not counted."""

    updating: int
    acting: int  # on a rank or, if there are any, on a rollout actor
    row: int  # one row of the buffer, in host memory


class _Trace(NamedTuple):
    """The bytes that were measured on fake tensors. The peaks do not include weights or their gradients."""

    inference_peak: int  # of one batch of acting
    training_peak: int  # of one micro-batch's forward and backward pass
    row: int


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
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _PublishedNetworks:
    """A `NetworkLoader` that reads no file. Every network is the policy's, at its published size."""

    def __init__(self, options: schema.Policy, depths: tuple[int, int] | None) -> None:
        self._options = options
        self._depths = depths

    def load_policy(self) -> Policy:
        return published_model(self._options, self._depths)

    def load_network(self, path: str, key: str) -> Policy:
        return self.load_policy()


def published_agent(config: Config, depths: tuple[int, int] | None = None) -> Agent:
    """Build a recipe's agent on the meta device without its checkpoint, optionally with fewer layers."""
    algorithm = make_algorithm(AlgorithmSettings.from_config(config))
    return algorithm.build_agent(_PublishedNetworks(config.policy, depths))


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
    if agent.reuses_vision:
        inputs = inputs._replace(images=agent.policy.perceive(inputs.images))
    rngs = [np.random.default_rng(0)] * len(inputs.images)
    decision, _values = agent.act(inputs, 1.0, rngs)
    return inputs, decision.choice


def backward(agent: Agent, inputs: Inputs, choice: Tensor) -> None:
    """Run a forward and a backward pass, with a made-up loss that reaches all of the agent's outputs."""
    decision, values = agent(inputs, choice, 1.0)
    loss = decision.logp.mean() + values.mean()
    loss.backward()


def estimate_memory(agent: Agent, config: Config, prompt_tokens: int = PROMPT_TOKENS) -> MemoryEstimate:
    """Estimate the memory of updating and of acting. This replaces the agent's weights, so it is unusable after."""
    learner = config.learner
    weights = _parameter_bytes(agent)
    trainable = sum(parameter.nbytes for parameter in agent.trainable().values())
    blocks = [_parameter_bytes(block) for block in agent.blocks()]
    trace = _trace(agent, config.rollout.batch_size, learner.micro_batch, prompt_tokens)

    sharded = learner.ranks > 1 or learner.offload
    share_on_device = 0 if learner.offload else learner.replicas / learner.ranks
    resident = share_on_device * (weights + 2 * trainable)  # the weights and Adam's two moments
    gradients = share_on_device * trainable

    training_peak = trace.training_peak
    if sharded:
        # FSDP gathers whatever is in no block, the running block and the next, and a buffer for exchanging each.
        training_peak += weights - sum(blocks) + 4 * max(blocks, default=0)
    optimizer_peak = share_on_device * trainable  # Adam's step makes one copy
    updating = resident + gradients + max(training_peak, optimizer_peak)

    acting_weights: float
    if config.rollout.actors:
        acting_weights = weights
    elif sharded:
        acting_weights = resident + weights  # a rank acts with a gathered copy
    else:
        acting_weights = resident
    acting = trace.inference_peak + acting_weights
    return MemoryEstimate(math.ceil(updating), math.ceil(acting), trace.row)


def _parameter_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _trace(agent: Agent, batch_size: int, micro_batch: int, prompt_tokens: int) -> _Trace:
    with FakeTensorMode(allow_non_fake_inputs=True):
        _use_fake_parameters(agent)
        observations = example_inputs(agent, batch_size, prompt_tokens)
        with Allocations() as inference:
            inputs, choice = act(agent, observations)

        rows = torch.zeros(micro_batch, dtype=torch.long)  # a micro-batch of copies of the first row
        with Allocations() as training:
            micro_batch_inputs = Inputs(*(column[rows] for column in inputs))
            backward(agent, micro_batch_inputs, choice[rows])

        stored_columns = [*observations, choice]
        if agent.reuses_vision:
            stored_columns.append(inputs.images)  # the image features
        row_bytes = sum(column[0].nbytes for column in stored_columns)
    return _Trace(inference.peak, training.peak, row_bytes)


def _use_fake_parameters(agent: Agent) -> None:
    """Call this under `FakeTensorMode`. It allocates the gradients too, so that they do not count in a peak."""
    for name, parameter in list(agent.named_parameters()):
        fake = torch.empty(parameter.shape, dtype=parameter.dtype)
        set_parameter(agent, name, fake, parameter.requires_grad)
    for parameter in agent.trainable().values():
        parameter.grad = torch.empty_like(parameter)
