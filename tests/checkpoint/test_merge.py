import re
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import edit_json, tiny
from tests.support.training import graded_reward, predictions, quiz_config, run_quiz
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.merge import merge
from vla_rl.policies.registry import open_weights

FULL = {"tune__vision": "full", "tune__language": "full", "tune__head": "full"}


@pytest.fixture
def trained(checkpoints, tmp_path):
    """Return a function that trains a kind of policy briefly, and returns the folder of its last save."""

    def run(kind, **settings):
        config = quiz_config(checkpoints, kind, **{"learner__lr": 0.01, "lora__alpha": 8} | settings)
        run_quiz(config, tmp_path / "run", graded_reward)
        return tmp_path / "run" / "latest"

    return run


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def log_probabilities(policy):
    """Return those of a sampled action. Unlike greedy tokens, these move with any change to the weights."""
    inputs = policy.observe([np.full((28, 28, 3), 99, np.uint8)] * 2, "go left", np.zeros(8))
    return policy.act(inputs, 1.0, [np.random.default_rng(0)]).logp


@pytest.mark.parametrize("tune", [{}, FULL], ids=["lora", "full"])
@pytest.mark.parametrize("kind", tiny.KIND_CASES)
def test_the_merged_model_acts_as_the_adapted_one_in_the_bases_layout(checkpoints, trained, kind, tune):
    latest = trained(kind, **tune)
    base_folder = checkpoints / tiny.KINDS[kind].folder
    base = tiny.load(checkpoints, kind)
    adapted = load_policy(latest / "adapter")
    merged = load_policy(latest / "merged")
    assert np.abs(predictions(adapted) - predictions(base)).max() > 0.01
    np.testing.assert_allclose(predictions(merged), predictions(adapted), atol=1e-3)
    torch.testing.assert_close(log_probabilities(merged), log_probabilities(adapted), atol=1e-3, rtol=0)
    assert files(latest / "merged") - {"vla_rl.json", "exploration.safetensors"} == files(base_folder)
    assert open_weights(latest / "merged").specs == open_weights(base_folder).specs
    for name, learned in adapted.exploration.state_dict().items():
        assert not torch.equal(learned, base.exploration.state_dict()[name])


@pytest.mark.parametrize("kind", ["compact", "openvla"])
def test_peft_reads_our_adapter_and_merges_it_to_the_same_weights(checkpoints, trained, kind):
    latest = trained(kind)
    theirs = peft.PeftModel.from_pretrained(tiny.load(checkpoints, kind), latest / "adapter").merge_and_unload()
    ours = load_policy(latest / "merged").state_dict()
    base = tiny.load(checkpoints, kind).state_dict()
    assert any(not torch.equal(ours[name], base[name]) for name in base if base[name].ndim == 4)
    torch.testing.assert_close(ours, theirs.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("rslora", [False, True])
def test_we_merge_pefts_adapter_as_peft_does(checkpoints, tmp_path, rslora):
    config = peft.LoraConfig(
        r=4, lora_alpha=3, target_modules=["proj", "q_proj", "lm_head"], init_lora_weights=False, use_rslora=rslora
    )
    model = peft.get_peft_model(load_policy(checkpoints / "tokens", "openvla", "quiz"), config)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="does not name its base"):
        merge(tmp_path / "adapter", tmp_path / "merged")
    with pytest.raises(UserError, match="does not fit"):
        merge(tmp_path / "adapter", tmp_path / "merged", str(checkpoints / "compact"))
    assert merge(tmp_path / "adapter", tmp_path / "merged", str(checkpoints / "tokens")) == 0
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(
        load_policy(tmp_path / "merged", "openvla", "quiz").state_dict(), expected, atol=1e-6, rtol=0
    )
    with pytest.raises(UserError, match="already merged"):
        merge(tmp_path / "adapter", tmp_path / "twice", str(tmp_path / "merged"))
    edit_json(tmp_path / "adapter" / "adapter_config.json", use_dora=True)
    with pytest.raises(UserError, match="use_dora"):
        merge(tmp_path / "adapter", tmp_path / "dora", str(checkpoints / "tokens"))


