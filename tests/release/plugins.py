"""Plug-ins as a user of release 0.1.0 could have written them. They record how they are called."""

from collections import defaultdict

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from vla_rl.policies.base import PAD, Decision, Policy
from vla_rl.policies.distributions import Gaussian
from vla_rl.policies.images import Resize
from vla_rl.sim.protocol import View

PIXELS = 16
WIDTH = 8
SIMULATOR_ACTION = 0.5
CALLS = defaultdict(list)  # the arguments of every call, by the name of the function


class Recording(Policy):
    """A policy for examples/reach.py that overrides every method that it may."""

    family = "recording"
    discrete = False
    split_layers = ("trunk", "head")
    perceives = True

    def __init__(self, noise=0.1):
        super().__init__()
        self.noise = noise
        self.view = View(("scene",), PIXELS, Resize(PIXELS))
        self.horizon = 3
        self.chunk = 2
        self.action_size = 2
        self.state_size = 2
        self.feature_size = WIDTH
        self.tower = nn.Linear(3 * PIXELS**2, WIDTH)
        self.trunk = nn.Linear(WIDTH + self.state_size + 1, WIDTH)
        self.head = nn.Linear(WIDTH, self.horizon * self.action_size)

    def forward(self, inputs):
        is_perceived = inputs.images.is_floating_point()
        image_features = inputs.images if is_perceived else self.tower(inputs.images.flatten(1) / 255)
        words = (inputs.prompt != PAD).sum(1, keepdim=True)
        with self.autocast():
            features = self.trunk(torch.cat([image_features, inputs.state, words], dim=1)).tanh()
            mean = self.head(features).view(-1, self.horizon, self.action_size)
        return mean[:, : self.chunk], features

    def tokenize(self, instruction):
        CALLS["tokenize"].append(instruction)
        return [len(word) for word in instruction.split()]

    def act(self, inputs, temperature, rngs):
        CALLS["act"].append(temperature)
        mean, features = self(inputs)
        distribution = Gaussian(mean, mean.new_tensor(temperature * self.noise))
        return Decision.of(distribution, distribution.sample(rngs), features)

    def score(self, inputs, choice, temperature):
        CALLS["score"].append(inputs)
        mean, features = self(inputs)
        distribution = Gaussian(mean, mean.new_tensor(temperature * self.noise))
        return Decision.of(distribution, choice, features)

    def decode(self, choice, state):
        CALLS["decode"].append(state)
        actions = choice.numpy().clip(-1, 1)
        return np.concatenate([actions, actions[:, -1:]], axis=1)

    def imitation_loss(self, inputs, actions):
        CALLS["imitation_loss"].append(actions)
        mean, _ = self(inputs)
        return (mean[:, :1] - torch.from_numpy(actions).to(mean)).square().mean(-1)

    def part(self, name):
        CALLS["part"].append(name)
        parts = {"tower": "vision", "trunk": "language", "head": "head"}
        return parts.get(name.partition(".")[0])

    def features(self, inputs):
        CALLS["features"].append(inputs)
        return super().features(inputs)

    def perceive(self, images):
        CALLS["perceive"].append(images)
        return self.tower(images.flatten(1) / 255)

    def truncate(self, top_k, top_p):
        CALLS["truncate"].append((top_k, top_p))
        super().truncate(top_k, top_p)

    def keeps_float32(self, name):
        CALLS["keeps_float32"].append(name)
        return name.startswith("tower") or super().keeps_float32(name)

    def autocast(self):
        CALLS["autocast"].append(())
        return super().autocast()

    def check_fits(self, name, action_size, state_size):
        CALLS["check_fits"].append((action_size, state_size))
        super().check_fits(name, action_size, state_size)

    def to_simulator(self, actions):
        CALLS["to_simulator"].append(actions)
        converted = super().to_simulator(actions).copy()
        converted[..., 0] = SIMULATOR_ACTION
        return converted

    def blocks(self):
        CALLS["blocks"].append(())
        return [*super().blocks(), self.trunk]

    def stored_name(self, name):
        CALLS["stored_name"].append(name)
        return f"stored.{super().stored_name(name)}"

    def split_units(self):
        CALLS["split_units"].append(())
        return [*super().split_units(), 3]

    def read_weight(self, name, box=()):
        CALLS["read_weight"].append(name)
        return super().read_weight(name, box)

    def read_weights(self, device):
        CALLS["read_weights"].append(device)
        super().read_weights(device)

    def prompts(self, instructions):
        CALLS["prompts"].append(instructions)
        return super().prompts(instructions)

    def predict(self, images, instruction, state=None, noise=None):
        CALLS["predict"].append(instruction)
        return super().predict(images, instruction, state, noise)

    def predict_batch(self, queries):
        CALLS["predict_batch"].append(queries)
        return super().predict_batch(queries)

    def starting_noise(self, given):
        CALLS["starting_noise"].append(given)
        return super().starting_noise(given)

    def greedy(self, inputs, noise):
        CALLS["greedy"].append(noise)
        return super().greedy(inputs, noise)

    def observe(self, images, instruction, state=None):
        CALLS["observe"].append(instruction)
        return super().observe(images, instruction, state)

    def query(self, images, instruction, state=None, noise=None):
        CALLS["query"].append(instruction)
        return super().query(images, instruction, state, noise)


def write_checkpoint(folder):
    torch.manual_seed(0)
    folder.mkdir()
    tensors = {f"stored.{name}": tensor for name, tensor in Recording().state_dict().items()}
    save_file(tensors | {"unused.weight": torch.zeros(1)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"robot": "dot"}')
    (folder / "notes.txt").write_text("A file that the family needs.")
    return folder


def load(source):
    """Load the policy. It borrows options of two built-in families, as a plug-in could not add its own."""
    CALLS["load"].append(source)
    source.accept_options("a recording policy", "noise_level", "flow_steps", "stop_token", "stats_key")
    with torch.device("meta"):
        policy = Recording(noise=source.options.noise_level)
    policy.stats_key = source.choose_statistics(keys=["dot", "arm"], own=["dot"], shared=["dot"])
    policy.borrowed_files = {"borrowed.txt": source.find("notes.txt")}
    source.fill(policy=policy, ignored=["unused."])
    source.explore_with(policy=policy, module=nn.Linear(1, 1))
    return policy


def load_interrupted(source):
    raise KeyboardInterrupt


def load_from_a_failing_disk(source):
    raise OSError("The disk failed.")


def estimator(rewards, algo):
    CALLS["estimator"].append((rewards, algo))
    groups = rewards.totals.view(-1, algo.group_size)
    return (groups - groups.mean(1, keepdim=True)).flatten()


def loss(elements, algo):
    CALLS["loss"].append((elements, algo))
    return -elements.advantages * elements.log_ratio.exp()


def reward(rollout, scale, label: str):
    CALLS["reward"].append((rollout, rollout.images.shape, scale, label))
    chunks = len(rollout.states) - 1
    return {"reward": [scale * rollout.actions[:, 1].mean()] * chunks, "chunks": chunks}
