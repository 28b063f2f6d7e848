"""What openpi's, RLinf's and transformers' files record about a pi0 is honoured, refused by name, or named."""

import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json, tiny
from vla_rl import UserError, api, load_policy
from vla_rl.files import write_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGES = [np.full((28, 28, 3), 90, np.uint8)] * 2
STATISTICS = "assets/physical-intelligence/libero/norm_stats.json"


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints / "pi0", tmp_path / "pi0")


def test_a_prompt_that_is_cut_before_the_state_gets_a_warning(checkpoints):
    policy = tiny.load(checkpoints, "pi05-noise")
    policy.predict(IMAGES, "go left", np.zeros(8))
    with pytest.warns(UserWarning, match="longer than 200 tokens.*holds the state"):
        policy.predict(IMAGES, "go left " * 100, np.zeros(8))


@pytest.mark.parametrize("constant_part", ["state", "actions"])
def test_a_last_value_that_is_always_zero_is_not_padding(folder, constant_part):
    norm_stats = {"state": {"mean": [0.1] * 8, "std": [0.3] * 8}, "actions": {"mean": [0.1] * 7, "std": [0.3] * 7}}
    for values in norm_stats[constant_part].values():
        values[-1] = 0
    edit_json(folder / STATISTICS, norm_stats=norm_stats)
    assert load_policy(folder, preset="pi0_default").predict(IMAGES, "go", np.zeros(8)).shape == (4, 7)


def test_malformed_statistics_are_refused(folder):
    good = {"mean": [0] * 8, "std": [1] * 8}
    for actions, options, message in [
        ({"mean": [0] * 7, "std": [1] * 6}, {}, "all of one length"),
        ({"mean": ["a"] * 7, "std": [1] * 7}, {}, "lists of numbers"),
        ({"mean": [0] * 7}, {}, "mean and std"),
        ({"mean": [], "std": []}, {}, "empty"),
        ([1, 2], {}, "lacks the key norm_stats.actions"),
        (good, {"action_size": 9}, "8 values, where 9 are needed"),
        (good, {"state_size": 9}, "8 values, where 9 are needed"),
    ]:
        edit_json(folder / STATISTICS, norm_stats={"state": good, "actions": actions})
        with pytest.raises(UserError, match=message):
            load_policy(folder, preset="pi0_default", **options)


def test_the_config_that_transformers_writes_is_read(folder):
    config = load_policy(folder, preset="pi0_libero").network.config
    config.update({"chunk_size": 6, "num_inference_steps": 3, "min_period": 0.5})
    config.save_pretrained(folder)
    policy = load_policy(folder, preset="pi0_libero")
    assert (policy.horizon, policy.steps) == (6, 3)
    assert policy.network.embed_action_time.sinusoid_embeds.sinusoid_freq[0] == pytest.approx(2 * math.pi / 0.5)

    config.vlm_config.vision_config.num_attention_heads = 8
    config.save_pretrained(folder)
    with pytest.raises(UserError, match=r"vision_config\.num_attention_heads to 8"):
        load_policy(folder, preset="pi0_libero")


def test_openpis_config_is_checked(folder):
    edit_json(folder / "config.json", history_length=3)
    with pytest.warns(UserWarning, match="ignores: history_length"):
        load_policy(folder, preset="pi0_libero")
    (folder / "config.json").write_text('{"action_horizon": -1}')
    with pytest.raises(UserError, match="action_horizon is -1"):
        load_policy(folder, preset="pi0_libero")


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_preset_is_compared_with_the_trainers_metadata_without_running_it(folder):
    (folder / "config.json").unlink()
    config = {
        "model": {"action_horizon": 20, "max_token_len": 48, "discrete_state_input": False},
        "data": {"extra_delta_transform": False},
        "freeze_filter": tiny.KINDS["pi0"],
        "weight_loader": TouchesWhenUnpickled(folder / "ran"),
    }
    torch.save({"global_step": 1, "config": config}, folder / "metadata.pt")
    with pytest.warns(UserWarning, match=r"set policy\.horizon=20 policy\.delta_actions=false\.$"):
        load_policy(folder, preset="pi0_libero")
    load_policy(folder, preset="pi0_default", horizon=20)
    assert not (folder / "ran").exists()

    (folder / "metadata.pt").write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="could not be read"):
        load_policy(folder, preset="pi0_libero")


