"""Policies from transformers' models: they compute what transformers does, and what cannot be one is refused."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json, tiny, tiny_vlms
from tests.support.training import Collected, assert_same_gradient, graded_reward, predictions, quiz_config, run_quiz
from vla_rl import UserError, load_policy
from vla_rl.learner.memory_trace import Allocations
from vla_rl.policies.base import Inputs
from vla_rl.runtime.cpu_matmul import fast_cpu_inference

KINDS = [kind for kind in tiny.KINDS if kind.startswith("vlm-")]
FULL = {"tune__vision": "full", "tune__language": "full", "tune__head": "full"}


def frames(seed=0):
    return list(np.random.default_rng(seed).integers(256, size=(2, 32, 32, 3), dtype=np.uint8))


@torch.no_grad()
def last_hidden(policy, images, instruction):
    inputs = policy.observe(images, instruction, np.zeros(8))
    return policy.run_frozen_prefix(inputs, "backbone")["hidden"][0, 0]


@torch.no_grad()
def stock_last_hidden(folder, instruction, images):
    """Run the model as its users do, without padding."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    if processor.chat_template:
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": instruction}]
        messages = [{"role": "user", "content": content}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = processor(images=[images], text="<image><image>" + instruction, return_tensors="pt")
    return model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]


@pytest.mark.parametrize("kind", ["vlm-qwen", "vlm-paligemma", "vlm-moe"])
def test_transformers_reads_the_merged_model_and_computes_the_same(checkpoints, tmp_path, kind):
    run_quiz(quiz_config(checkpoints, kind, run__iterations=1, **FULL), tmp_path, graded_reward)
    before = last_hidden(tiny.load(checkpoints, kind), frames(), "go left")
    after = last_hidden(load_policy(tmp_path / "latest/adapter"), frames(), "go left")
    assert (after - before).abs().max() > 0.01
    bare = checkpoints / "bare" / kind.removeprefix("vlm-")
    torch.testing.assert_close(before, stock_last_hidden(bare, "go left", frames()), atol=1e-4, rtol=0)
    merged = tmp_path / "latest/merged"
    torch.testing.assert_close(after, stock_last_hidden(merged, "go left", frames()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_input_counts_and_other_rows_do_not(checkpoints, kind):
    policy = tiny.load(checkpoints, kind)
    scene, wrist = frames()
    observations = [
        ([scene, wrist], "go left", np.zeros(8)),
        ([scene, frames(1)[1]], "go left", np.zeros(8)),
        ([frames(1)[0], wrist], "go left", np.zeros(8)),
        ([scene, wrist], "pick up the red block, and go right now", np.zeros(8)),
        ([scene, wrist], "go left", np.ones(8)),
    ]
    together = policy.features(Inputs.of([policy.query(*observation) for observation in observations]))
    alone = torch.cat([policy.features(policy.observe(*observation)) for observation in observations])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    assert ((alone[1:] - alone[0]).abs().amax(1) > 1e-3).all()


@pytest.mark.parametrize("kind", ["vlm-smolvlm", "vlm-keypoints"])
def test_a_stored_backbone_keeps_the_gradient(checkpoints, tmp_path, kind):
    def gradient(reuse):
        frozen = {"tune__vision": "frozen", "tune__language": "frozen"}
        collected = Collected(quiz_config(checkpoints, kind, learner__reuse_vision=reuse, **frozen), tmp_path)
        assert bool(collected.buffer.newest.prefixes.rows) == reuse
        return collected.gradient()[0]

    assert_same_gradient(gradient(reuse=True), gradient(reuse=False))


def test_experts_that_are_stored_one_by_one_are_read_trained_and_merged(checkpoints, tmp_path):
    bare = tiny_vlms.language_model(tmp_path / "bare", "qwen3_moe", **tiny_vlms.EXPERTS)
    assert any("experts.3.up_proj" in name for name in load_file(bare / "model.safetensors"))
    start = tiny_vlms.with_head(bare, tmp_path / "start", family="vlm", state_in_prompt=False)
    config = quiz_config(checkpoints, "vlm-moe", policy__path=start, run__iterations=1, **FULL)
    run_quiz(config, tmp_path / "run", graded_reward)

    merged = tmp_path / "run/latest/merged"
    tokens = transformers.AutoTokenizer.from_pretrained(bare)("go left", return_tensors="pt")
    experts = []
    for theirs, ours in ((bare, start), (merged, merged)):
        model = transformers.AutoModel.from_pretrained(theirs).requires_grad_(False)
        expected = model(**tokens).last_hidden_state[0, -1]
        torch.testing.assert_close(last_hidden(load_policy(ours), [], "go left"), expected, atol=1e-4, rtol=0)
        experts.append(model.layers[0].mlp.experts.down_proj)
    assert not torch.equal(*experts)


@torch.no_grad()
def test_a_language_model_reads_the_instruction_and_the_state(checkpoints, tmp_path):
    policy = load_policy(tiny_vlms.with_head(checkpoints / "bare/llama", tmp_path / "start", family="vlm"))
    assert policy.view.cameras == ()
    assert policy.predict([], "go left", np.zeros(8)).shape == (8, 7)
    observations = [policy.observe([], "go left", np.full(8, value)) for value in (0, 0.3)]
    first, second = (policy.run_frozen_prefix(inputs, "backbone")["hidden"] for inputs in observations)
    assert (first - second).abs().max() > 0.01


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "internvl_chat", "auto_map": {"AutoConfig": "code.Config"}}, "'internvl_chat'.*its own code"),
        ({"model_type": "newest_vl"}, "'newest_vl'.*does not know"),
        ({"model_type": "t5"}, "'t5'.*causal language model"),
        ({"model_type": "bert"}, "'bert'.*causal language model"),
        ({"model_type": "florence2"}, "'florence2'.*encoder and decoder"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantised 'llama'"),
    ],
)
def test_an_unsupported_model_is_refused_by_name_without_its_weights(cli, tmp_path, config, message):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config))
    (model / "code.py").write_text("raise SystemExit('code from a checkpoint was run')\n")
    printed = cli("train", policy__path=model, policy__family="vlm", run__dir=tmp_path / "run", status=2)
    assert re.search(message, printed)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("llama", {"cameras": "scene"}, "reads no images"),
        ("llama", {"readout": "keypoints"}, "needs a camera"),
        ("qwen", {"readout": "keypoints"}, "'qwen2_5_vl' does not have"),
        ("paligemma", {"cameras": []}, "with 0 images"),
        ("smolvlm", {"readout": "keypoints"}, "vision_layers is 3"),
        ("smolvlm", {"image_size": 40}, "multiple of 16"),
        ("smolvlm", {"head": "flow", "bins": 4}, "only with policy.head=tokens"),
        ("smolvlm", {"head": "l1"}, "regression"),
        ("smolvlm", {"family": None}, "set policy.family=vlm"),
    ],
)
def test_a_head_that_the_model_cannot_have_is_refused(checkpoints, tmp_path, model, keys, message):
    with pytest.raises(UserError, match=message):
        tiny_vlms.with_head(checkpoints / "bare" / model, tmp_path / "start", **{"family": "vlm"} | keys)


