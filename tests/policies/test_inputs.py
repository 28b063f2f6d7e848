"""What a policy is given, by its caller and by its files of statistics, is checked before it becomes an action."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import edit_json, read_json, tiny
from vla_rl import UserError, load_policy
from vla_rl.model_files.card import BaseReference, ModelCard, write_card
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.observations import read_images
from vla_rl.policies.openvla.component_files import open_component_files
from vla_rl.sim.robot import LIBERO_ROBOT

SCENE, WRIST = np.random.default_rng(0).integers(256, size=(2, 28, 28, 3), dtype=np.uint8)
GOOD = {"images": [SCENE, WRIST], "instruction": "go left", "state": np.arange(8) / 8, "noise": np.zeros((4, 32))}
READS_STATE = ["compact", "oft-l1", "pi0", "pi05-noise"]


@pytest.mark.parametrize("kind", READS_STATE)
def test_a_bad_observation_is_refused(checkpoints, kind):
    policy = tiny.load(checkpoints, kind)
    for key, value, message in [
        ("state", np.full(8, 1e39), "The limit is 1e"),
        ("state", np.full(8, -1e38, np.float32), "The limit is 1e"),
        ("state", [10**400] * 8, "real numbers"),
        ("state", [np.nan] * 8, "not finite"),
        ("state", np.zeros(1), "with 8 values"),
        ("state", 0.5, "with 8 values"),
        ("state", [[0, 1], 2, 3, 4, 5, 6, 7, 8], "with 8 values"),
        ("state", ["1"] * 8, "real numbers"),
        ("state", [None] * 8, "real numbers"),
        ("state", np.ones(8, complex), "real numbers"),
        ("images", None, "uint8 images"),
        ("images", SCENE, "uint8 images"),
        ("images", [SCENE / 255, WRIST], "uint8 images"),
        ("images", [[[1], [1, 2]], WRIST], "uint8 images"),
        ("images", {"scen": SCENE, "wrist": WRIST}, "camera 'scene'"),
        ("instruction", None, "should be a string"),
        ("instruction", ["go left"], "should be a string"),
        ("instruction", "go \ud800", "Unicode"),
        ("instruction", "go " * 5000, "limit is 10000"),
    ]:
        with pytest.raises(UserError, match=message):
            policy.predict(**GOOD | {key: value})


def test_bad_noise_is_refused(checkpoints):
    policy = tiny.load(checkpoints, "pi0")
    for noise, message in [(np.full((4, 32), 1e39), "limit"), (np.full((4, 32), "x"), "real"), ([[1], []], "shape")]:
        with pytest.raises(UserError, match=message):
            policy.predict(**GOOD | {"noise": noise})


def test_other_forms_of_the_same_observation_give_the_same_actions(checkpoints):
    policy = tiny.load(checkpoints, "pi0")
    expected = policy.predict(**GOOD)
    for key, value in [
        ("images", {"wrist": WRIST, "unread": SCENE, "scene": SCENE}),
        ("images", torch.from_numpy(np.stack([SCENE, WRIST]))),
        ("state", GOOD["state"].tolist()),
        ("state", GOOD["state"].astype(object)),
        ("state", torch.tensor(GOOD["state"], dtype=torch.bfloat16, requires_grad=True)),
    ]:
        np.testing.assert_array_equal(policy.predict(**GOOD | {key: value}), expected)


@pytest.mark.parametrize("kind", READS_STATE)
def test_a_short_state_in_a_batch_is_not_broadcast(checkpoints, kind):
    policy = tiny.load(checkpoints, kind)
    inputs = policy.observe(GOOD["images"], "go left", GOOD["state"])
    with pytest.raises(UserError, match="it was given 1"):
        policy.act(inputs._replace(state=inputs.state[:, :1]), 0.0, [np.random.default_rng(0)])


@pytest.mark.parametrize("kind", ["compact", "openvla", "oft-tokens", "oft-l1", "pi0"])
def test_a_network_that_gives_nan_gives_no_actions(checkpoints, kind):
    policy = tiny.load(checkpoints, kind)
    for parameter in policy.parameters():
        parameter.fill_(torch.nan)
    with pytest.raises(UserError, match="output is not finite"):
        policy.predict(**GOOD)


@pytest.mark.parametrize(
    ("mode", "statistics", "message"),
    [
        ("quantile", {"q01": [0, 2], "q99": [1, 1]}, "q01 above q99 in column 1"),
        ("decile", {"q10": [2], "q90": [1]}, "q10 above q90"),
        ("bounds", {"min": [2], "max": [1]}, "min above max"),
        ("zscore", {"mean": [0, 0], "std": [-1e-9, 1]}, "negative std in column 0"),
        ("zscore", {"mean": [0, 0], "std": [1]}, "one length"),
        ("zscore", {"mean": [[0, 0]], "std": [[1, 1]]}, "lists of numbers"),
        ("zscore", {"mean": 0, "std": 1}, "lists of numbers"),
        ("zscore", {"mean": [1e39], "std": [1]}, "not finite"),
        ("zscore", {"mean": [None], "std": [1]}, "not finite"),
        ("zscore", {"mean": [0, 0], "std": [1, 1], "mask": [False]}, "mask"),
        ("zscore", {"mean": [0], "std": [1], "mask": ["false"]}, "mask"),
        ("zscore", [0, 1], "should map names"),
    ],
)
def test_impossible_statistics_are_refused(mode, statistics, message):
    with pytest.raises(UserError, match=message):
        Normalizer.of(statistics, mode, 1e-6, "the file")


def test_statistics_that_are_unused_or_cross_by_rounding_are_accepted():
    statistics = {"q01": [0, 5, 1 + 1e-7, 9], "q99": [4, 1, 1, 0], "mask": [True, False, True, True]}
    normalizer = Normalizer.of(statistics, "quantile", 1e-8, "the file", size=3)
    np.testing.assert_allclose(normalizer.unnormalize(np.ones(3)), [4, 1, 1], atol=1e-6)
    assert (normalizer.scale > 0).all()


@pytest.mark.parametrize(("kind", "file"), [("pi05", "norm_stats.json"), ("oft-l1", "dataset_statistics.json")])
def test_a_checkpoint_with_swapped_quantiles_is_refused(checkpoints, tmp_path, kind, file):
    name = tiny.KINDS[kind].folder
    (path,) = shutil.copytree(checkpoints / name, tmp_path / name).rglob(file)
    path.write_text(path.read_text().replace("q01", "low").replace("q99", "q01").replace("low", "q99"))
    with pytest.raises(UserError, match="q01 above q99"):
        tiny.load(tmp_path, kind)


def test_a_compact_checkpoints_edited_config_is_checked(checkpoints, tmp_path):
    path = shutil.copytree(checkpoints / "compact", tmp_path / "compact") / "config.json"
    original = read_json(path)
    for change, message in [
        ({"state_scale": [1]}, "state_mean has 8 values, and state_scale 1"),
        ({"state_scale": [0] * 8}, "state_scale.0 is 0"),
        ({"state_scale": [-1] * 8}, "state_scale.0 is -1"),
        ({"state_mean": [1e39] * 8}, "state_mean.0 is 1e"),
        ({"action_range": [[-1, 1]]}, "action_range has 1 pairs"),
        ({"action_range": [[1, -1]] * 7}, "column 0 has"),
        ({"image_size": 0}, "image_size is 0"),
        ({"image_size": 10**6}, "image_size is"),
        ({"chunk": 10**30}, "chunk is"),
        ({"chunk": 3}, "has the shape"),
    ]:
        edit_json(path, **original | change)
        with pytest.raises(UserError, match=message):
            load_policy(path.parent)


def test_an_unread_image_beside_an_absent_camera_is_named():
    image = np.zeros((8, 8, 3), np.uint8)
    with pytest.warns(UserWarning, match=r"\['left'\] are not read.*\['cam_left'\]"):
        assert len(read_images({"top": image, "left": image}, ("top", "cam_left"), ["cam_left"], {})) == 1


@pytest.mark.parametrize("kind", ["compact", "oft-l1", "pi0"])
@pytest.mark.parametrize("size", [(96, 96), (20, 20), (60, 90)])
def test_a_robots_own_frames_are_read_as_in_evaluation(checkpoints, kind, size):
    policy = tiny.load(checkpoints, kind)
    policy.robot = replace(LIBERO_ROBOT, camera_sizes={"scene": size, "wrist": size})
    frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    query = policy.query(**GOOD | {"images": [frame, frame]})
    np.testing.assert_array_equal(query.images[0], policy.view.observe(frame))


@pytest.mark.parametrize(
    ("kind", "size", "warns"),
    [("compact", (28, 28), True), ("compact", (20, 30), False), ("pi0", (28, 28), False), ("pi0", (90, 60), True)],
)
def test_a_frame_of_another_shape_than_the_robots_is_named(checkpoints, recwarn, kind, size, warns):
    policy = tiny.load(checkpoints, kind)
    policy.robot = replace(LIBERO_ROBOT, camera_sizes={"scene": (60, 90)})
    policy.query(**GOOD | {"images": [np.zeros((*size, 3), np.uint8), WRIST]})
    assert any("trained on 90x60" in str(warning.message) for warning in recwarn) == warns


@pytest.mark.parametrize(("instruction", "message"), [(" ", "is empty"), ("go " * 49, "first 48 words")])
def test_an_instruction_that_is_empty_or_cut_is_named(checkpoints, instruction, message):
    with pytest.warns(UserWarning, match=message):
        tiny.load(checkpoints, "compact").query(**GOOD | {"instruction": instruction})


def test_a_preset_other_than_the_recorded_one_is_named(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "pi0", tmp_path / "pi0")
    write_card(folder, ModelCard(policy={"preset": "pi0_default", "flow_steps": 3}))
    with pytest.warns(UserWarning, match="trained with") as caught:
        load_policy(folder, preset="pi0_libero", flow_steps=2)
    named = [str(warning.message) for warning in caught if "trained with" in str(warning.message)]
    assert named == ["This checkpoint was trained with policy.preset=pi0_default, and is run with pi0_libero."]


def test_statistics_that_hide_others_are_named(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "pi0", tmp_path / "pi0")
    shutil.copy(next(folder.rglob("norm_stats.json")), folder)
    with pytest.warns(UserWarning, match="not from those in the folders beside it"):
        load_policy(folder, preset="pi0_libero")


def test_a_misnamed_component_file_is_named(tmp_path):
    (tmp_path / "vision_backbone--100_checkpoint (1).pt").touch()
    with pytest.warns(UserWarning, match=r"\(1\).pt is not read"):
        assert open_component_files(tmp_path) == []


def test_a_base_that_lacks_a_file_of_training_is_named(tmp_path):
    base = BaseReference(path="base", fingerprint="", checksums={"norm_stats.json": "0", "borrowed/tokenizer": "0"})
    with pytest.warns(UserWarning, match="lacks norm_stats.json, which"):
        base.warn_of_changes(tmp_path, tmp_path / "adapter")
