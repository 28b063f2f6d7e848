"""What a user's reward does to its inputs, or to torch, does not reach training."""

import numpy as np
import pytest
import torch

from vla_rl.config import schema
from vla_rl.rewards.function import RewardFunction, Rollout
from vla_rl.sim.protocol import Ending

CARELESS = """
import torch
torch.set_grad_enabled(False)
def reward(rollout):
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    return torch.from_numpy(rollout.images).mul_(2).sum()
"""


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_rewards_side_effects_are_undone(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    images = np.ones((2, 1, 1, 1, 3), np.uint8)
    rollout = Rollout("task", "go", Ending.LOST, np.zeros((1, 2)), np.zeros((2, 2)), images)
    output = RewardFunction(schema.Reward(function=f"{tmp_path}/careless.py:reward"))(rollout)
    assert output.reward == 12
    assert (images == 1).all()
    assert torch.is_grad_enabled()
    assert torch.get_default_dtype() == torch.float32