def test_rlinfs_noise_head_brings_its_range(folder):
    weights = load_file(folder / "model.safetensors")
    weights["noise_head.logvar_min"] = torch.tensor([math.log(0.1**2)])
    weights["noise_head.logvar_max"] = torch.tensor([math.log(0.4**2)])
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"has no noise_head\.mlp_logvar"):
        load_policy(folder, preset="pi0_libero", flow="noise")

    for index, shape in enumerate([(128, 48), (64, 128), (32, 64)]):
        layer = f"noise_head.mlp_logvar.moduleList.{index}.linear_1"
        weights |= {f"{layer}.weight": torch.zeros(shape), f"{layer}.bias": torch.zeros(shape[0])}
    save_file(weights, folder / "model.safetensors")
    deviations = load_policy(folder, preset="pi0_libero", flow="noise").exploration(torch.zeros(48))
    np.testing.assert_allclose(deviations, 0.2, atol=1e-6)  # the geometric mean


def test_rlinfs_steering_networks_are_refused_by_name(folder):
    weights = load_file(folder / "model.safetensors") | {"dsrl_action_noise_net.mean.weight": torch.ones(2, 2)}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match="dsrl_action_noise_net"):
        load_policy(folder, preset="pi0_libero")


def test_rlinfs_unmerged_lora_is_added(folder):
    layer = "paligemma_with_expert.paligemma.model.language_model.layers.0.self_attn.v_proj"
    lora_a, lora_b = torch.ones(2, 32) / 8, torch.ones(16, 2) / 8
    base = load_file(folder / "model.safetensors")
    saved = {}
    for name, tensor in base.items():
        name = name.replace(f"{layer}.", f"{layer}.base_layer.")
        saved[name.replace(".paligemma.", ".paligemma.base_model.model.")] = tensor
    wrapped = layer.replace(".paligemma.", ".paligemma.base_model.model.")
    saved |= {f"{wrapped}.lora_A.default.weight": lora_a, f"{wrapped}.lora_B.default.weight": lora_b}
    (folder / "model_state_dict").mkdir()
    torch.save(saved, folder / "model_state_dict/full_weights.pt")
    with pytest.warns(UserWarning, match="unmerged LoRA"):
        policy = load_policy(folder, preset="pi0_libero")
    weight = policy.network.model.vlm.language_model.layers[0].self_attn.v_proj.weight
    np.testing.assert_allclose(weight, base[f"{layer}.weight"] + 2 / 64, atol=1e-6)


def test_a_preset_is_compared_with_the_config_of_rlinfs_run(folder, tmp_path):
    save = folder.rename(tmp_path / "global_step_10")
    config = tmp_path / "config.yaml"
    config.write_text("actor: {model: {num_steps: 4, num_action_chunks: 2, openpi: {num_steps: '${..num_steps}'}}}")
    with pytest.warns(UserWarning, match=r"set policy\.flow_steps=4 policy\.chunk=2\.$"):
        load_policy(save, preset="pi0_libero")
    config.write_text("actor: {model: {openpi: {config_name: pi0_metaworld}}}")
    with pytest.warns(UserWarning, match="with its config pi0_metaworld"):
        load_policy(save, preset="pi0_libero")
    config.write_text("actor: {model: {openpi: {state_indices: [0, 2]}}}")
    with pytest.raises(UserError, match="state_indices"):
        load_policy(save, preset="pi0_libero")


@pytest.mark.parametrize("place", [STATISTICS, STATISTICS.removeprefix("assets/")])
def test_an_adapters_statistics_count_in_openpis_and_rlinfs_places(folder, tmp_path, place):
    adapter = tmp_path / "adapter"
    (adapter / place).parent.mkdir(parents=True)
    statistics = read_json(folder / STATISTICS)
    statistics["norm_stats"]["actions"]["mean"] = [mean + 10 for mean in statistics["norm_stats"]["actions"]["mean"]]
    write_json(adapter / place, statistics)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": str(folder)}
    write_json(adapter / "adapter_config.json", config)
    outputs, inputs = load_file(folder / "model.safetensors")["action_out_proj.weight"].shape
    matrices = {"lora_A": torch.zeros(1, inputs), "lora_B": torch.zeros(outputs, 1)}
    tensors = {f"base_model.model.action_out_proj.{name}.weight": matrix for name, matrix in matrices.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    api.merge(adapter, adapter / "merged")

    def act(path):
        return load_policy(path, preset="pi0_libero").predict(IMAGES, "go", np.zeros(8), noise=np.zeros((4, 32)))

    np.testing.assert_allclose(act(adapter), act(folder) + 10, atol=1e-5)
    np.testing.assert_allclose(act(adapter / "merged"), act(folder) + 10, atol=1e-5)
