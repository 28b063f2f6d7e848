"""Each key, step and tensor of LeRobot's pi0 and pi0.5 is honoured, refused by name, or named in a warning."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import interpolate, pad

from tests.support import read_json
from tests.support.joint_robots import joint_robot
from tests.support.lerobot_checkpoints import EMBED_TOKENS, LM_HEAD, MODES, STATE, LeRobotFiles, unit_statistics
from vla_rl import UserError, api, load_policy
from vla_rl.config import schema
from vla_rl.display import Silent
from vla_rl.errors import MissingStatistics
from vla_rl.policies.family import TrainingData
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # so a test expects every warning that it causes

RNG = np.random.default_rng(0)
SCENE, WRIST = RNG.integers(256, size=(2, 28, 28, 3), dtype=np.uint8)
WIDE = RNG.integers(256, size=(40, 64, 3), dtype=np.uint8)
NOISE = RNG.standard_normal((4, 32))
POSE = np.arange(8) / 8 - 0.5
VISION = "model.paligemma_with_expert.paligemma.model.vision_tower."
OLD_VISION = "model.paligemma_with_expert.paligemma.vision_tower."
SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")


@pytest.fixture
def load(tmp_path):
    """Return a function that writes the files into a new folder, and loads them."""
    numbers = itertools.count()
    return lambda files, **options: load_policy(files.write(tmp_path / str(next(numbers))), **options)


@pytest.fixture
def pi0(checkpoints):
    return LeRobotFiles(checkpoints / "pi0")


@pytest.fixture
def pi05(checkpoints):
    return LeRobotFiles(checkpoints / "pi05")


def act(policy, images=(SCENE, WRIST), state=POSE):
    return policy.predict(images, "go left", state, NOISE)


def first_input(module, run):
    """Return the first argument of the module's first call while `run` runs."""
    seen = []
    with module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        run()
    return seen[0]


def prompt_of(policy, state=POSE):
    ids = first_input(policy.network.model.vlm.language_model.embed_tokens, lambda: act(policy, state=state))
    return policy.prompt_tokenizer.tokenizer.decode(ids[0].tolist())


def state_token_of(policy, state):
    return first_input(policy.network.embed_action_time.state_proj, lambda: act(policy, state=state))[0]


def rename(files, **slots):
    rename_map = {f"observation.images.{name}": f"observation.images.{slot}" for name, slot in slots.items()}
    files.pre["rename_observations_processor"]["rename_map"] = rename_map


def prepared(folder, out, robot, **options):
    """Return the checkpoint in `folder` with the statistics of a dataset whose values are all near 5."""
    rng = np.random.default_rng(0)
    states = rng.normal(5, 0.01, (20, robot.state_size))
    actions = rng.normal(5, 0.01, (20, robot.action_size))
    preparation = Preparation(Checkpoint.find(folder), schema.Policy(**options), "arms", "dataset", robot)
    return preparation.write(out, TrainingData(robot, [states], [actions]), seed=0).folder


# Releases.

STATE_DIGITS = "64 80 96 112 128 144 160 176"
SHORT_PROMPT = f"Task: go left, State: {STATE_DIGITS};\nAction: "
PADDED_PROMPT = f"Task: go left, State: {STATE_DIGITS}{' 128' * 24};\nAction: "


@pytest.mark.parametrize(("version", "prompt"), [("0.4", PADDED_PROMPT), ("0.5.0", SHORT_PROMPT)], ids=["0.4", "0.5.0"])
def test_a_version_that_the_files_do_not_state_is_inferred_aloud(checkpoints, load, version, prompt):
    with pytest.warns(UserWarning, match=rf"read as from {version[:3]}.*pads the state.*policy\.lerobot_version"):
        policy = load(LeRobotFiles(checkpoints / "pi05", version))
    assert prompt_of(policy) == prompt


def test_the_version_key_decides_the_prompt(checkpoints, pi05, load):
    assert prompt_of(load(pi05)) == SHORT_PROMPT
    assert prompt_of(load(pi05, lerobot_version="0.4.4")) == PADDED_PROMPT
    assert prompt_of(load(LeRobotFiles(checkpoints / "pi05", "0.4"), lerobot_version=0.6)) == SHORT_PROMPT
    with pytest.raises(UserError, match=r"Remove policy\.lerobot_version"):
        load_policy(checkpoints / "pi05", preset="pi05_libero", lerobot_version="0.4")