@pytest.mark.parametrize("pattern", ["tokenizer*", "processor*"])
def test_a_model_without_its_processors_files_is_refused(checkpoints, tmp_path, pattern):
    folder = shutil.copytree(checkpoints / "vlm-qwen", tmp_path / "model", ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(UserError, match="qwen2_5_vl"):
        load_policy(folder)


def test_a_head_is_replaced_only_by_imitation(checkpoints, tmp_path):
    with pytest.raises(UserError, match="no action head yet"):
        load_policy(checkpoints / "bare/qwen", "vlm")
    with pytest.raises(UserError, match=r"made with policy\.head=tokens"):
        tiny.load(checkpoints, "vlm-qwen", head="flow")
    policy = load_policy(tiny_vlms.with_head(checkpoints / "vlm-qwen", tmp_path / "start", head="flow"))
    assert not policy.discrete
    assert predictions(policy).shape == (2, 2, 7)


def test_an_instruction_stays_text(checkpoints):
    policy = tiny.load(checkpoints, "vlm-qwen")
    with pytest.raises(UserError, match="would not read as text"):
        policy.predict(frames(), "go <|image_pad|> left", np.zeros(8))
    instruction = "{{ 1 + 1 }} grün\0"
    assert policy._processor.decode_instructions(policy.prompts([instruction, "a" * 40]))[0] == instruction


def test_a_damaged_settings_file_is_named(checkpoints, tmp_path):
    path = shutil.copytree(checkpoints / "vlm-qwen", tmp_path / "model") / "vlm_policy.json"
    edit_json(path, statistics=read_json(path)["statistics"] | {"state_scale": [1.0]})
    with pytest.raises(UserError, match=r"vlm_policy\.json.*\n?.*state_scale"):
        load_policy(path.parent)


@torch.no_grad()
def test_fast_cpu_inference_changes_only_the_rounding():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512, bias=False))
    x = torch.randn(128, 2, 512).transpose(0, 1)
    with fast_cpu_inference(x.device), torch.profiler.profile() as profile:
        actual = layers(x)
    torch.testing.assert_close(actual, layers(x), atol=1e-5, rtol=0)
    assert any("mkldnn_linear" in event.name for event in profile.events()) == torch.backends.mkldnn.is_available()


