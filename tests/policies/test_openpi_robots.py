"""pi0 and pi0.5 on other robots than LIBERO's: openpi's ALOHA and DROID presets, and a robot of any size."""

import numpy as np
import pytest
import torch

from tests.support import edit_json, read_json, tiny
from tests.support.joint_robots import (
    CAMERA_SIZES,
    INSTRUCTION,
    POSE,
    SUITE,
    frames,
    joint_robot,
    with_assets,
    write_demonstrations,
)
from tests.support.training import quiz_config, quiz_spec
from vla_rl import UserError, api, load_policy
from vla_rl.config import schema
from vla_rl.learner.memory_estimate import estimate_memory
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.openpi import aloha
from vla_rl.policies.registry import published_model

NOISE = np.random.default_rng(0).standard_normal((4, 32))
ALOHA_JOINTS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12)


@pytest.fixture(scope="module")
def bases(checkpoints, tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for family in ("pi0", "pi05"):
        with_assets(checkpoints / family, root / family)
        config_path = tiny.lerobot(root / f"lerobot_{family}", family) / "config.json"
        names = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
        features = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3, 224, 224]} for name in names}
        edit_json(config_path, input_features=features | {"observation.state": {"type": "STATE", "shape": [8]}})
    return root


@pytest.fixture
def sft(bases, cli, tmp_path):
    """Return a function that fine-tunes a base on `tmp_path/demos`, into `tmp_path/out`."""

    def run(base, status=0, **settings):
        defaults = {
            "policy__path": bases / base,
            "policy__cameras": "[top,left,right]",
            "sft__statistics": "dataset",
            "sft__steps": 1,
            "sft__batch_size": 2,
            "lora__rank": 2,
        }
        chosen = {key: value for key, value in (defaults | settings).items() if value is not None}
        return cli("sft", tmp_path / "demos", "--out", tmp_path / "out", status=status, **chosen)

    return run


def training_target(policy, inputs, chunk, monkeypatch):
    """Return the normalised chunk that `imitation_loss` teaches, by letting it add no noise."""
    seen = []

    def record(context, x, time):
        seen.append(x / (1 - time))
        return x, x

    with monkeypatch.context() as patch:
        patch.setattr(torch, "randn_like", torch.zeros_like)
        patch.setattr(policy, "velocity", record)
        policy.imitation_loss(inputs, chunk[None])
    return seen[0]


def check_gives_back(folder, demonstration, monkeypatch):
    """The targets are of a size that a network can learn, and one that learned them repeats the demonstration."""
    policy = load_policy(folder / "merged")
    images = [demonstration.images[camera][0] for camera in policy.view.cameras]
    state = demonstration.states[0]
    chunk = demonstration.actions[: policy.horizon]
    inputs = policy.observe(images, INSTRUCTION, state)
    target = training_target(policy, inputs, chunk, monkeypatch)
    assert target.abs().max() < 4
    assert policy.context(inputs).state.abs().max() < 4
    learned = policy.decode(policy.pack(target[:, None], torch.zeros(1)), state[None])
    np.testing.assert_allclose(policy.to_simulator(learned)[0], chunk, atol=1e-5)

    # The demonstration hardly moves, so even a network that learned nothing stays near it, if the units are right.
    actions = policy.predict(images, INSTRUCTION, state, NOISE)
    np.testing.assert_allclose(actions, chunk, atol=0.2)
    adapted = load_policy(folder / "adapter").predict(images, INSTRUCTION, state, NOISE)
    np.testing.assert_allclose(adapted, actions, atol=1e-5)
    assert policy.action_units == "robot"
    return policy


@pytest.mark.parametrize(
    ("preset", "asset_id", "size", "horizon", "delta_columns"),
    [
        ("pi0_aloha", "trossen", 14, 50, ALOHA_JOINTS),
        ("pi05_aloha", "trossen", 14, 50, ALOHA_JOINTS),
        ("pi0_aloha_sim", "lerobot/aloha_sim_transfer_cube_human", 14, 50, ()),
        ("pi0_droid", "droid", 8, 10, ()),
        ("pi05_droid", "droid", 8, 15, ()),
    ],
)
def test_a_preset_finds_its_robots_statistics(bases, preset, asset_id, size, horizon, delta_columns):
    family, _, _ = preset.partition("_")
    for suite in (None, "aloha"):
        policy = Checkpoint.find(bases / family).meta_model(schema.Policy(preset=preset), suite)
        assert (policy.stats_key, policy.action_size, policy.state_size) == (asset_id, size, size)
    assert policy.transforms.delta_columns == delta_columns
    assert policy.transforms.adapt_to_pi == ("aloha" in preset)
    assert policy.action_units == "robot"
    published = published_model(schema.Policy(family=family, preset=preset), depths=(1, 1))
    assert (published.horizon, published.action_size) == (horizon, size)


def test_another_robots_statistics_are_refused(checkpoints):
    with pytest.raises(UserError, match="7 action and 8 state values, but pi0_droid has 8 and 8"):
        load_policy(checkpoints / "pi0", preset="pi0_droid")


