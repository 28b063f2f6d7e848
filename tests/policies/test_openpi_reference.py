"""pi0 and pi0.5 against outputs of openpi's and RLinf's own code, at the tolerances that come with those outputs."""

import shutil

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file

import vla_rl
from tests.support import read_json, reference
from vla_rl.policies.base import Inputs
from vla_rl.policies.openpi import network

pytestmark = pytest.mark.parametrize("family", ["pi0", "pi05"])


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=tolerance, rtol=0)


class Golden:
    """A reference checkpoint's policy, with upstream's cases. Indexing it gives one array of all cases, stacked."""

    def __init__(self, family, path=None, **options):
        folder = reference(family)
        self.settings = read_json(folder / "cases.json")
        self.arrays = load_file(folder / "cases.safetensors")
        self.policy = vla_rl.load_policy(path or folder, preset=self.settings["preset"], **options)
        self.texts = [case["instruction"] for case in self.settings["cases"]]
        self.images = []
        for index in range(len(self.texts)):
            self.images.append([self.arrays[f"case{index}.{key}"].numpy() for key in ("image", "wrist_image")])

    def __getitem__(self, key):
        return torch.stack([self.arrays[f"case{index}.{key}"] for index in range(len(self.texts))])

    def predictions(self):
        cases = zip(self.images, self.texts, self["state"].numpy(), self["noise"].numpy(), strict=True)
        return np.stack([self.policy.predict(*case) for case in cases])

    def batch(self):
        frames = np.array([[self.policy.view.apply(image) for image in pair] for pair in self.images])
        return Inputs(torch.from_numpy(frames), self["state"].float(), self.policy.prompts(self.texts))

    def check_network(self, variant=""):
        """Compare the prompts' tokens and the velocities with upstream's. Return the context."""
        inputs = self.batch()
        context = self.policy.context(inputs)
        ids = self.policy.prompt_tokenizer.finish(inputs.prompt, context.state[:, :8])
        for ours, theirs, real in zip(ids, self[f"{variant}token_ids"], self[f"{variant}token_mask"], strict=True):
            assert ours[ours >= 0].tolist() == theirs[real.bool()].tolist()
        for point in range(2):
            velocity, _ = self.policy.velocity(context, self["x_t"][:, point], self["times"][:, point].float())
            assert_close(velocity, self[f"{variant}velocity"][:, point], 5e-4)
        return context


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_actions_match_alone_and_in_a_padded_batch(family, attention):
    golden = Golden(family, attention=attention)
    assert_close(golden.predictions(), golden["actions"], 5e-4)
    rngs = [np.random.default_rng(0)] * 3
    choice = golden.policy._denoise(golden.batch(), golden["noise"], 0.0, rngs).choice
    assert_close(golden.policy.decode(choice, golden["state"].numpy()), golden["actions"], 5e-4)


def test_inputs_and_velocity(family):
    golden = Golden(family)
    assert_close(golden.check_network().prefix.mean, golden["prefix_out_mean"], 1e-4)
    for index, frames in enumerate(golden.batch().images):
        assert_close(frames[0], golden.arrays.get(f"case{index}.image_224", golden.images[index][0]), 0)


def test_overriding_the_preset(family):
    if family == "pi0":
        golden = Golden(family, delta_actions=False)
        assert_close(golden.predictions(), golden["no_delta.actions"], 5e-4)
    else:
        golden = Golden(family, state_in_prompt=True)
        assert_close(golden.check_network("discrete_state.").state, golden["state_norm"], 1e-5)
        assert_close(golden.predictions(), golden["discrete_state.actions"], 5e-4)


def test_flow_sde(family):
    sde = read_json(reference(family) / "cases.json")["flow_sde"]
    golden = Golden(family, flow_steps=sde["num_steps"], noise_level=sde["noise_level"], chunk=sde["action_chunk"])
    policy = golden.policy
    chain = golden["sde.chain"]
    step = golden["sde.step_index"].long()
    rows = torch.arange(3)
    law = policy.transition(policy.context(golden.batch()), chain[rows, step], step, step, 1.0)
    assert_close(law.mean, golden["sde.mean"], 5e-4)
    assert_close(law.deviation, golden["sde.std"], 1e-6)
    assert_close(law.log_prob(chain[rows, step + 1]), golden["sde.logprob"], 5e-3)
    assert_close(
        policy.score(golden.batch(), policy.pack(chain, step), 1.0).logp.sum((1, 2)), golden["sde.chunk_logprob"], 5e-3
    )


def test_flow_noise_with_the_head_of_an_rlinf_checkpoint(family, tmp_path):
    source = reference(family)
    head = {
        key: tensor for key, tensor in load_file(source / "cases.safetensors").items() if key.startswith("noise_head.")
    }
    shutil.copytree(source / "assets", tmp_path / "rlinf")
    (tmp_path / "rlinf").chmod(0o755)
    save_file(load_file(source / "model.safetensors") | head, tmp_path / "rlinf" / "weights.safetensors")
    settings, horizon = read_json(source / "cases.json"), read_json(source / "config.json")["action_horizon"]
    options = {"flow_steps": settings["flow_noise"]["num_steps"], "chunk": settings["flow_sde"]["action_chunk"]}
    golden = Golden(family, tmp_path / "rlinf", tokenizer=source, flow="noise", horizon=horizon, **options)
    decision = golden.policy.score(golden.batch(), golden.policy.pack(golden["flow_noise.chain"], torch.zeros(3)), 1.0)
    assert_close(decision.logp, golden["flow_noise.logprob"].mean(1)[:, : options["chunk"], :7], 1e-2)
    assert_close(decision.logp.sum((1, 2)), golden["flow_noise.chunk_logprob"], 1e-2)
    assert_close(decision.entropy.mean((1, 2)), golden["flow_noise.entropy"], 1e-2)


def test_bfloat16_tracks_upstreams(family):
    golden = Golden(family, dtype="bfloat16", bf16_rope=True)
    choice = golden.policy._denoise(golden.batch(), golden["noise"], 0.0, [np.random.default_rng(0)] * 3).choice
    assert_close(golden.policy.unpack(choice)[0][:, -1], golden["bf16.actions_norm"], 0.15)


def test_the_full_size_model_has_the_published_tensors(family):
    published = {
        name: tuple(shape) for name, shape in read_json(reference(f"{family}_real_shapes.json"))["tensors"].items()
    }
    naming = network.TensorNames(published)
    with init_empty_weights():
        built = network.build(published, naming, family == "pi05", 50, "sdpa")
    del published["paligemma_with_expert.gemma_expert.lm_head.weight"]  # nothing reads it: it is copied, not loaded
    assert {naming(name): tuple(tensor.shape) for name, tensor in built.named_parameters()} == published
