"""Reward functions for the tests."""

import sys

import numpy as np
import torch


def each_chunk(rollout, amount, label="x"):
    assert label == "007"
    assert len(rollout.images) == len(rollout.states)
    assert (rollout.images[-1] == rollout.images[0]).all()
    return {"reward": np.full(len(rollout.states) - 1, amount), "steps": len(rollout.actions)}


def raises(rollout):
    return rollout.actions[99]


def nan(rollout):
    return float("nan")


def misshapen(rollout):
    return [1.0] * 50


def constant(rollout):
    return 0.3


def exits(rollout):
    sys.exit(0)


def from_a_network(rollout):
    score = torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)
    return {"reward": score * 1.5, "score": score[None]}
