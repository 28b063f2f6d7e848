"""How much memory a recipe needs. The real network is run on tensors that have shapes but no contents."""

import math
import weakref
from collections.abc import Callable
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

PROMPT_TOKENS = 30  # where there is no tokenizer: a long LIBERO instruction, in OpenVLA's template


class MemoryEstimate(NamedTuple):
    """Bytes on one device. The allocator's spare blocks, the libraries and a reward model are not counted."""

    updating: int
    acting: int  # on a rank or, where there are any, on an actor
    row: int  # of the buffer, in host memory


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made inside the block held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self._held, self._known = 0, 0, set[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {id(it.untyped_storage()) for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)}
        for storage in (it.untyped_storage() for it in tree_leaves(result) if isinstance(it, Tensor)):
            if id(storage) not in given and id(storage) not in self._known:
                self._known.add(id(storage))
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, storage: int, size: int) -> None:
        self._known.discard(storage)
        self._held -= size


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
    policy = agent.policy
    images = torch.randint(256, (rows, *policy.view.shape()), dtype=torch.uint8)
    return Inputs(images, torch.zeros(rows, policy.state_size), torch.ones(rows, prompt_tokens, dtype=torch.long))


def act(agent: Agent, inputs: Inputs) -> tuple[Inputs, Tensor]:
    """What the update would be given."""
    with torch.no_grad():
        inputs = inputs._replace(images=agent.policy.perceive(inputs.images)) if agent.reuses_vision else inputs
        return inputs, agent.act(inputs, 1.0, [np.random.default_rng(0)] * len(inputs.images))[0].choice


def backward(agent: Agent, inputs: Inputs, choice: Tensor) -> None:
    decision, values = agent(inputs, choice, 1.0)
    (decision.logp.mean() + values.mean()).backward()


def estimate_memory(agent: Agent, config: Config, prompt_tokens: int = PROMPT_TOKENS) -> MemoryEstimate:
    """The agent is of no use afterwards."""
    settings, weights = config.learner, _bytes(agent)
    trained, blocks = sum(it.nbytes for it in agent.trainable().values()), [_bytes(block) for block in agent.blocks()]
    answering, passing, row = _trace(agent, config, prompt_tokens)
    sharded = settings.ranks > 1 or settings.offload
    share = 0 if settings.offload else settings.replicas / settings.ranks
    resident = share * (weights + 2 * trained)  # with Adam's moments
    # FSDP holds whole what is in no block, the running block, the next one and their buffers for exchanging.
    gathered = sharded * (weights - sum(blocks) + 4 * max(blocks, default=0))
    updating = resident + share * trained + max(passing + gathered, share * trained)  # Adam's step makes one copy
    acting = answering + (weights if config.rollout.actors else resident + sharded * weights)
    return MemoryEstimate(math.ceil(updating), math.ceil(acting), row)


def _bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _trace(agent: Agent, config: Config, prompt_tokens: int) -> tuple[int, int, int]:
    """The peaks of answering a batch and of a micro-batch's passes, and the size of a row."""

    def peak(work: Callable[[], Any]) -> tuple[int, Any]:
        with Allocations() as allocations:
            result = work()
        return allocations.peak, result

    with FakeTensorMode(allow_non_fake_inputs=True):
        for name, old in list(agent.named_parameters()):
            set_parameter(agent, name, torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
        for parameter in agent.trainable().values():
            parameter.grad = torch.empty_like(parameter)
        frames = example_inputs(agent, config.rollout.batch_size, prompt_tokens)
        answering, (inputs, choice) = peak(lambda: act(agent, frames))
        rows = torch.zeros(config.learner.micro_batch, dtype=torch.long)
        passing, _ = peak(lambda: backward(agent, Inputs(*(part[rows] for part in inputs)), choice[rows]))
        stored = [*frames, choice, *([inputs.images] if agent.reuses_vision else [])]
        return answering, passing, sum(part[0].nbytes for part in stored)