def test_the_command_and_its_refusals(checkpoints, trained, cli, tmp_path):
    latest, out = trained("oft-tokens"), tmp_path / "out"
    other = tiny.openvla(tmp_path / "other", dtype=torch.bfloat16)
    assert "other weights" in cli("merge", latest / "adapter", "--base", other, "--force", "--out", out, status=2)
    assert "already merged" in cli("merge", latest / "adapter", "--base", latest / "merged", "--out", out, status=2)
    assert "not an adapter" in cli("merge", latest / "merged", "--out", out, status=2)
    assert "inside the base" in cli("merge", latest / "adapter", "--out", checkpoints / "tokens", status=2)
    assert "not empty" in cli("merge", latest / "adapter", "--out", other, status=2)
    assert not out.exists()
    cli("merge", latest / "adapter", "--out", out)
    assert all(
        (out / name).read_bytes() == (latest / "merged" / name).read_bytes() for name in files(latest / "merged")
    )


def test_the_loss_to_bfloat16_is_reported(trained, cli, tmp_path):
    base = tiny.openvla(tmp_path / "base", dtype=torch.bfloat16)
    latest = trained("oft-tokens", policy__path=base, learner__lr=1e-4)
    reported = float(re.search(r"lost ([\d.]+)%", cli("merge", latest / "adapter", "--out", tmp_path / "out"))[1]) / 100
    adapter = load_file(latest / "adapter/adapter_model.safetensors")
    before = open_weights(base)
    after = open_weights(tmp_path / "out")
    effects = []
    errors = []
    for key in (key for key in adapter if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        effects.append(2 * (adapter[key.replace("lora_A", "lora_B")].flatten(1) @ adapter[key].flatten(1)).flatten())
        errors.append((after.read(name).float() - before.read(name).float()).flatten() - effects[-1])
    assert after.specs == before.specs
    assert 0.05 < reported == pytest.approx((torch.cat(errors).norm() / torch.cat(effects).norm()).item(), abs=2e-3)


def test_a_merge_carries_the_files_that_its_base_lacked(checkpoints, trained, tmp_path):
    base, parts = shutil.copytree(checkpoints / "pi05", tmp_path / "base"), tmp_path / "parts"
    (base / "assets/physical-intelligence/libero").rename(parts)
    (base / "tokenizer.model").rename(parts / "tokenizer.model")
    (base / "model_state_dict").mkdir()  # and in RLinf's layout
    torch.save(load_file(base / "model.safetensors"), base / "model_state_dict/full_weights.pt")
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"policy.stats_path"):
        load_policy(base, preset="pi05_libero")
    with pytest.raises(UserError, match=r"policy.tokenizer"):
        load_policy(base, preset="pi05_libero", stats_path=str(parts / "norm_stats.json"))
    latest = trained(
        "pi05",
        policy__path=base,
        policy__tokenizer=parts,
        policy__stats_key="null",
        policy__stats_path=parts / "norm_stats.json",
    )
    shutil.rmtree(parts)
    adapted = predictions(load_policy(latest / "adapter"))
    shutil.rmtree(base)
    np.testing.assert_allclose(predictions(load_policy(latest / "merged")), adapted, atol=1e-3)
    with pytest.raises(UserError, match="base of the adapter"):
        load_policy(latest / "adapter")


def test_a_nan_in_a_tensor_that_is_only_copied_is_refused(checkpoints, tmp_path):
    base = shutil.copytree(checkpoints / "compact", tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    changed, copied = sorted(tensors)[:2]
    peft.LoraConfig(base_model_name_or_path=str(base)).save_pretrained(tmp_path / "adapter")
    save_file({changed: tensors[changed] + 1}, tmp_path / "adapter/adapter_model.safetensors")

    save_file(tensors | {"placeholder": torch.full([3], torch.inf)}, base / "model.safetensors")
    merge(tmp_path / "adapter", tmp_path / "merged")
    tensors[copied].view(-1)[0] = torch.nan
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match=f"{copied} is not finite"):
        merge(tmp_path / "adapter", tmp_path / "spoilt")
