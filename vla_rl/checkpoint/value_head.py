"""The value head that was trained beside a policy. It is in the save's training state, and no part of the model."""

from contextlib import suppress

import torch

from vla_rl.checkpoint.state import open_saved_state
from vla_rl.errors import UserError
from vla_rl.model_files import save_info
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint

_PREFIX = "weight/value_head."


def with_saved_value_head(policy: Policy, checkpoint: Checkpoint) -> Agent:
    """Return an agent that also gives values, if the checkpoint lies in a save whose critic shares its network."""
    folder = checkpoint.adapter.folder if checkpoint.adapter else checkpoint.folder
    if folder.name in ("adapter", "merged") and (folder.parent / save_info.FILE).is_file():
        with suppress(UserError, OSError):  # the policy acts all the same, if the state was removed to save room
            saved = open_saved_state(folder.parent, "state")
            shapes = {key: shape for key, shape in saved.shapes.items() if key.startswith(_PREFIX)}
            if shapes:
                weights = {key: torch.empty(shape) for key, shape in sorted(shapes.items())}
                saved.load_part(weights, alone=True)
                return _build_agent(policy, {key.removeprefix(_PREFIX): tensor for key, tensor in weights.items()})
    return Agent(policy)


def _build_agent(policy: Policy, weights: dict[str, torch.Tensor]) -> Agent:
    *_, output_weight = weights.values()
    with torch.random.fork_rng(devices=[]):
        agent = Agent(policy, with_value_head=True, value_count=len(output_weight))
    assert agent.value_head
    agent.value_head.load_state_dict(weights)
    return agent
