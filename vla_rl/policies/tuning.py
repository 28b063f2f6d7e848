"""Choosing what trains: each part of a policy takes LoRA, trains in full, or stays frozen."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vla_rl.config.schema import Config
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.lora import add_lora


def make_agent(policy: Policy, config: Config) -> Agent:
    """The new weights are the same in every process."""
    torch.manual_seed(config.run.seed)
    make_trainable(policy, config)
    return Agent(policy, critic=config.algo.name == "ppo").eval()


def make_trainable(policy: Policy, config: Config) -> None:
    """Everything that trains is float32, whatever the dtype of the rest."""
    modes = config.tune.model_dump() | {None: "frozen"}
    in_full = [parameter for name, parameter in policy.named_parameters() if modes[policy.part(name)] == "full"]
    layers = [name for name, module in policy.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    if targets := [name for name in layers if modes[policy.part(name)] == "lora"]:
        add_lora(policy, targets, config.lora.rank, config.lora.scale)
    for parameter in [*in_full, *policy.exploration.parameters()]:
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
    if config.learner.activation_checkpointing:
        for block in policy.blocks():
            # Wrapping the method leaves the names of parameters alone, and FSDP's hooks outside the recomputation.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
