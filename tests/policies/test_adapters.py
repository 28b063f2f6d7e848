"""Each option of peft's LoRA gives what peft itself gives, loaded and merged, or is refused by name."""

import dataclasses
import itertools
import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json, tiny
from tests.support.training import predictions
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.merge import merge
from vla_rl.model_files import peft_config
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

OPTIONS = tiny.KINDS["oft-tokens"].options
TENSORS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
ODD_VALUES = [None, True, -1, 10**400, float("nan"), "", "(?i)*", "(?i)a", ["("], [None], {"a": {}}]
slow = pytest.mark.slow


def train_with_peft(base, folder, safe_serialization=True, **settings):
    """Save an adapter whose trainable tensors have all moved, and return peft's model."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "proj"]} | settings)
    model = peft.get_peft_model(load_policy(base, **OPTIONS), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    edit_json(folder / CONFIG, base_model_name_or_path=str(base))
    return model.eval()


@torch.no_grad()
def logits(policy):
    images = torch.randint(
        256, (1, *policy.view.shape()), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    inputs = policy.observe(list(images[0].numpy()), "go left")
    return policy.language_model.lm_head(policy.read_slots(inputs))[..., policy.ids]


@pytest.fixture(scope="module")
def plain_adapter(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train_with_peft(checkpoints / "tokens", folder)
    return folder


@pytest.fixture
def adapter(plain_adapter, tmp_path):
    return shutil.copytree(plain_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"rank_pattern": {r"layers\.1\..*q_proj": 2}, "alpha_pattern": {"attn.proj": 16}, "use_rslora": True},
            marks=slow,
        ),
        {"target_modules": ["embed_tokens", "lm_head"], "safe_serialization": False},
        pytest.param({"target_modules": ["q_proj", "proj", "embed_tokens"], "use_dora": True}, marks=slow),
        {"trainable_token_indices": {"embed_tokens": [29871, 2, 11]}, "modules_to_save": ["fc3"], "bias": "all"},
        pytest.param(
            {"target_modules": ["qkv", "fc3"], "lora_bias": True, "bias": "lora_only", "lora_dropout": 0.5}, marks=slow
        ),
        pytest.param({"target_modules": "all-linear", "exclude_modules": ["lm_head"]}, marks=slow),
        pytest.param(
            {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"}, marks=slow
        ),
        pytest.param({"target_modules": r".*\.[kv]_proj", "ensure_weight_tying": True}, marks=slow),
        pytest.param({"trainable_token_indices": [29871, 1]}, marks=slow),
        *(
            pytest.param({"target_modules": ["q_proj"], "init_lora_weights": method}, marks=slow)
            for method in ("gaussian", "eva", "orthogonal", "mica", "nora")
        ),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_an_adapter_loads_and_merges_as_in_peft(checkpoints, tmp_path, settings):
    base = checkpoints / "tokens"
    theirs = train_with_peft(base, tmp_path / "adapter", **settings)
    expected = logits(theirs)
    assert (expected - logits(load_policy(base, **OPTIONS))).abs().max() > 0.01
    torch.testing.assert_close(logits(load_policy(tmp_path / "adapter", **OPTIONS)), expected, atol=1e-4, rtol=0)

    merge(tmp_path / "adapter", tmp_path / "merged")
    merged = load_policy(tmp_path / "merged", **OPTIONS)
    torch.testing.assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict(), atol=1e-5, rtol=0)


def test_every_key_of_the_installed_peft_is_accounted_for():
    known = {*peft_config.PeftConfig.model_fields, *peft_config._WITHOUT_EFFECT, *peft_config._UNSUPPORTED}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known


def test_settings_that_cannot_be_honoured_are_refused_by_name(adapter):
    original = (adapter / CONFIG).read_text()
    base_changing = ["pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "astra", "lora_ga"]
    for key, value in [
        *(("init_lora_weights", method) for method in base_changing),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["fc3.weight"]),
        ("alora_invocation_tokens", [5]),
        ("fan_in_fan_out", True),
        ("enable_lora", [True, False, True]),
        ("kasa_config", {"beta": 0.1}),
        ("a_later_option", True),
        ("peft_type", "IA3"),
        ("lora_alpha", float("inf")),
        ("r", 0),
        ("alpha_pattern", {"(": 2}),
        # The tensors say otherwise.
        ("rank_pattern", {"q_proj": 2}),
        ("use_dora", True),
        ("lora_bias", True),
        ("trainable_token_indices", [3]),
        ("target_modules", ["proj"]),
        ("exclude_modules", ["q_proj"]),
        ("layers_to_transform", [0]),
    ]:
        (adapter / CONFIG).write_text(original)
        edit_json(adapter / CONFIG, **{key: value})
        with pytest.raises(UserError, match=key):
            Checkpoint.find(adapter)
    (adapter / CONFIG).write_text(original)
    edit_json(adapter / CONFIG, a_later_option=None, merge_weights=True, runtime_config={"offload": False})
    assert Checkpoint.find(adapter).adapter.scale == 1.5


@slow
def test_keys_that_still_hold_pefts_wrappers(checkpoints, adapter):
    bias = torch.full((tiny.WIDTH,), 0.5)
    tensors = load_file(adapter / TENSORS)
    save_file(tensors | {f"{PREFIX}projector.fc3.bias": bias}, adapter / TENSORS)
    expected = logits(load_policy(adapter, **OPTIONS))

    tensors = {key.replace(".weight", ".default.weight"): tensor for key, tensor in tensors.items()}
    tensors[f"{PREFIX}projector.fc3.modules_to_save.default.bias"] = bias
    tensors[f"{PREFIX}projector.fc3.original_module.bias"] = torch.zeros(tiny.WIDTH)
    save_file(tensors, adapter / TENSORS)
    assert torch.equal(logits(load_policy(adapter, **OPTIONS)), expected)

    save_file(tensors | {f"{PREFIX}projector.fc3.lora_E": bias.clone()}, adapter / TENSORS)
    with pytest.raises(UserError, match=r"fc3.lora_E"):
        Checkpoint.find(adapter)


@slow
def test_an_adapter_of_the_wrapped_network_fits_a_base_of_the_bare_one(checkpoints, tmp_path):
    """LeRobot holds the network as `model`, and a base's file may have its names with or without that."""
    base = checkpoints / "pi05"
    weight = load_file(base / "model.safetensors")["action_out_proj.weight"]
    lora_a, lora_b = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
    folder = tmp_path / "adapter"
    peft.LoraConfig(r=2, lora_alpha=1, target_modules=r"model\.action_out_proj").save_pretrained(folder)
    layer = f"{PREFIX}model.action_out_proj"
    save_file({f"{layer}.lora_A.weight": lora_a, f"{layer}.lora_B.weight": lora_b}, folder / TENSORS)

    merge(folder, tmp_path / "merged", base)
    merged_weight = load_file(tmp_path / "merged/model.safetensors")["action_out_proj.weight"]
    torch.testing.assert_close(merged_weight, weight + lora_b @ lora_a / 2)
    adapted = predictions(load_policy(base, adapter=folder, preset="pi05_libero"))
    assert adapted == pytest.approx(predictions(load_policy(tmp_path / "merged", preset="pi05_libero")), abs=1e-3)


