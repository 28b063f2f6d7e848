"""Choosing what trains: each part of a policy takes LoRA, trains in full, or stays frozen."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vla_rl.config.schema import Config
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.lora import PRIME, add_lora


def make_agent(policy: Policy, config: Config, critic: Policy | None = None) -> Agent:
    """The new weights are the same in every process."""
    torch.manual_seed(config.run.seed)
    policy.truncate(config.rollout.top_k, config.rollout.top_p)
    make_trainable(policy, config, second=PRIME if config.prime_weight else None)
    if critic:
        make_trainable(critic, config, judges=True)
    values = policy.chunk if config.algo.step == "action" else 1
    agent = Agent(policy, not config.algo.grouped, values, critic).eval()
    # Another critic has other towers, and kept iterations may come from a save that holds no features.
    reusable = config.tune.vision == "frozen" and not config.critic.path and config.rollout.keep_iterations == 1
    agent.reuses_vision = config.learner.reuse_vision and policy.perceives and reusable
    return agent


def make_trainable(
    policy: Policy, config: Config, second: str | None = None, judges: bool = False, untrained: tuple[str, ...] = ()
) -> None:
    """Everything that trains is float32, whatever the dtype of the rest.

    A network that only `judges` has no use for its head. Parts that begin with an `untrained` name train in full.
    """
    parts = config.tune.model_dump() | {None: "frozen"} | ({"head": "frozen"} if judges else {})

    def mode(name: str) -> str:
        return "full" if name.startswith(untrained) else parts[policy.part(name)]

    in_full = [parameter for name, parameter in policy.named_parameters() if mode(name) == "full"]
    layers = [name for name, module in policy.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    if targets := [name for name in layers if mode(name) == "lora"]:
        add_lora(policy, targets, config.lora.rank, config.lora.scale, second)
    for parameter in [*in_full, *([] if judges else policy.exploration.parameters())]:
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
    if config.learner.activation_checkpointing:
        for block in policy.blocks():
            # Wrapping the method leaves the names of parameters alone, and FSDP's hooks outside the recomputation.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
