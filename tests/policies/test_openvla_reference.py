"""OpenVLA and OFT against outputs of their own code, at the tolerances that come with those outputs."""

import shutil

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights

import vla_rl
from tests.support import read_json, reference, tiny
from vla_rl.policies.base import Inputs
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openvla import images
from vla_rl.policies.openvla.policy import AutoregressivePolicy, OpenVlaSettings
from vla_rl.sim.protocol import View

FAMILIES = {"openvla": "openvla", "openvla_oft_discrete": "openvla-oft", "openvla_oft_l1": None}


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=tolerance, rtol=0)


class Golden:
    """A reference checkpoint's policy, with upstream's cases."""

    def __init__(self, name, path=None, **options):
        self.folder = reference(name)
        self.settings = read_json(self.folder / "cases.json")
        arrays = np.load(self.folder / "cases.npz")
        self.cases = []
        for index, case in enumerate(self.settings["cases"]):
            prefix = f"case{index}."
            case_arrays = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
            self.cases.append(case | case_arrays)
        stats_key = self.settings["unnorm_key"]
        self.policy = vla_rl.load_policy(
            path or self.folder, FAMILIES[name], stats_key, eval_transform=False, **options
        )

    def stack(self, key):
        return np.stack([case[key] for case in self.cases])

    def predictions(self):
        actions = [self.policy.predict(case["images"], case["instruction"], case.get("proprio")) for case in self.cases]
        return np.stack(actions)

    def batch(self):
        """Return all cases as one batch. Their prompts differ in length, so it is padded."""
        state = self.stack("proprio") if self.settings["use_proprio"] else np.zeros((len(self.cases), 0))
        prompts = self.policy.prompts([case["instruction"] for case in self.cases])
        assert (prompts < 0).any()
        return Inputs(torch.from_numpy(self.stack("images")), torch.from_numpy(state).float(), prompts)


@pytest.mark.parametrize("name", FAMILIES)
def test_actions_match_alone_and_in_a_padded_batch(name):
    golden = Golden(name)
    policy, tolerance = golden.policy, 3e-3 if golden.settings["head"] == "l1" else 1e-7
    for case in golden.cases:
        assert policy.tokenize(case["instruction"]) == case["input_ids"].tolist()
    assert_close(golden.predictions(), golden.stack("actions"), tolerance)
    choice = policy.act(golden.batch(), 0.0, [np.random.default_rng(0)] * len(golden.cases)).choice
    assert_close(policy.decode(choice, None), golden.stack("actions"), tolerance)


@pytest.mark.parametrize("name", FAMILIES)
def test_pixels_and_patch_embeddings(name):
    golden = Golden(name)
    backbone, frames = golden.policy.vision_backbone, golden.batch().images
    pixels = torch.cat(backbone.pixels(frames.flatten(0, 1)), dim=1).reshape(len(frames), -1, *frames.shape[2:4])
    assert_close(pixels[..., ::16, ::16], golden.stack("pixel_values_sample"), 1e-6)
    assert_close(golden.policy.projector(backbone(frames, None)), golden.stack("patch_embeddings"), 2e-6)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["openvla_oft_discrete", "openvla_oft_l1"])
def test_oft_attends_in_both_directions(name, attention):
    golden = Golden(name, attention=attention)
    assert_close(golden.policy.read_slots(golden.batch()), golden.stack("hidden_states"), 3e-3)
    # Without padding, transformers builds no mask and takes another path.
    assert_close(
        golden.policy.read_slots(Inputs(*(part[-1:] for part in golden.batch())))[0],
        golden.cases[-1]["hidden_states"],
        3e-3,
    )
    assert np.abs(golden.stack("hidden_states") - golden.stack("causal_hidden_states")).max() > 0.1


@pytest.mark.parametrize(
    ("name", "options", "source"),
    [
        ("openvla", {}, "rlinf"),
        ("openvla_oft_discrete", {}, "simplevla"),
        ("openvla_oft_discrete", {"stop_token": False}, "rlinf"),
    ],
)
def test_log_probabilities_and_entropy(name, options, source):
    golden = Golden(name, **options)
    choice = torch.from_numpy(golden.stack("given_tokens")).view(-1, golden.policy.chunk, 7) - golden.policy.ids.start
    decision = golden.policy.score(golden.batch(), choice, golden.settings["temperature"])
    assert_close(decision.logp.flatten(1), golden.stack(f"{source}_logprobs"), 3e-3)
    assert_close(decision.entropy.flatten(1), golden.stack(f"{source}_entropy"), 3e-3)
    if source == "rlinf":
        assert_close(decision.features, golden.stack("rlinf_value_features"), 3e-3)