def test_an_adapter_on_the_weights_that_it_came_with_is_not_applied_in_silence(checkpoints, adapter, tmp_path):
    tuned = shutil.copytree(checkpoints / "tokens", tmp_path / "tuned")
    shutil.copytree(adapter, tuned / "lora_adapter")
    for folder in (tuned / "lora_adapter", adapter):
        with pytest.warns(UserWarning, match="already merged"):
            Checkpoint.find(tuned, folder)

    (tuned / "lora_adapter" / TENSORS).write_text("version https://git-lfs.github.com/spec/v1\n")
    with warnings.catch_warnings(action="error"):
        assert Checkpoint.find(tuned, adapter).adapter.folder == adapter


def test_a_folder_with_both_an_adapter_and_a_model(checkpoints, adapter):
    (adapter / "pytorch_model.bin").write_text("what transformers' Trainer leaves beside an adapter")
    assert Checkpoint.find(adapter).folder == checkpoints / "tokens"
    shutil.copytree(checkpoints / "tokens", adapter, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="taken to be merged"):
        assert Checkpoint.find(adapter).adapter is None


def test_any_value_of_any_key_gives_an_adapter_or_a_message(adapter):
    original = (adapter / CONFIG).read_text()
    for key, value in itertools.product(json.loads(original), ODD_VALUES):
        (adapter / CONFIG).write_text(json.dumps(json.loads(original) | {key: value}))
        try:
            opened = Adapter(adapter)
        except UserError as error:
            assert str(adapter) in str(error)
        else:
            assert 0 < opened.scale < float("inf")


