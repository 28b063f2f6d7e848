"""Every way in which a checkpoint can be wrong has its own message."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import edit_json, tiny
from tests.support.training import predictions
from vla_rl import UserError, load_policy
from vla_rl.config import schema
from vla_rl.policies.loading import Checkpoint

SHARD = "model-00001-of-00002.safetensors"
TOKENS, PI0 = {"family": "openvla-oft", "stats_key": "quiz"}, {"preset": "pi0_libero"}


@pytest.fixture
def copy(checkpoints, tmp_path):
    """Return a function that gives the test its own copy of a tiny checkpoint."""
    return lambda name: shutil.copytree(checkpoints / name, tmp_path / name)


def change_tensors(file, **changes):
    """Add or replace tensors in a file. None removes one."""
    tensors = load_file(file) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: change_tensors(f / SHARD, **{"projector.fc1.bias": None}), "missing the tensors projector.fc1.bias"),
        (lambda f: change_tensors(f / SHARD, extra=torch.ones(1)), "unexpected in openvla-oft: extra"),
        (lambda f: change_tensors(f / SHARD, **{"projector.fc1.bias": torch.ones(3)}), r"fc1.bias has the shape \[3\]"),
        (lambda f: change_tensors(f / SHARD, **{"projector.fc1.bias": torch.ones(96).char()}), "quantised"),
        (lambda f: edit_json(f / "model.safetensors.index.json", weight_map=[]), "no weight_map"),
        (lambda f: (f / SHARD).unlink(), f"missing the shard {SHARD}"),
        (lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda f: os.truncate(f / SHARD, 20_000), "cut short"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer.json is damaged"),
        (lambda f: (f / "config.json").write_text("{"), "cannot be read as JSON"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "preprocessor_config.json").write_text("{}"), "lack the key"),
        (lambda f: edit_json(f / "config.json", model_type="bert"), "known family"),
        (lambda f: edit_json(f / "config.json", timm_model_ids=["resnet18"]), "another vision backbone"),
        (lambda f: edit_json(f / "model.safetensors.index.json", weight_map={"a": "../x"}), "outside its folder"),
        (
            lambda f: edit_json(f / "dataset_statistics.json", quiz={"action": {"q01": [0], "q99": [1, 2]}}),
            "one length",
        ),
        (lambda f: (f / "vla_rl.json").write_text('{"format": 99}'), "Upgrade vla-rl"),
    ],
)
def test_damaged_files(copy, damage, message):
    folder = copy("tokens")
    damage(folder)
    with pytest.raises(UserError, match=message):
        load_policy(folder, **TOKENS)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tokens", {"stats_key": "quiz"}, "Set policy.family"),
        ("tokens", {"family": "openvla_oft"}, "Did you mean 'openvla-oft'"),
        ("tokens", {"family": "pi0"}, "holds openvla or openvla-oft"),
        ("tokens", {"family": "openvla"}, "several sets.*policy.stats_key"),
        ("tokens", TOKENS | {"stats_key": "nope"}, "'nope'.*quiz, libero_10_no_noops, bridge_orig"),
        ("tokens", TOKENS | {"stats_key": "bridge_orig"}, "Set policy.chunk, policy.cameras"),
        ("tokens", TOKENS | {"head": "l1"}, "no action_head"),
        ("tokens", TOKENS | {"preset": "pi0_libero"}, "policy.preset does not apply"),
        ("tokens", TOKENS | {"attention": "flash"}, "flash-attn"),
        ("tokens", TOKENS | {"stop_tokn": False}, "Did you mean 'stop_token'"),
        ("l1", {"family": "openvla"}, "continuous action head"),
        ("l1", {"head": "tokens"}, "continuous action head"),
        ("pi0", {}, "Set policy.preset to one of: pi0_libero"),
        ("pi0", {"preset": "pi05_libero"}, "no preset 'pi05_libero'"),
        ("pi0", PI0 | {"family": "pi05"}, "holds pi0"),
        ("pi0", PI0 | {"attention": "flash"}, "cannot express"),
        ("pi0", PI0 | {"stats_key": "droid"}, "physical-intelligence/libero"),
        ("pi0", PI0 | {"chunk": 9}, "predicts only 4"),
        ("pi0", PI0 | {"tokenizer": __file__}, "not a SentencePiece model"),
        ("nowhere", {}, "no folder"),
    ],
)
def test_wrong_options(checkpoints, name, options, message):
    with pytest.raises(UserError, match=message):
        load_policy(checkpoints / name, **options)


def test_statistics_follow_the_suite(checkpoints):
    def key(name, suite, **options):
        return Checkpoint.find(checkpoints / name).load(schema.Policy(**options), suite, torch.device("meta")).stats_key

    assert key("l1", "libero_10") == "libero_10_no_noops"
    assert key("l1", "libero_goal", stats_key="libero_10") == "libero_10_no_noops"
    assert key("pi0", "libero_goal", **PI0) == "physical-intelligence/libero"
    for name, suite, options in [("l1", "libero_goal", {}), ("pi0", "tabletop", PI0)]:
        with pytest.raises(UserError, match=f"no action statistics for '{suite}'"):
            key(name, suite, **options)


def test_the_diffusion_head_is_refused_by_name(copy):
    folder = copy("l1")
    torch.save({"module.noise_predictor.mlp_resnet.fc1.bias": torch.ones(1)}, folder / "action_head--100_checkpoint.pt")
    with pytest.raises(UserError, match="diffusion head"):
        load_policy(folder)


def test_a_continuous_checkpoint_needs_exactly_one_head(copy):
    folder = copy("l1")
    shutil.copy(folder / "action_head--100_checkpoint.pt", folder / "action_head--latest_checkpoint.pt")
    with pytest.raises(UserError, match="several steps"):
        load_policy(folder, stats_key="quiz")
    for head in folder.glob("action_head*"):
        head.unlink()
    with pytest.raises(UserError, match="proprio projector but no action_head"):
        load_policy(folder, stats_key="quiz")


def test_a_pickle_cannot_run_code(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy("l1")
    torch.save({"weight": Payload()}, folder / "action_head--100_checkpoint.pt")
    with pytest.raises(UserError, match="could run code"):
        load_policy(folder)
    assert not (tmp_path / "ran").exists()


def test_layouts_that_need_converting(tmp_path):
    (tmp_path / "params").mkdir()
    with pytest.raises(UserError, match="JAX checkpoint"):
        load_policy(tmp_path)
    save_file({"llm.embedder": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="fused layout"):
        load_policy(tmp_path)


def test_a_hub_name_is_downloaded(checkpoints, monkeypatch):
    with pytest.raises(UserError, match="could not be downloaded"):
        load_policy("someone/nothing")
    hub = {("someone/tiny", "model"): checkpoints / "compact"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, repo_type, **filters: hub[name, repo_type])
    assert Checkpoint.find("someone/tiny").name == "someone/tiny"
    assert np.array_equal(predictions(load_policy("someone/tiny")), predictions(load_policy(checkpoints / "compact")))


def test_another_robot_predicts_but_does_not_enter_our_simulators(tmp_path):
    folder = tiny.openvla(tmp_path / "aloha", l1=True, action_size=14, suites=["aloha"])
    with pytest.raises(UserError, match=r"Set policy.chunk, policy.cameras, policy.normalization"):
        load_policy(folder)
    options = {"chunk": 25, "cameras": ["scene", "left_wrist", "right_wrist"], "normalization": "bounds"}
    images = [np.zeros((28, 28, 3), np.uint8)] * 3
    assert load_policy(folder, **options).predict(images, "go", np.zeros(8)).shape == (25, 14)
    with pytest.raises(UserError, match="another robot"):
        load_policy(folder, **options | {"cameras": ["scene"]}).check_fits("tabletop", 7, 8)


def test_predict_checks_its_inputs(checkpoints):
    policy, image = load_policy(checkpoints / "pi0", **PI0), np.zeros((28, 28, 3), np.uint8)
    for images, state, noise, message in [
        ([image], np.zeros(8), None, "scene, wrist"),
        ([image / 255] * 2, np.zeros(8), None, "uint8"),
        ([image] * 2, None, None, "state="),
        ([image] * 2, np.zeros(8), np.zeros((4, 7)), r"\[4, 32\]"),
    ]:
        with pytest.raises(UserError, match=message):
            policy.predict(images, "go", state, noise)


@pytest.mark.parametrize("family", ["pi0", "pi05"])
@pytest.mark.parametrize("layout", ["shards", "full_weights", "renamed"])
def test_openpis_other_layouts_give_the_same_actions(checkpoints, copy, family, layout):
    folder, preset = copy(family), f"{family}_libero"
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "assets" / "physical-intelligence").rename(folder / "physical-intelligence")
    if layout == "shards":
        for part in range(2):
            save_file(dict(list(tensors.items())[part::2]), folder / f"part-{part}.safetensors")
    elif layout == "full_weights":
        (folder / "actor/model_state_dict").mkdir(parents=True)
        torch.save(
            tensors | {"value_head.mlp.0.bias": torch.ones(3)}, folder / "actor/model_state_dict/full_weights.pt"
        )
    else:
        renames = [("paligemma.lm_head", "paligemma.model.language_model.embed_tokens"), (".vision_model", "")]
        for old, new in [
            *renames,
            ("action_time_mlp", "time_mlp") if family == "pi0" else ("time_mlp", "action_time_mlp"),
        ]:
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        save_file({f"model.{name}": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    expected = predictions(load_policy(checkpoints / family, preset=preset))
    assert np.array_equal(predictions(load_policy(folder, preset=preset)), expected)


@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_lerobots_files_hold_their_own_conventions(checkpoints, tmp_path, family):
    policy = load_policy(tiny.lerobot(tmp_path / "lerobot", family))
    assert (policy.horizon, policy.chunk, policy.view.cameras) == (4, 3, ("scene", "wrist"))
    same = load_policy(checkpoints / family, preset=f"{family}_default", normalization="zscore")
    rng = np.random.default_rng(0)
    case = (
        list(rng.integers(256, size=(2, 28, 28, 3), dtype=np.uint8)),
        "go left",
        rng.random(8) / 3,
        rng.random((4, 32)),
    )
    np.testing.assert_allclose(policy.predict(*case), same.predict(*case), atol=1e-4)

    image = rng.integers(256, size=(40, 64, 3), dtype=np.uint8)
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(image).permute(2, 0, 1)[None].float(), (17, 28), mode="bilinear"
    )
    padded = torch.nn.functional.pad(expected, (0, 0, 5, 6))[0].permute(1, 2, 0)
    np.testing.assert_allclose(policy.view.apply(image), padded, atol=0.501)


def spoil(file, value=torch.nan):
    """Put one bad value into the last element of a file's largest tensor, and return that tensor's key."""
    is_safetensors = file.suffix == ".safetensors"
    tensors = load_file(file) if is_safetensors else torch.load(file)
    used = [key for key in tensors if "gemma_expert.lm_head" not in key]
    key = max(used, key=lambda key: tensors[key].numel())
    tensors[key].view(-1)[-1] = value
    (save_file if is_safetensors else torch.save)(tensors, file)
    return key.removeprefix("module.")


@pytest.mark.parametrize(
    ("kind", "file", "value"),
    [
        ("compact", "model.safetensors", torch.nan),
        ("openvla", SHARD, -torch.inf),
        ("oft-l1", "action_head--100_checkpoint.pt", torch.nan),
        ("pi05", "model.safetensors", torch.inf),
    ],
)
def test_one_value_that_is_not_finite_is_refused(copy, tmp_path, kind, file, value):
    key = spoil(copy(tiny.KINDS[kind].folder) / file, value)
    with pytest.raises(UserError, match=f"{file}: .*{key} is not finite"):
        tiny.load(tmp_path, kind)


def test_a_rank_refuses_a_nan_in_its_own_slice(copy):
    folder = copy("compact")
    key = spoil(folder / "model.safetensors")
    policy = Checkpoint.find(folder).meta_model(schema.Policy(), None)
    assert policy.read_weight(key, (slice(0, 1),)).isfinite().all()
    with pytest.raises(UserError, match="not finite"):
        policy.read_weight(key, (slice(1, None),))


def test_saved_exploration_noise_is_used_or_refused(copy):
    folder = copy("l1")
    file = folder / "exploration.safetensors"
    save_file({"log_scale": torch.zeros(7)}, file)
    assert load_policy(folder, stats_key="quiz").exploration().tolist() == [1] * 7
    for log_scale, message in [(torch.zeros(14), "does not fit.*log_scale"), (torch.zeros(7) / 0, "not finite")]:
        save_file({"log_scale": log_scale}, file)
        with pytest.raises(UserError, match=message):
            load_policy(folder, stats_key="quiz")


def test_a_broken_link_is_not_taken_for_an_absent_file(copy, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path / "loop", tmp_path / "loop/adapter"):
        with pytest.raises(UserError, match="loop is a symbolic link"):
            load_policy(path)

    folder = copy("l1")
    for name in ("dataset_statistics.json", "config.json", SHARD, "action_head--100_checkpoint.pt", "vla_rl.json"):
        kept = (folder / name).rename(tmp_path / name) if (folder / name).exists() else None
        (folder / name).symlink_to(name)
        with pytest.raises(UserError, match=f"{name} is a symbolic link"):
            load_policy(folder, stats_key="quiz")
        (folder / name).unlink()
        if kept:
            (folder / name).symlink_to(kept)


def test_shards_without_an_index(copy):
    folder = copy("tokens")
    (folder / "model.safetensors.index.json").unlink()
    (folder / f"._{SHARD}").write_text("macOS's attributes")
    assert load_policy(folder, **TOKENS).family == "openvla-oft"
    shutil.copy(folder / SHARD, folder / "model-ema.safetensors")
    with pytest.raises(UserError, match=r"both model-00001.* and model-ema"):
        load_policy(folder, **TOKENS)