def test_rlinfs_variant():
    golden = Golden("openvla_oft_discrete", stop_token=False)
    assert_close(golden.predictions(), golden.stack("rlinf_actions"), 1e-7)


def test_upstreams_adapter_applied_and_merged(cli, tmp_path):
    folder = reference("openvla_oft_l1")
    adapted = Golden("openvla_oft_l1", adapter=folder / "lora_adapter")
    assert np.abs(adapted.stack("lora_actions") - adapted.stack("actions")).max() > 0.01
    assert_close(adapted.predictions(), adapted.stack("lora_actions"), 3e-3)

    command = ("merge", folder / "lora_adapter", "--base", folder, "--out", tmp_path / "merged")
    assert "--force" in cli(*command, status=2)
    copy = shutil.copytree(folder / "lora_adapter", tmp_path / "elsewhere")
    assert "--force" in cli("merge", copy, *command[2:], status=2)
    cli(*command, "--force")
    merged = Golden("openvla_oft_l1", tmp_path / "merged")
    assert_close(merged.predictions(), merged.stack("lora_actions"), 3e-3)
    logits = merged.policy.language_model.lm_head(merged.policy.read_slots(merged.batch()))
    assert_close(logits[:, :7, 31744:], merged.stack("lora_logits_tail_first_step"), 3e-3)
    names = {path.name for path in folder.iterdir()} - {"lora_adapter"} | {"vla_rl.json"}
    assert {path.name for path in (tmp_path / "merged").iterdir()} == names


def test_merging_into_the_original_base_brings_the_heads_and_statistics(cli, tmp_path):
    folder = reference("openvla_oft_l1")
    base = shutil.copytree(
        folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.pt", "dataset_stat*", "lora_adapter")
    )
    with pytest.raises(vla_rl.UserError, match="needs the heads"):
        Golden("openvla_oft_l1", base, adapter=folder / "lora_adapter")
    cli("merge", folder / "lora_adapter", "--base", base, "--out", tmp_path / "merged")
    merged = Golden("openvla_oft_l1", tmp_path / "merged")
    assert_close(merged.predictions(), merged.stack("lora_actions"), 3e-3)


def test_image_pipeline():
    golden = np.load(reference("preprocessing/cases.npz"))
    assert_close(images.jpeg_round_trip(golden["upright"]), golden["jpeg_decoded"], 0)
    assert_close(images.lanczos_resize(golden["jpeg_decoded"], 224).astype(int), golden["resized"], 1)
    assert_close(images.centre_crop(golden["resized"]).astype(int), golden["eval_image"], 1)
    assert_close(images.EvalTransform(224, False)(golden["upright"]).astype(int), golden["eval_image"], 2)
    assert_close(Resize(224)(golden["upright"]), golden["processor_resized"], 0)


def test_token_tables(checkpoints):
    golden = np.load(reference("preprocessing/cases.npz"))
    policy = vla_rl.load_policy(checkpoints / "tokens", "openvla", "quiz")
    assert_close(
        policy.encode(torch.from_numpy(golden["encode_values"])) + policy.ids.start, golden["encode_tokens"], 0
    )
    choice = (torch.from_numpy(golden["decode_tokens"]) - policy.ids.start).clamp(0, 255)
    assert_close(
        policy.decode(choice[:, None].expand(-1, 7), None)[:, 6], golden["decode_values"], 1e-12
    )  # 6 is not scaled


def test_the_full_size_model_has_the_published_tensors():
    config = read_json(reference("openvla_7b_config.json"))
    settings = OpenVlaSettings(config, tiny.PIXELS, None, View(("scene",), 256), Normalizer(np.zeros(7), np.ones(7)))
    with init_empty_weights():
        policy = AutoregressivePolicy(settings)
    shapes = {policy.stored_name(name): list(tensor.shape) for name, tensor in policy.named_parameters()}
    assert shapes == read_json(reference("openvla_7b_tensors.json"))
    assert policy.language_model.config.rms_norm_eps == 1e-6
