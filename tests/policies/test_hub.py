"""Hub names, through the hub's own client and a cache on disk. The tests are offline."""

import shutil

import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.merge import merge
from vla_rl.config import schema
from vla_rl.model_files import hub
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import save_adapter

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def repository(checkpoints, tmp_path, monkeypatch):
    """The cached repository `someone/tiny`. At the tag v1, each weight is twice that of main."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "cache/models--someone--tiny"
    (folder / "refs").mkdir(parents=True)
    for revision, commit in COMMITS.items():
        shutil.copytree(checkpoints / "compact", folder / "snapshots" / commit)
        (folder / "refs" / revision).write_text(commit)
    tagged = folder / "snapshots" / COMMITS["v1"] / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(tagged).items()}, tagged)
    return folder


def test_a_name_takes_a_revision(repository):
    for name, revision in [("someone/tiny", "main"), ("someone/tiny@v1", "v1"), (f"someone/tiny@{'b' * 40}", "v1")]:
        checkpoint = Checkpoint.find(name)
        assert (checkpoint.name, checkpoint.folder.name) == (name, COMMITS[revision])
    with pytest.raises(UserError, match="someone/tiny@v2"):
        Checkpoint.find("someone/tiny@v2")
    assert hub.split_revision("a/b@refs/pr/3") == ("a/b", "refs/pr/3")
    assert hub.split_revision("/runs/me@home") == ("/runs/me@home", None)


def test_an_adapter_is_merged_into_its_revision_of_the_base(repository, tmp_path):
    policy = load_policy("someone/tiny@v1")
    name, weight = next((name, weight) for name, weight in policy.named_parameters() if name.endswith("bias"))
    adapter = tmp_path / "adapter"
    save_adapter(adapter, policy, {name: weight + 1}, schema.Lora(), "someone/tiny@v1")
    config = read_json(adapter / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", "v1")

    expected = load_file(repository / "snapshots" / COMMITS["v1"] / "model.safetensors") | {name: weight + 1}
    for out, base in (("named", None), ("given", "someone/tiny")):
        merge(adapter, tmp_path / out, base)
        torch.testing.assert_close(load_file(tmp_path / out / "model.safetensors"), expected)
    assert Checkpoint.find("someone/tiny", adapter).name == "someone/tiny@v1"
    assert Checkpoint.find("someone/tiny@main", adapter).folder.name == COMMITS["main"]

    their_cache = f"/home/them/.cache/huggingface/hub/models--someone--tiny/snapshots/{COMMITS['v1']}"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=their_cache, revision=None)
    assert Checkpoint.find(adapter).folder.name == COMMITS["v1"]


def test_an_offline_cache_may_lack_only_what_loading_never_reads(repository):
    def list_files(commit, *absent):
        names = ["config.json", "model.safetensors", *absent]
        write_tree_cache(str(repository), commit, {name: TreeCacheEntry(size=1, blob_id="c" * 40) for name in names})

    list_files(COMMITS["main"], "lora_adapter/adapter_model.safetensors", "README.md")
    assert load_policy("someone/tiny").family == "compact"
    list_files(COMMITS["v1"], "lora_adapter/adapter_model.safetensors", "dataset_statistics.json")
    with pytest.raises(UserError, match=r"dataset_statistics.json"):
        load_policy("someone/tiny@v1")