@pytest.mark.parametrize(("version", "rows", "bar"), [("0.3", (11, 0), 0), ("0.4", (5, 6), -1), ("0.6", (5, 6), 0)])
def test_each_release_has_its_own_bars(checkpoints, load, version, rows, bar):
    policy = load(LeRobotFiles(checkpoints / "pi0", version))
    dark = np.full((28, 28, 3), (0, 0, 1), np.uint8)
    pixels = first_input(policy.network.model.vlm.vision_tower, lambda: act(policy, [WIDE, dark]))
    resized = interpolate(torch.from_numpy(WIDE).permute(2, 0, 1)[None] / 255, (17, 28), mode="bilinear")
    expected = pad(resized, (0, 0, *rows), value=bar) * 2 - 1
    np.testing.assert_allclose(pixels[0], expected[0], atol=1.001 / 255)  # half a grey level
    assert pixels[1].min() == -1


def test_pi0s_version_is_in_doubt_only_with_bars(checkpoints, load):
    files = LeRobotFiles(checkpoints / "pi0", "0.4")
    files.config["input_features"]["observation.images.image"]["shape"] = [3, 480, 640]
    with pytest.warns(UserWarning, match="not square with -3"):
        load(files)


def test_a_checkpoint_from_before_the_processors_acts_as_in_todays_layout(checkpoints, pi0, load):
    old = LeRobotFiles(checkpoints / "pi0", "0.3")
    for files in (old, pi0):
        files.statistics[STATE]["mean"] = [0.3] * 8
        files.statistics["action"]["std"] = [3.0] * 7
    policy = load(old)
    np.testing.assert_allclose(act(policy), act(load(pi0)), atol=1e-6)
    assert len(policy.tokenize("x" * 300)) == 302  # that release does not cut a prompt


def test_an_old_base_without_statistics_gets_a_datasets(checkpoints, tmp_path):
    old = LeRobotFiles(checkpoints / "pi0", "0.3")
    old.statistics["action"] = {"mean": [math.inf] * 7, "std": [math.inf] * 7}
    folder = old.write(tmp_path / "old")
    with pytest.raises(MissingStatistics, match="no statistics for action"):
        load_policy(folder)
    policy = load_policy(prepared(folder, tmp_path / "out", joint_robot(3, 8)))
    np.testing.assert_allclose(act(policy), np.full((4, 3), 5), atol=0.1)


def test_lerobots_aloha_conversion_has_its_own_gripper_angles(checkpoints, load):
    files = LeRobotFiles(checkpoints / "pi0", "0.3", state_size=14, action_size=14)
    plain = load(files)
    files.config["adapt_to_pi_aloha"] = True
    signs = np.array([1, -1, -1, 1, 1, 1, 1] * 2)
    state = np.full(14, 0.5)
    finger = (0.01844 + 0.058) / 2
    converted = signs * state
    converted[[6, 13]] = (math.asin((0.022**2 + finger**2 - 0.036**2) / (0.044 * finger)) - 0.4) / 1.1
    expected = signs * act(plain, state=converted)
    expected[:, [6, 13]] = (expected[:, [6, 13]] * 1.1 + 0.4 + 0.6213) / (1.491 + 0.6213)
    np.testing.assert_allclose(act(load(files), state=state), expected, atol=1e-5)


# Tensors and adapters.