@torch.no_grad()
def test_the_memory_estimate_follows_fast_cpu_inference():
    layer = torch.nn.Linear(512, 512)
    x = torch.randn(256, 512)
    with Allocations() as allocations, fast_cpu_inference(x.device):
        output = layer(x)
    assert allocations.peak == output.nbytes


def test_todays_date_never_reaches_the_prompt(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "vlm-qwen", tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    outputs = []
    for date in ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"):
        (folder / "chat_template.jinja").write_text(template + date)
        outputs.append(last_hidden(load_policy(folder), frames(), "go left"))
    assert torch.equal(*outputs)


@torch.no_grad()
def test_a_row_has_the_same_bits_whatever_shares_its_batch(checkpoints):
    policy = tiny.load(checkpoints, "vlm-qwen")
    prompts = policy.prompts(["go left", "go right now, and pick up the red block"])
    inputs = Inputs.of([policy.query(frames(), "go", np.zeros(8))] * 2)
    beside_itself, beside_a_longer = (
        policy.features(inputs._replace(prompt=prompts[rows])) for rows in ([0, 0], [0, 1])
    )
    assert torch.equal(beside_itself[0], beside_a_longer[0])


def test_a_frame_is_never_cut_into_crops(tmp_path):
    policy = load_policy(tiny_vlms.with_head(tiny_vlms.internvl(tmp_path / "bare"), tmp_path / "start", family="vlm"))
    assert policy.view.size == tiny_vlms.IMAGE_SIZE
    large_frames = torch.zeros(1, 2, 96, 96, 3, dtype=torch.uint8)
    assert len(policy._processor.model_inputs(large_frames, ["go"])["pixel_values"]) == 2


def test_a_model_with_a_narrower_output_and_a_short_context(tmp_path):
    sizes = {"word_embed_proj_dim": 16, "ffn_dim": 32, "max_position_embeddings": 64}
    bare = tiny_vlms.language_model(tmp_path / "bare", "opt", **sizes)
    policy = load_policy(tiny_vlms.with_head(bare, tmp_path / "start", family="vlm"))
    assert policy.predict([], "go left", np.zeros(8)).shape == (8, 7)
    with pytest.raises(UserError, match="at most 64"):
        policy.predict([], "go left " * 40, np.zeros(8))


def test_a_part_that_lora_cannot_reach_is_named(checkpoints, tmp_path):
    start = tiny_vlms.with_head(tiny_vlms.language_model(tmp_path / "bare", "gpt2"), tmp_path / "start", family="vlm")
    with pytest.warns(UserWarning, match=r"no layer for tune\.language=lora"):
        Collected(quiz_config(checkpoints, "vlm-qwen", policy__path=start, rollout__episodes=4), tmp_path)


def test_a_missing_expert_is_refused(tmp_path):
    bare = tiny_vlms.language_model(tmp_path / "bare", "qwen3_moe", **tiny_vlms.EXPERTS)
    tensors = load_file(bare / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.3.up_proj.weight"]
    save_file(tensors, bare / "model.safetensors")
    with pytest.raises(UserError, match="cannot read the weights"):
        tiny_vlms.with_head(bare, tmp_path / "start", family="vlm")


def test_a_merge_leaves_other_copies_of_the_weights_behind(checkpoints, tmp_path):
    base = shutil.copytree(checkpoints / "vlm-keypoints", tmp_path / "base")
    for name in ("consolidated.safetensors", "original/consolidated.00.pth", "onnx/decoder.onnx"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).touch()
    run_quiz(quiz_config(checkpoints, "vlm-keypoints", policy__path=base, run__iterations=1), tmp_path / "run")
    merged = {path.name for path in (tmp_path / "run/latest/merged").iterdir()}
    assert merged - {"vla_rl.json"} == {path.name for path in (checkpoints / "vlm-keypoints").iterdir()}