def test_memory_is_estimated_with_the_state_in_the_prompt(bases):
    estimates = []
    for state_in_prompt in (False, True):
        settings = {"policy__preset": "pi05_aloha", "policy__stats_key": "trossen", "policy__flow_steps": 1}
        config = quiz_config(bases, "pi05", policy__state_in_prompt=state_in_prompt, **settings)
        estimates.append(estimate_memory(quiz_spec(config).build_agent(), config, prompt_tokens=8).acting)
    assert estimates[0] < estimates[1]


def test_predict_does_without_alohas_wrist_cameras(bases):
    high, left, right = frames(np.random.default_rng(0)).values()
    policy = load_policy(bases / "pi0", preset="pi0_aloha")
    for cameras, given, present in [(["top"], [high], [high]), (["top", "right"], [high, None, right], [high, right])]:
        smaller = load_policy(bases / "pi0", preset="pi0_aloha", cameras=cameras)
        expected = smaller.predict(present, INSTRUCTION, POSE, NOISE)
        np.testing.assert_array_equal(policy.predict(given, INSTRUCTION, POSE, NOISE), expected)
        assert np.abs(policy.predict([high, left, right], INSTRUCTION, POSE, NOISE) - expected).max() > 1e-3
    with pytest.raises(UserError, match="cam_high"):
        policy.predict([None, left, right], INSTRUCTION, POSE)


@pytest.mark.parametrize(
    ("base", "settings", "delta_columns"),
    [
        ("pi0", {"policy__preset": "pi0_aloha"}, ALOHA_JOINTS),
        pytest.param(
            "pi05", {"policy__preset": "pi05_aloha", "policy__cameras": "[top]"}, ALOHA_JOINTS, marks=pytest.mark.slow
        ),
        pytest.param("pi0", {"policy__preset": "pi0_default"}, (), marks=pytest.mark.slow),
        ("pi0", {"policy__preset": "pi0_libero", "sft__statistics": None}, (2, 9)),
        ("pi05", {"policy__preset": "pi05_libero", "policy__delta_columns": "[13,0,8]"}, (0, 8, 13)),
        ("lerobot_pi0", {"policy__delta_actions": True}, (2, 9)),
        pytest.param("lerobot_pi05", {}, (), marks=pytest.mark.slow),
    ],
)
def test_fourteen_joints_get_what_was_demonstrated(sft, tmp_path, monkeypatch, base, settings, delta_columns):
    constants = {2: 3.3, 4: -2.7, 12: 0, 13: 0}
    demonstration = write_demonstrations(tmp_path / "demos", joint_robot(delta_columns=(2, 9)), constants)
    sft(base, **settings)
    policy = check_gives_back(tmp_path / "out", demonstration, monkeypatch)
    assert policy.transforms.delta_columns == delta_columns

    images = [camera_frames[0] for camera_frames in demonstration.images.values()]
    actions = policy.predict(images, INSTRUCTION, demonstration.states[0], NOISE)
    np.testing.assert_allclose(actions[:, list(constants)], demonstration.actions[:4, list(constants)], atol=1e-4)
    jittered_state = demonstration.states[0] + 1e-3 * np.eye(14)[4]
    assert policy.context(policy.observe(images, INSTRUCTION, jittered_state)).state.abs().max() < 4


@pytest.mark.parametrize("base", ["pi0", "lerobot_pi05"])
def test_a_robot_without_gripper_or_state_gets_what_was_demonstrated(sft, tmp_path, monkeypatch, base):
    demonstration = write_demonstrations(tmp_path / "demos", joint_robot(action_size=3, state_size=0))
    sft(base, policy__preset=None if "lerobot" in base else f"{base}_default")
    assert check_gives_back(tmp_path / "out", demonstration, monkeypatch).state_size == 0


def test_droid_learns_joint_positions_as_deltas(sft, tmp_path, monkeypatch):
    demonstration = write_demonstrations(tmp_path / "demos", joint_robot(8, 8))
    sft("pi05", policy__preset="pi05_droid", policy__delta_actions=True, policy__cameras="[top,left]")
    check_gives_back(tmp_path / "out", demonstration, monkeypatch)
    statistics = read_json(tmp_path / "out/merged/assets/droid/norm_stats.json")["norm_stats"]
    np.testing.assert_allclose(statistics["actions"]["mean"], [0] * 7 + [POSE[7]], atol=0.01)


def test_alohas_statistics_are_taken_after_its_transforms(sft, tmp_path):
    demonstration = write_demonstrations(tmp_path / "demos", joint_robot())
    sft("pi0", policy__preset="pi0_aloha_sim")
    (path,) = (tmp_path / "out/merged").rglob("norm_stats.json")
    assert path.parent == tmp_path / "out/merged/assets/lerobot/aloha_sim_transfer_cube_human"
    statistics = read_json(path)["norm_stats"]
    states = aloha.state_to_pi(torch.from_numpy(demonstration.states)).numpy()
    np.testing.assert_allclose(statistics["state"]["mean"], states.mean(0))
    np.testing.assert_allclose(statistics["actions"]["mean"], aloha.actions_to_pi(demonstration.actions).mean(0))


