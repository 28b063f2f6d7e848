"""Checkpoints as OpenVLA-OFT's trainer, SimpleVLA-RL, RLinf and transformers save them."""

import itertools
import json
import shutil
import warnings

import numpy as np
import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json, tiny
from tests.support.training import graded_reward, predictions, quiz_config, run_quiz
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.merge import merge
from vla_rl.config import schema
from vla_rl.policies.identity import checkpoint_checksums
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import open_weights

TOKENS = {"family": "openvla-oft", "stats_key": "quiz"}
LAYER = "language_model.model.layers.0.self_attn.q_proj"
PREFIX = "base_model.model."


def read_shards(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def copy_without_shards(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))


def write_shards(folder, tensors, stem, suffix, save):
    """Deal the tensors out to two shards in turn, so that a layer's tensors lie in both."""
    names = [f"{stem}-0000{number}-of-00002{suffix}" for number in (1, 2)]
    weight_map = {key: names[index % 2] for index, key in enumerate(sorted(tensors))}
    for name in names:
        save({key: tensor for key, tensor in tensors.items() if weight_map[key] == name}, folder / name)
    (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_adapter(folder, base, layers=(LAYER,), shape=(tiny.WIDTH, tiny.WIDTH)):
    """Write an adapter of rank 2 that adds 0.02 to each weight of some layers."""
    peft.LoraConfig(
        r=2, lora_alpha=2, target_modules=["q_proj", "qkv"], base_model_name_or_path=str(base)
    ).save_pretrained(folder)
    tensors = {}
    for layer in layers:
        tensors[f"{PREFIX}{layer}.lora_A.weight"] = torch.full((2, shape[1]), 0.1)
        tensors[f"{PREFIX}{layer}.lora_B.weight"] = torch.full((shape[0], 2), 0.1)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def assert_holds(folder, expected):
    weights = open_weights(folder)
    torch.testing.assert_close({name: weights.read(name) for name in weights.specs}, expected)


def with_adapter(tensors):
    return tensors | {f"{LAYER}.weight": tensors[f"{LAYER}.weight"] + 0.02}


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def write_rlinf_save(log_path, tensors, **model):
    """Write a save, and the run's config if there are any keys of `actor.model`."""
    step = log_path / "experiment/checkpoints/global_step_40"
    for name in ("model_state_dict", "dcp_checkpoint"):
        (step / "actor" / name).mkdir(parents=True)
    torch.save(tensors, step / "actor/model_state_dict/full_weights.pt")
    (step / "actor/dcp_checkpoint/__0_0.distcp").write_text("the optimizer's state")
    if model:
        (log_path / "tensorboard").mkdir()
        config = {"runner": {"logger": {"experiment_name": "experiment"}}, "actor": {"model": model}}
        (log_path / "tensorboard/config.yaml").write_text(yaml.safe_dump(config))
    return step


def wrap_in_lora(checkpoints, alpha):
    """Return the state dict of a model inside peft, as RLinf saves it, and that of peft's merge of it."""
    torch.manual_seed(0)
    policy = load_policy(checkpoints / "tokens", **TOKENS)
    config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=["proj", "q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(policy, config)
    wrapped = {policy.stored_name(name): tensor.clone() for name, tensor in model.state_dict().items()}
    merged = {policy.stored_name(name): tensor for name, tensor in model.merge_and_unload().state_dict().items()}
    return wrapped, merged


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_weights_that_torch_saved_load_and_merge(checkpoints, tmp_path, sharded):
    tensors = read_shards(checkpoints / "tokens")
    base = copy_without_shards(checkpoints / "tokens", tmp_path / "base")
    if sharded:
        write_shards(base, tensors, "pytorch_model", ".bin", torch.save)
    else:
        torch.save(tensors, base / "pytorch_model.bin")
    expected = predictions(load_policy(checkpoints / "tokens", **TOKENS))
    assert np.array_equal(predictions(load_policy(base, **TOKENS)), expected)

    merge(write_adapter(tmp_path / "adapter", base), tmp_path / "merged")
    assert files(tmp_path / "merged") == files(base) | {"vla_rl.json"}
    assert_holds(tmp_path / "merged", with_adapter(tensors))


def test_a_merge_leaves_trainer_state_stale_weights_and_loops_behind(checkpoints, tmp_path):
    base = shutil.copytree(checkpoints / "tokens", tmp_path / "base")
    for name in (
        "notes/how.txt",
        "dcp_checkpoint/__0_0.distcp",
        "actor/local_shard_checkpoint/checkpoint_rank_0.pt",
        "training_state/optimizer_state.safetensors",
        "checkpoint-500/model.safetensors",
        "optim_world_size_8_rank_0.pt",
        "scheduler.pt",
        "pytorch_model.bin",
        "._action_head--1_checkpoint.pt",
    ):
        (base / name).parent.mkdir(exist_ok=True, parents=True)
        (base / name).write_text("something")
    for link, target in (("itself", "."), ("notes/up", ".."), ("siblings", ".."), ("a", "b"), ("b", "a")):
        (base / link).symlink_to(target)

    with pytest.warns(UserWarning, match="loop of links"):
        merge(write_adapter(tmp_path / "adapter", base), tmp_path / "merged")
    assert files(tmp_path / "merged") == files(checkpoints / "tokens") | {"notes/how.txt", "vla_rl.json"}


def test_ofts_save_with_film_merges_to_what_its_trainer_evaluates(checkpoints, tmp_path):
    """The trainer merges the language model's LoRA, and takes the whole vision backbone from its own file."""
    save = copy_without_shards(checkpoints / "film", tmp_path / "save")
    (save / "config.json").unlink()
    adapter = write_adapter(save / "lora_adapter", checkpoints / "tokens")
    tensors = {}
    for key, tensor in torch.load(save / "vision_backbone--100_checkpoint.pt").items():
        if ".lora_" in key:
            tensors[f"{PREFIX}vision_backbone.{key.replace('.default', '')}"] = tensor
    tensors[f"{PREFIX}{LAYER}.lora_A.weight"] = torch.full((32, tiny.WIDTH), 0.1)
    tensors[f"{PREFIX}{LAYER}.lora_B.weight"] = torch.full((tiny.WIDTH, 32), 0.0125)
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", r=32, lora_alpha=16)
    with pytest.raises(UserError, match="Merge it first"):
        load_policy(save)

    merge(save, tmp_path / "merged")
    expected = tiny.load(checkpoints, "oft-film").state_dict()
    merged = load_policy(tmp_path / "merged", stats_key="quiz")
    torch.testing.assert_close(merged.state_dict(), with_adapter(expected))

    edit_json(adapter / "adapter_config.json", lora_alpha=64)  # which the merge must not forget
    merge(save, tmp_path / "stronger")
    qkv = "vision_backbone.featurizer.blocks.0.attn.qkv.weight"
    raw = torch.load(save / "vision_backbone--100_checkpoint.pt")
    stem = "vision_backbone.featurizer.blocks.0.block.attn.qkv"
    delta = raw[f"{stem}.lora_B.default.weight"] @ raw[f"{stem}.lora_A.default.weight"]
    torch.testing.assert_close(
        open_weights(tmp_path / "stronger").read(qkv), raw[f"{stem}.base_layer.weight"] + 2 * delta
    )

    (save / "vision_backbone--100_checkpoint.pt").unlink()
    with pytest.raises(UserError, match="trained with FiLM"):
        merge(save, tmp_path / "without")


def test_simplevlas_save_takes_from_its_base_or_says_what_to_copy(checkpoints, tmp_path):
    base = checkpoints / "tokens"
    save = shutil.copytree(base, tmp_path / "global_step_24", ignore=shutil.ignore_patterns("prepro*", "dataset*"))
    edit_json(save / "config.json", use_proprio=False, proprio_dim=7, _name_or_path="/their/machine")
    with pytest.raises(UserError, match=r"Copy preprocessor_config.json, dataset_statistics.json.*policy.config_from"):
        load_policy(save, family="openvla-oft")
    expected = predictions(load_policy(base, **TOKENS))
    assert np.array_equal(predictions(load_policy(save, **TOKENS, config_from=str(base))), expected)
    edit_json(save / "config.json", _name_or_path=str(base))
    assert np.array_equal(predictions(load_policy(save, **TOKENS)), expected)

    shutil.copy(base / "preprocessor_config.json", save)
    with pytest.raises(UserError, match=r"It has no dataset_statistics.json"):
        load_policy(save, **TOKENS)


@pytest.mark.slow
def test_rlinfs_save_is_read_by_its_runs_config(checkpoints, tmp_path):
    base = checkpoints / "tokens"
    tensors = read_shards(base) | {"value_head.mlp.0.bias": torch.ones(3)}
    model = {"model_type": "openvla_oft", "model_path": str(base), "unnorm_key": "quiz", "num_action_chunks": 3}
    step = write_rlinf_save(tmp_path, tensors, **model)
    expected = predictions(load_policy(base, **TOKENS, chunk=3, stop_token=False, eval_transform=False))
    for folder in (step, step / "actor", step / "actor/model_state_dict"):
        assert np.array_equal(predictions(load_policy(folder)), expected)

    moved = step.rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"no config.json.*policy.config_from"):
        load_policy(moved, **TOKENS)
    with pytest.warns(UserWarning, match=r"policy.stop_token"):
        policy = load_policy(moved, **TOKENS, config_from=str(base))
    assert np.array_equal(predictions(policy), predictions(load_policy(base, **TOKENS)))

    shutil.rmtree(moved / "actor/model_state_dict")
    with pytest.raises(UserError, match="only RLinf's dcp_checkpoint"):
        load_policy(moved)


def test_the_scale_of_films_lora_is_part_of_a_checkpoint(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "film", tmp_path / "film")
    config = write_adapter(folder / "lora_adapter", checkpoints / "tokens") / "adapter_config.json"
    before = checkpoint_checksums(Checkpoint.find(folder))
    edit_json(config, lora_alpha=64)
    assert checkpoint_checksums(Checkpoint.find(folder)) != before
    edit_json(config, alpha_pattern={"qkv": 3})
    with pytest.raises(UserError, match="alpha_pattern"):
        open_weights(folder)


def test_rlinfs_save_with_film_is_refused_by_name(checkpoints, tmp_path):
    tensors = read_shards(checkpoints / "tokens")
    wrapped = {name.replace("vision_backbone.", "vision_backbone." * 2): tensor for name, tensor in tensors.items()}
    step = write_rlinf_save(tmp_path, wrapped, model_type="openvla_oft", model_path=str(checkpoints / "tokens"))
    with pytest.raises(UserError, match="use_film"):
        load_policy(step)


def test_another_experiments_config_is_not_used(checkpoints, tmp_path):
    base = checkpoints / "tokens"
    write_rlinf_save(tmp_path, read_shards(base), model_type="openvla_oft", model_path=str(base))
    (tmp_path / "experiment").rename(tmp_path / "earlier")
    with pytest.raises(UserError, match=r"policy.config_from"):
        load_policy(tmp_path / "earlier/checkpoints/global_step_40", **TOKENS)


def test_rlinfs_lora_save_is_read_and_merged_as_peft_merges_it(checkpoints, tmp_path):
    wrapped, expected = wrap_in_lora(checkpoints, alpha=4)
    step = write_rlinf_save(tmp_path / "new", wrapped, model_type="openvla_oft", model_path=str(checkpoints / "tokens"))
    torch.testing.assert_close(
        load_policy(step, stats_key="quiz").projector.fc1.weight, expected["projector.fc1.weight"]
    )
    assert_holds(step, expected)
    merge(write_adapter(tmp_path / "adapter", step), tmp_path / "merged")
    assert files(tmp_path / "merged") == {"actor/model_state_dict/full_weights.pt", "vla_rl.json"}
    assert_holds(tmp_path / "merged", with_adapter(expected))

    wrapped, expected = wrap_in_lora(checkpoints, alpha=1)
    step = write_rlinf_save(tmp_path / "continued", wrapped, lora_path=str(tmp_path / "earlier"))
    with pytest.raises(UserError, match=r"lora_path.*adapter_config.json"):
        open_weights(step)
    peft.LoraConfig(r=4, lora_alpha=1).save_pretrained(tmp_path / "earlier")
    assert_holds(step, expected)


@pytest.mark.slow
def test_rlinfs_first_layout_with_lora_across_shards(checkpoints, tmp_path):
    wrapped, expected = wrap_in_lora(checkpoints, alpha=2)
    folder = copy_without_shards(checkpoints / "tokens", tmp_path / "global_step_5/actor/model")
    write_shards(folder, wrapped, "model", ".safetensors", save_file)
    with pytest.warns(UserWarning, match="lora_alpha"):
        assumed = open_weights(folder)

    peft.LoraConfig(r=4, lora_alpha=2).save_pretrained(folder)
    assert Checkpoint.find(tmp_path / "global_step_5").folder == folder
    assert open_weights(folder).fingerprint() != assumed.fingerprint()
    assert_holds(folder, expected)
    merge(write_adapter(tmp_path / "adapter", tmp_path / "global_step_5"), tmp_path / "merged")
    with warnings.catch_warnings(action="error"):
        assert_holds(tmp_path / "merged", with_adapter(expected))


def test_rlinfs_lora_on_pi0s_language_model(checkpoints, tmp_path):
    """There peft wraps PaliGemma alone, in the middle of each name."""
    tensors = load_file(checkpoints / "pi0/model.safetensors")
    vlm = "paligemma_with_expert.paligemma."
    layer = "model.language_model.layers.0.self_attn.q_proj"
    wrapped = {name.replace(vlm, vlm + PREFIX): tensor for name, tensor in tensors.items()}
    weight = wrapped.pop(f"{vlm}{PREFIX}{layer}.weight")
    lora_a, lora_b = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
    for name, tensor in (("base_layer", weight), ("lora_A.default", lora_a), ("lora_B.default", lora_b)):
        wrapped[f"{vlm}{PREFIX}{layer}.{name}.weight"] = tensor
    step = write_rlinf_save(tmp_path, wrapped, model_type="openpi", is_lora=True)
    assert_holds(step, tensors | {f"{vlm}{layer}.weight": weight + lora_b @ lora_a})


@pytest.mark.slow
def test_a_run_from_rlinfs_save_no_longer_needs_that_saves_base(checkpoints, tmp_path):
    base = shutil.copytree(checkpoints / "tokens", tmp_path / "base")
    wrapped, _ = wrap_in_lora(checkpoints, alpha=4)
    step = write_rlinf_save(tmp_path / "logs", wrapped, model_type="openvla_oft", model_path=str(base))
    config = quiz_config(checkpoints, "oft-tokens", policy__path=step, learner__lr=0.01)
    run_quiz(config, tmp_path / "run", graded_reward)
    shutil.rmtree(base)

    adapted, merged = (load_policy(tmp_path / "run/latest" / name) for name in ("adapter", "merged"))
    np.testing.assert_allclose(predictions(merged), predictions(adapted), atol=1e-3)
    assert not merged.settings.use_stop_token


def test_each_setting_that_would_change_the_actions_is_refused_by_name(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "tokens", tmp_path / "edited")
    for name in ("generation_config.json", "tokenizer_config.json"):
        (folder / name).write_text("{}")
    text_config = read_json(folder / "config.json")["text_config"]
    for file, key, value, *message in [
        ("config.json", "use_fused_vision_backbone", False),
        ("config.json", "timm_override_act_layers", [None, "quick_gelu"]),
        ("config.json", "timm_model_kwargs", [{"pretrained": True}] * 2),
        ("config.json", "image_sizes", [28, 56]),
        ("config.json", "llm_backbone_id", "mistral-v0.1-7b-pure"),
        ("config.json", "quantization_config", {"load_in_8bit": True}),
        ("config.json", "n_action_bins", "many"),
        ("config.json", "n_action_bins", 10**6),
        ("config.json", "norm_stats", [1]),
        ("config.json", "use_proprio", True),
        ("config.json", "use_film", True),
        ("config.json", "text_config", text_config | {"model_type": "qwen2"}, "model_type"),
        ("config.json", "text_config", text_config | {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("config.json", "text_config", text_config | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("config.json", "text_config", text_config | {"hidden_act": "unheard_of"}, "unheard_of"),
        ("preprocessor_config.json", "image_resize_strategy", "letterbox"),
        ("preprocessor_config.json", "tvf_do_letterbox", True),
        ("preprocessor_config.json", "tvf_resize_params", [{"size": [28, 28], "interpolation": 2}]),
        ("preprocessor_config.json", "tvf_crop_params", [{"output_size": [24, 24]}]),
        ("preprocessor_config.json", "input_sizes", [[3, 56, 56]]),
        ("preprocessor_config.json", "tvf_normalize_params", [{"mean": [0] * 3, "std": [0] * 3}] * 2),
        ("dataset_statistics.json", "action", {"q01": [0] * 7}),
        ("generation_config.json", "repetition_penalty", 1.3),
        ("generation_config.json", "num_beams", 4),
        ("tokenizer_config.json", "add_bos_token", False),
        ("tokenizer_config.json", "add_eos_token", True),
    ]:
        original = (folder / file).read_text()
        edit_json(folder / file, **{key: value})
        with pytest.raises(UserError, match=message[0] if message else key):
            Checkpoint.find(folder).meta_model(schema.Policy(family="openvla", stats_key="quiz"), None)
        (folder / file).write_text(original)


@pytest.mark.slow
def test_settings_that_are_honoured(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "tokens", tmp_path / "edited")
    text_config = read_json(folder / "config.json")["text_config"]
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2.0}}  # as transformers 4 writes them
    edit_json(folder / "config.json", text_config=text_config | rope)
    edit_json(folder / "tokenizer.json", post_processor=None)  # transformers adds BOS all the same
    preprocessor = {"image_resize_strategy": "resize-naive", "means": [[0.25] * 3] * 2, "stds": [[0.5] * 3] * 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))

    policy = load_policy(folder, **TOKENS)
    frequencies = 100.0 ** -(torch.arange(0, 16, 2) / 16) / 2
    torch.testing.assert_close(policy.language_model.model.rotary_emb.inv_freq, frequencies)
    assert policy.tokenize("go")[:2] == [1, 0]
    white = torch.full((1, 1, 1, 3), 255, dtype=torch.uint8)
    assert [pixels.unique().item() for pixels in policy.vision_backbone.pixels(white)] == [1.5, 1.5]


@pytest.mark.slow
def test_components_that_do_not_belong_together(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "l1", tmp_path / "mixed")
    projector = (folder / "proprio_projector--100_checkpoint.pt").rename(
        folder / "proprio_projector--200_checkpoint.pt"
    )
    with pytest.raises(UserError, match=r"several steps: action_head--100.*proprio_projector--200"):
        load_policy(folder, stats_key="quiz")

    trained = {
        f"proprio_projector.{key.removeprefix('module.')}": tensor for key, tensor in torch.load(projector).items()
    }
    save_file(read_shards(folder) | trained, folder / "model.safetensors")
    (folder / "action_head--100_checkpoint.pt").unlink()
    with pytest.warns(UserWarning, match="replaces the proprio_projector"):
        load_policy(folder, **TOKENS, head="tokens")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json", "dataset_statistics.json"])
def test_any_value_of_any_key_gives_a_policy_or_a_message(checkpoints, tmp_path, file):
    folder = shutil.copytree(checkpoints / "l1", tmp_path / "edited")
    original = read_json(folder / file)
    odd_values = [None, True, -1, "a", [], [[], {}], {}, {"action": {}}, {"action": {"q01": 1, "q99": "a", "mask": 3}}]
    for key, value in itertools.product(original, odd_values):
        (folder / file).write_text(json.dumps(original | {key: value}))
        try:
            policy = Checkpoint.find(folder).meta_model(schema.Policy(stats_key="quiz"), None)
        except UserError as error:
            assert str(folder) in str(error)
        else:
            assert policy.action_size == 7
