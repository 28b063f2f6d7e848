"""Counts the FLOPs of one row in each kind of pass, by running the full-size network on fake tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vla_rl.learner.memory_trace import PROMPT_TOKENS, act, backward, example_inputs, use_fake_weights
from vla_rl.policies.agent import Agent
from vla_rl.policies.tuning import recompute_blocks


class RowCost(NamedTuple):
    """`score` and `train` are for a row whose frozen prefix is stored. Any other costs `prefix` more."""

    act: float
    score: float
    train: float
    prefix: float


def count_row(agent: Agent, recomputed_share: float) -> RowCost:
    recompute_blocks(agent.policy, recomputed_share)
    # torch counts the products of plain attention, and not those of the CPU's fused kernel.
    with FakeTensorMode(allow_non_fake_inputs=True), sdpa_kernel(SDPBackend.MATH):
        use_fake_weights(agent)
        observation = example_inputs(agent, 1, PROMPT_TOKENS)
        stored, choice = act(agent, observation)
        score = torch.no_grad()(agent)
        return RowCost(
            act=_count(act, agent, observation),
            score=_count(score, stored, choice, 1.0),
            train=_count(backward, agent, stored, choice),
            prefix=_count(agent.run_frozen_prefix, observation) if agent.frozen_prefix else 0,
        )


def _count(function: Callable[..., object], *arguments: object) -> float:
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()