def write_adapter(folder, base, files):
    """Write a LeRobot LoRA fine-tune that changes no weight, with the config and processors of `files`."""
    files.config["use_peft"] = True
    files.write_without_weights(folder)
    rows, columns = files.weights["model.action_out_proj.weight"].shape
    layer = "base_model.model.model.action_out_proj"
    lora = {f"{layer}.lora_A.weight": torch.ones(2, columns), f"{layer}.lora_B.weight": torch.zeros(rows, 2)}
    save_file(lora, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["action_out_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    return folder


def test_the_trained_embedding_is_used_and_merged(pi0, load, tmp_path):
    expected = act(load(pi0))
    pi0.weights[LM_HEAD] = torch.zeros_like(pi0.weights[EMBED_TOKENS])
    base = pi0.write(tmp_path / "base")
    api.merge(write_adapter(tmp_path / "adapter", base, pi0), tmp_path / "merged", display=Silent())
    for folder in (base, tmp_path / "merged"):
        np.testing.assert_allclose(act(load_policy(folder)), expected, atol=1e-6)


def test_an_adapters_own_config_and_statistics_replace_its_bases(pi05, tmp_path):
    base = pi05.write(tmp_path / "base")
    pi05.config["n_action_steps"] = 3
    pi05.statistics["action"]["mean"] = [10.0] * 7
    del pi05.pre["to_batch_processor"]  # so that its file of statistics has another name
    adapter = write_adapter(tmp_path / "adapter", base, pi05)
    api.merge(adapter, tmp_path / "merged", display=Silent())
    expected = act(load_policy(base)) + 10
    for folder in (adapter, tmp_path / "merged"):
        policy = load_policy(folder)
        assert policy.chunk == 3
        np.testing.assert_allclose(act(policy), expected, atol=1e-5)
    assert len(list((tmp_path / "merged").glob("policy_preprocessor_*"))) == 1
    merged_config = json.loads((tmp_path / "merged/config.json").read_text())
    assert merged_config == json.loads((adapter / "config.json").read_text()) | {"use_peft": False}

    for path in adapter.glob("policy_*"):
        path.unlink()
    with pytest.raises(UserError, match=r"adapter lacks policy_preprocessor\.json"):
        load_policy(adapter)


@pytest.mark.parametrize(
    ("stored", "adapted"),
    [
        (LM_HEAD, EMBED_TOKENS),
        ("model.action_time_mlp_out.weight", "model.time_mlp_out.weight"),
        (f"{VISION}vision_model.post_layernorm.weight", f"{VISION}post_layernorm.weight"),
        (f"{VISION}vision_model.post_layernorm.weight", f"{OLD_VISION}vision_model.post_layernorm.weight"),
    ],
    ids=["embedding", "time", "vision", "older"],
)
def test_an_adapter_may_spell_a_name_unlike_its_base(checkpoints, load, tmp_path, stored, adapted):
    files = LeRobotFiles(checkpoints / "pi0", "0.4")
    adapter = write_adapter(tmp_path / "adapter", files.write(tmp_path / "base"), files)
    files.weights[stored] = files.weights[stored] * 2
    tensors = load_file(adapter / "adapter_model.safetensors") | {f"base_model.model.{adapted}": files.weights[stored]}
    save_file(tensors, adapter / "adapter_model.safetensors")
    files.config["use_peft"] = False
    api.merge(adapter, tmp_path / "merged", display=Silent())
    expected = act(load(files))
    for folder in (adapter, tmp_path / "merged"):
        np.testing.assert_allclose(act(load_policy(folder)), expected, atol=1e-5)


def test_pi0s_parts_in_a_pi05_are_skipped_as_in_lerobot(pi05, load):
    expected = act(load(pi05))
    pi05.weights["model.state_proj.weight"] = torch.ones(48, 32)
    pi05.weights["model.paligemma_with_expert.gemma_expert.model.layers.0.input_layernorm.weight"] = torch.ones(48)
    np.testing.assert_array_equal(act(load(pi05)), expected)


def test_pi0s_state_may_be_narrower_than_its_actions(pi0, load):
    expected = act(load(pi0))
    pi0.weights["model.state_proj.weight"] = pi0.weights["model.state_proj.weight"][:, :10].clone()
    np.testing.assert_allclose(act(load(pi0)), expected, atol=1e-5)
    pi0.statistics[STATE] = unit_statistics(11)
    with pytest.raises(UserError, match="reads at most 10"):
        load(pi0)


# Cameras.


def test_cameras_are_matched_by_name_when_the_wrist_is_listed_first(checkpoints, pi0, load):
    files = LeRobotFiles(checkpoints / "pi0", cameras=("wrist_image", "image"))
    policy = load(files)
    expected = act(load(pi0), [WRIST, SCENE])  # the same network, given the wrist first
    assert policy.view.cameras == ("scene", "wrist")
    for images in ([SCENE, WRIST], {"wrist": WRIST, "scene": SCENE}, {"wrist_image": WRIST, "image": SCENE}):
        np.testing.assert_array_equal(act(policy, images), expected)

    inputs = policy.observe([SCENE, WRIST], "go left", POSE)
    perceived = inputs._replace(images=policy.perceive(inputs.images))
    np.testing.assert_array_equal(policy.features(perceived), policy.features(inputs))
    with pytest.warns(UserWarning, match="unless you mean to swap them"):
        load(files, cameras=["scene", "wrist"])


def test_renamed_cameras_fill_their_slots_and_the_others_stay_empty(checkpoints, pi05, load, tmp_path):
    policy = load(pi05)
    files = LeRobotFiles(checkpoints / "pi05", cameras=SLOTS)
    files.config["input_features"][STATE]["shape"] = [32]
    rename(files, image=SLOTS[0], image2=SLOTS[1])
    np.testing.assert_array_equal(act(load(files)), act(policy))
    rename(files, image=SLOTS[2], image2=SLOTS[0])
    np.testing.assert_array_equal(act(load(files)), act(policy, [WRIST, SCENE]))

    out = prepared(files.write(tmp_path / "base"), tmp_path / "out", joint_robot(7, 8))
    keys = ["observation.images.image2", "observation.images.image", STATE]
    assert list(read_json(out / "config.json")["input_features"]) == keys
    assert load_policy(out).view.cameras == ("scene", "wrist")


def test_a_camera_that_is_not_renamed_stays_if_the_dataset_had_it(checkpoints, pi0, load):
    rename(pi0, hand="image2")
    assert load(pi0).clients.camera_names == {"scene": "image", "wrist": "hand"}

    files = LeRobotFiles(checkpoints / "pi0", cameras=(*SLOTS, "empty_camera_0"))
    rename(files, side=SLOTS[2])
    files.statistics |= {f"observation.images.{name}": {"mean": [[[0.5]]] * 3} for name in (SLOTS[0], "side")}
    assert load(files).view.cameras == (SLOTS[0], "side")


# Statistics and steps.


@pytest.mark.parametrize(
    ("mode", "low", "high"), [("QUANTILES", "q01", "q99"), ("QUANTILE10", "q10", "q90"), ("MIN_MAX", "min", "max")]
)
def test_a_processors_own_mode_and_epsilon_count(pi0, load, mode, low, high):
    normalized = act(load(pi0), state=2 * (POSE + 1) / np.array([4] * 7 + [0.5]) - 1)
    for step in (pi0.pre["normalizer_processor"], pi0.post["unnormalizer_processor"]):
        step.update(eps=0.5, norm_map=MODES | {"STATE": mode, "ACTION": mode})
    pi0.statistics[STATE][high] = [3.0] * 7 + [-1.0]
    pi0.statistics["action"][low] = [-3.0] * 7
    np.testing.assert_allclose(act(load(pi0)), (normalized + 1) * 4 / 2 - 3, atol=1e-5)


def test_epsilon_is_added_only_to_a_deviation_that_divides(pi0, load):
    expected = act(load(pi0), state=POSE / 1.5)
    pi0.pre["normalizer_processor"]["eps"] = 0.5
    pi0.post["unnormalizer_processor"]["eps"] = 0.5
    np.testing.assert_allclose(act(load(pi0)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "setting", [{"normalize_observation_keys": []}, {"features": {}}, {"norm_map": {"ENV": "MIN_MAX"}}]
)
def test_a_state_that_the_normalizer_leaves_out_stays_raw(pi0, load, setting):
    pi0.statistics[STATE]["mean"] = [9.0] * 8
    pi0.pre["normalizer_processor"].update(setting)
    np.testing.assert_allclose(state_token_of(load(pi0), POSE)[:8], POSE)


def test_the_statistics_tell_the_states_size(pi0, load):
    pi0.statistics[STATE] = unit_statistics(14)  # the config keeps its base's 8
    state = np.arange(14.0)
    np.testing.assert_allclose(state_token_of(load(pi0), state)[:14], state, atol=1e-5)


@pytest.mark.parametrize("name", ["relative_actions_processor", "delta_actions_processor"])
def test_relative_actions_are_added_to_the_state(pi05, load, name):
    plain = act(load(pi05))
    pi05.config["use_relative_actions"] = True
    pi05.pre["relative_actions_processor"].update(
        enabled=True, exclude_joints=["Gripper"], action_names=["x", "left_gripper.pos", "z"]
    )
    pi05.pre = {step.replace("relative_actions_processor", name): settings for step, settings in pi05.pre.items()}
    pi05.post["absolute_actions_processor"]["enabled"] = True
    np.testing.assert_allclose(act(load(pi05)), plain + POSE[:7] * [1, 0, 1, 1, 1, 1, 1], atol=1e-6)


def test_new_delta_columns_are_written_into_lerobots_steps(pi05, tmp_path):
    out = prepared(pi05.write(tmp_path / "base"), tmp_path / "out", joint_robot(3, 8), delta_columns=[0, 2])
    (out / "vla_rl.json").unlink()
    policy = load_policy(out)
    np.testing.assert_allclose(act(policy, state=np.full(8, 6.0)), np.tile([6, 5, 6], (4, 1)), atol=0.1)


def test_the_tokenizer_step_sets_the_prompts_length(pi0, load):
    pi0.pre["tokenizer_processor"]["max_length"] = 5
    with pytest.warns(UserWarning, match="longer than 5 tokens"):
        assert len(load(pi0).tokenize("x" * 300)) == 5
    pi0.pre["tokenizer_processor"]["truncation"] = False
    assert len(load(pi0).tokenize("x" * 300)) == 302


def test_the_time_embedding_and_sampling_follow_the_config(pi05, load, monkeypatch):
    pi05.config.update(min_period=0.5, max_period=2.0, time_sampling_scale=0.5, time_sampling_offset=0.2)
    pi05.config.update(time_sampling_beta_alpha=1e4, time_sampling_beta_beta=3e4)
    policy = load(pi05)
    embedding = first_input(policy.network.embed_action_time.time_mlp_in, lambda: act(policy))
    angles = 2 * np.pi / np.geomspace(0.5, 2, 24)  # at the first step, whose time is 1
    np.testing.assert_allclose(embedding[0], np.concatenate([np.sin(angles), np.cos(angles)]), atol=1e-5)

    times = []
    monkeypatch.setattr(policy, "velocity", lambda _, x, time: times.append(time) or (x, x))
    policy.imitation_loss(policy.observe([SCENE, WRIST], "go", POSE), np.zeros((1, 4, 7)))
    assert times[0].item() == pytest.approx(0.2 + 0.5 / 4, abs=0.01)


def moved_last(steps, name):
    steps[name] = steps.pop(name)


REFUSED = {
    "use_visual_memory": lambda files: files.config.update(use_visual_memory=True),
    "use_proprioceptive_memory": lambda files: files.config.update(use_proprioceptive_memory=True),
    "use_delta_joint_actions_aloha": lambda files: files.config.update(use_delta_joint_actions_aloha=True),
    "use_relative_actions": lambda files: files.config.update(use_relative_actions=True),
    "absolute_actions_processor": lambda files: files.pre["relative_actions_processor"].update(enabled=True),
    "image_resolution": lambda files: files.config.update(image_resolution=[28, 56]),
    "chunk_size is 'many'": lambda files: files.config.update(chunk_size="many"),
    "'n_action_steps' is required": lambda files: files.config.pop("n_action_steps"),
    "action has the shape": lambda files: files.config["output_features"]["action"].update(shape=[10**12]),
    "num_inference_steps": lambda files: files.config.update(num_inference_steps=10**9),
    "min_period is 0": lambda files: files.config.update(min_period=0),
    "has the type pi0,": lambda files: files.config.update(type="pi0"),
    "list no camera": lambda files: files.config.update(input_features=None),
    "image_crop_resize_processor": lambda files: files.pre.update(image_crop_resize_processor={}),
    "my_clip": lambda files: files.post.update(my_clip={}),
    "normalizer_processor after pi05_prepare": lambda files: moved_last(files.pre, "normalizer_processor"),
    "include_state_in_prompt": lambda files: files.pre["pi05_prepare_state_tokenizer_processor_step"].update(
        include_state_in_prompt=False
    ),
    "tokenizer_name t5": lambda files: files.pre["tokenizer_processor"].update(tokenizer_name="t5"),
    "VISUAL": lambda files: files.pre["normalizer_processor"].update(norm_map=MODES | {"VISUAL": "MEAN_STD"}),
    "norm_map.STATE is 'LOG'": lambda files: files.pre["normalizer_processor"].update(norm_map={"STATE": "LOG"}),
    "norm_map.action": lambda files: files.post["unnormalizer_processor"].update(norm_map={"action": "MEAN_STD"}),
    "have 6 values, and its output_features 7": lambda files: files.statistics.update(action=unit_statistics(6)),
    "negative std": lambda files: files.statistics["action"].update(std=[-1.0] * 7),
    "all of one length": lambda files: files.statistics[STATE].update(std=[1.0] * 7),
}
NAMED_IN_A_WARNING = {
    "ignores: use_depth": lambda files: files.config.update(use_depth=True),
    "ignores: clip": lambda files: files.pre["normalizer_processor"].update(clip=5),
    "rtc_config": lambda files: files.config.update(rtc_config={"enabled": True}),
    "use_peft": lambda files: files.config.update(use_peft=True),
    "more n_action_steps": lambda files: files.config.update(n_action_steps=99),
    "policy.bf16_rope": lambda files: files.config.update(dtype="bfloat16"),
    "lacks the step pi05_prepare": lambda files: files.pre.pop("pi05_prepare_state_tokenizer_processor_step"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused_by_name(pi05, load, message):
    REFUSED[message](pi05)
    with pytest.raises(UserError, match=message):
        load(pi05)


@pytest.mark.parametrize("message", NAMED_IN_A_WARNING)
def test_what_is_left_to_the_user_is_named(pi05, load, message):
    NAMED_IN_A_WARNING[message](pi05)
    with pytest.warns(UserWarning, match=message):
        load(pi05)


def test_pi0_fast_is_refused_by_name(pi0, load):
    pi0.config["type"] = "pi0_fast"
    pi0.weights = {name: tensor for name, tensor in pi0.weights.items() if ".paligemma." in name}
    with pytest.raises(UserError, match="pi0_fast, which is not supported"):
        load(pi0)


def test_legacy_reads_only_what_the_first_release_did(checkpoints, pi05, load):
    expected = act(load(pi05), [WIDE, SCENE])
    files = LeRobotFiles(checkpoints / "pi05", "0.4", cameras=("wrist_image", "image"))
    files.weights[EMBED_TOKENS] = torch.zeros_like(files.weights[LM_HEAD])
    files.config["min_period"] = 1.0
    files.pre["normalizer_processor"]["eps"] = 0.5
    files.pre["my_crop"] = {}
    policy = load(files, lerobot_version="legacy")
    assert policy.view.cameras == ("wrist", "scene")
    np.testing.assert_array_equal(act(policy, [WIDE, SCENE]), expected)


@pytest.mark.parametrize("key", ["use_relative_actions", "use_visual_memory", "use_proprioceptive_memory"])
def test_legacy_refuses_what_the_first_release_did(pi05, load, key):
    pi05.config[key] = True
    with pytest.raises(UserError, match=f"{key}, which is not supported with policy.lerobot_version=legacy"):
        load(pi05, lerobot_version="legacy")


def test_what_the_first_release_trained_keeps_its_prompt(checkpoints, tmp_path):
    files = LeRobotFiles(checkpoints / "pi05", "0.4")
    folder = files.write(tmp_path / "merged")
    card = {"format": 1, "policy": {"family": "pi05", "stats_key": None}, "suite": "libero_goal"}
    (folder / "vla_rl.json").write_text(json.dumps(card))
    assert prompt_of(load_policy(folder)) == SHORT_PROMPT