def test_lerobots_files_describe_the_new_robot(sft, tmp_path):
    write_demonstrations(tmp_path / "demos", joint_robot())
    sft("lerobot_pi0")
    merged = tmp_path / "out/merged"
    features = read_json(merged / "config.json")["input_features"]
    expected = {f"observation.images.{camera}": [3, *size] for camera, size in CAMERA_SIZES.items()}
    assert {key: feature["shape"] for key, feature in features.items()} == expected | {"observation.state": [14]}
    (merged / "vla_rl.json").unlink()
    policy = load_policy(merged)
    assert (policy.view.cameras, policy.action_size, policy.state_size) == (tuple(CAMERA_SIZES), 14, 14)


def test_deltas_are_the_first_six_columns_where_nothing_names_others(bases, sft, tmp_path):
    policy = load_policy(bases / "pi0", preset="pi0_default", stats_key="trossen", delta_actions=True)
    assert policy.transforms.delta_columns == (0, 1, 2, 3, 4, 5)
    with pytest.raises(UserError, match=r"Set policy\.delta_columns"):
        policy.check_robot("arms", joint_robot(cameras=("scene", "wrist"), delta_columns=ALOHA_JOINTS))

    write_demonstrations(tmp_path / "demos", joint_robot())
    with pytest.warns(UserWarning, match=r"applies to \[0, 1, 2, 3, 4, 5\]"):
        sft("pi0", policy__preset="pi0_libero")
    assert read_json(tmp_path / "out/merged/vla_rl.json")["policy"]["delta_columns"] == [0, 1, 2, 3, 4, 5]


def test_trailing_zeros_are_padding_only_at_the_networks_width(checkpoints, tmp_path):
    path = tmp_path / "norm_stats.json"
    path.write_text("{}")
    for padding, sizes, expected in [(0, {}, 4), (28, {}, 2), (28, {"action_size": 4, "state_size": 4}, 4)]:
        statistics = {"mean": [1, 1, 0, 0] + [0] * padding, "std": [1, 1, 0, 0] + [0] * padding}
        edit_json(path, norm_stats={"state": statistics, "actions": statistics})
        policy = load_policy(checkpoints / "pi0", preset="pi0_default", stats_path=str(path), **sizes)
        assert (policy.action_size, policy.state_size) == (expected, expected)
    with pytest.raises(UserError, match="column 2 are far outside the checkpoint's statistics"):
        policy.check_demonstrations("demos", np.ones((5, 4)))


@pytest.mark.parametrize(
    ("base", "sizes", "settings", "message"),
    [
        ("pi0", (33, 4), {"policy__preset": "pi0_default"}, "33 action values (action_size)"),
        ("lerobot_pi05", (33, 4), {}, "predicts at most 32"),
        ("pi0", (4, 33), {"policy__preset": "pi0_default"}, "pi0 reads at most 32"),
        ("pi05", (4, 60), {"policy__preset": "pi05_default"}, "Raise policy.max_tokens"),
        ("pi0", (8, 8), {"policy__preset": "pi0_aloha"}, "policy.adapt_to_pi=false"),
        ("pi0", (3, 0), {"policy__preset": "pi0_libero"}, "policy.delta_actions=false"),
        ("pi0", (14, 14), {"policy__preset": "pi0_default", "policy__delta_columns": "[14]"}, "columns [14]"),
        ("lerobot_pi0", (14, 14), {"sft__statistics": None}, "set sft.statistics=dataset"),
        ("lerobot_pi0", (14, 14), {"policy__cameras": None}, "Set demos.image_keys, policy.cameras"),
    ],
)
def test_a_robot_that_does_not_fit_is_refused(sft, tmp_path, base, sizes, settings, message):
    write_demonstrations(tmp_path / "demos", joint_robot(*sizes))
    assert message in sft(base, status=2, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "cameras"), [("pi0_aloha", "[top]"), ("pi05_aloha", "[top,left,right]")])
def test_an_aloha_preset_is_evaluated_trained_and_merged(sft, cli, tmp_path, preset, cameras):
    write_demonstrations(tmp_path / "demos", joint_robot())
    sft(preset.partition("_")[0], policy__preset=preset, policy__cameras=cameras, policy__flow_steps=2)
    env = {"env__suite": SUITE, "env__tasks": "all", "env__workers": 1, "eval__episodes": 2, "eval__videos": 0}
    training = {"run__iterations": 1, "rollout__episodes": 4, "algo__name": "ppo", "algo__critic_warmup": 0}

    cli("train", run__dir=tmp_path / "run", policy__path=tmp_path / "out/merged", **env, **training)
    cli("merge", tmp_path / "run/latest/adapter", "--out", tmp_path / "merged")
    cli("eval", tmp_path / "merged", "--out", tmp_path / "eval", **env)

    (metrics,) = api.metrics(tmp_path / "run")
    assert metrics["success_rate"] == 1
    assert metrics["grad_norm"] > 0
    assert read_json(tmp_path / "eval/results.json")["success_rate"] == 1
