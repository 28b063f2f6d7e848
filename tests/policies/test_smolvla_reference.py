"""SmolVLA against what LeRobot computed on a tiny checkpoint, and against the tensors of the published one."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import read_json, reference
from vla_rl import load_policy
from vla_rl.config import schema
from vla_rl.policies.base import Inputs
from vla_rl.policies.registry import published_model
from vla_rl.policies.smolvla.tensor_names import PREFIX, unread_prefixes

CASES = range(4)


@pytest.fixture(scope="module")
def policy():
    return load_policy(reference("smolvla"))


class Case:
    def __init__(self, index):
        folder = reference("smolvla")
        self.description = read_json(folder / "cases.json")
        self.instruction = self.description["cases"][index]["instruction"]
        prefix = f"case{index}."
        tensors = load_file(folder / "cases.safetensors")
        self.tensors = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        cameras = self.description["cases"][index]["cameras"]
        self.images = {camera: self[f"images.{camera}"].numpy() for camera in cameras}

    def __getitem__(self, key):
        return self.tensors[key]

    def inputs(self, policy):
        return policy.observe(self.images, self.instruction, self["state"].numpy())

    def predict(self, policy, horizon=None):
        return policy.predict(self.images, self.instruction, self["state"].numpy(), self["noise"][:horizon].numpy())

    def check(self, actual, key):
        tolerance = next(
            entry["tolerance"] for keys, entry in self.description["keys"].items() if key in keys.split(", ")
        )
        np.testing.assert_allclose(actual, self[key], atol=tolerance, rtol=0)


@pytest.mark.parametrize("index", CASES)
@torch.no_grad()
def test_each_stage_matches_lerobot(policy, index):
    case = Case(index)
    inputs = case.inputs(policy)
    assert inputs.prompt[0].tolist() == case["token_ids"][case["token_mask"]].tolist()
    if "pixels" in case.tensors:
        case.check(inputs.images[0, 0].permute(2, 0, 1) / 255 * 2 - 1, "pixels")

    context = policy.context(inputs)
    case.check(context.state[0], "state_norm")
    case.check(context.prefix.layers[-1].keys[0].transpose(0, 1), "last_keys")
    case.check(context.prefix.layers[-1].values[0].transpose(0, 1), "last_values")
    velocities = [
        policy.velocity(context, x[None], time[None])[0] for x, time in zip(case["x_t"], case["times"], strict=True)
    ]
    case.check(torch.cat(velocities), "velocity")
    case.check(case.predict(policy), "actions")


@pytest.mark.parametrize("index", CASES)
def test_the_loss_matches_lerobot(policy, index):
    case = Case(index)
    inputs = case.inputs(policy)
    target = policy.imitation_target(inputs, case["train.actions"][None].numpy())
    losses = policy.flow_matching_loss(inputs, target, case["train.noise"][None], case["train.time"])
    case.check(losses[0, ~case["train.is_pad"]].mean()[None], "train.loss")


@pytest.mark.parametrize("index", CASES)
@torch.no_grad()
def test_bfloat16_stays_near_lerobots(index):
    policy = load_policy(reference("smolvla"), dtype="bfloat16")
    case = Case(index)
    chain, _ = policy.unpack(policy.greedy(case.inputs(policy), case["noise"][None]))
    case.check(chain[0, -1], "bf16.actions_norm")


def test_padding_and_other_rows_change_no_action(policy):
    cases = [Case(index) for index in range(3)]
    queries = [policy.query(case.images, case.instruction, case["state"], case["noise"]) for case in cases]
    assert (Inputs.of(queries).prompt < 0).any()
    for case, actions in zip(cases, policy.predict_batch(queries), strict=True):
        case.check(actions, "actions")


def test_a_shorter_horizon_gives_the_same_first_actions():
    case = Case(0)
    actions = case.predict(load_policy(reference("smolvla"), horizon=10), horizon=10)
    np.testing.assert_allclose(actions, case["actions"][:10], atol=1e-4)


def test_the_published_size_has_the_published_tensors():
    published = read_json(reference("smolvla_real_shapes.json"))
    policy = published_model(schema.Policy(family="smolvla"))
    shapes = {policy.stored_name(name): list(weight.shape) for name, weight in policy.named_parameters()}
    unread = tuple(unread_prefixes(len(policy.network.text_model.layers), PREFIX))
    assert shapes == {name: shape for name, shape in published["tensors"].items() if not name.startswith(unread)}
    head = [weight for name, weight in policy.named_parameters() if policy.part(name) == "head"]
    assert sum(weight.numel() for weight in head) == published["num_trained_by_default"]