def test_a_nan_in_an_adapter_is_refused(adapter, tmp_path):
    tensors = load_file(adapter / TENSORS)
    key = max(tensors)
    tensors[key].view(-1)[-1] = torch.nan
    save_file(tensors, adapter / TENSORS)
    with pytest.raises(UserError, match=f"{key} is not finite"):
        load_policy(adapter, **OPTIONS)
    with pytest.raises(UserError, match=f"{key} is not finite"):
        merge(adapter, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_a_merge_that_overflows_is_refused(adapter, tmp_path):
    edit_json(adapter / CONFIG, lora_alpha=1e9)
    with pytest.raises(UserError, match=r"not finite in torch.float16"):
        merge(adapter, tmp_path / "merged", tiny.openvla(tmp_path / "half", dtype=torch.float16))


def test_latest_is_resolved_once(checkpoints, plain_adapter, tmp_path):
    for save, alpha in (("000001", 6), ("000002", 60)):
        edit_json(shutil.copytree(plain_adapter, tmp_path / save / "adapter") / CONFIG, lora_alpha=alpha)
    second = tmp_path / "000002/adapter" / TENSORS
    save_file({key: -tensor.flip(0) for key, tensor in load_file(second).items()}, second)
    latest = tmp_path / "latest"
    latest.symlink_to("000001")
    checkpoint = Checkpoint.find(latest / "adapter")
    opened = Adapter(latest / "adapter")
    fingerprint = checkpoint.fingerprint()

    latest.unlink()
    latest.symlink_to("000002")
    assert checkpoint.adapter.folder == opened.folder == tmp_path / "000001/adapter"
    assert checkpoint.fingerprint() == fingerprint != Checkpoint.find(latest / "adapter").fingerprint()


@slow
def test_an_adapters_own_config_counts_loaded_and_merged(checkpoints, adapter, tmp_path):
    shutil.copy(checkpoints / "tokens/config.json", adapter)
    edit_json(adapter / "config.json", n_action_bins=128)
    merge(adapter, tmp_path / "merged")
    for folder in (adapter, tmp_path / "merged"):
        assert load_policy(folder, **OPTIONS).ids == slice(32000 - 128, 32000)

    (adapter / "config.json").write_text('{"learning_rate": 0.1}')  # a trainer's notes, and no model's config
    merge(adapter, tmp_path / "again")
    assert read_json(tmp_path / "again/config.json")["n_action_bins"] == 256
    assert load_policy(adapter, **OPTIONS).ids == slice(32000 - 256, 32000)


def test_a_module_to_save_without_its_tensor_is_named(checkpoints, adapter):
    edit_json(adapter / "adapter_config.json", modules_to_save=["lm_head", "classifier"])
    with pytest.warns(UserWarning, match="in modules_to_save") as warned:
        Checkpoint.find(checkpoints / "tokens", adapter)
    assert ["lm_head" in str(warning.message) for warning in warned] == [True]
