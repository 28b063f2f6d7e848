import json
import shutil
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.remote import Remote


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}"


@pytest.fixture
def train(cli, tmp_path, url):
    def run(name, iterations, status=0, **more):
        settings = {
            "run__remote": url,
            "run__save_every": 1,
            "run__keep_saves": 1,
            "run__keep_best": False,
            "env__tasks": 0,
            "env__workers": 1,
            "demos__episodes": 1,
            "sft__steps": 2,
            "rollout__episodes": 2,
            "algo__critic_warmup": 0,
            "eval__episodes": 1,
            "eval__videos": 0,
        }
        return cli("train", run__dir=tmp_path / name, run__iterations=iterations, status=status, **settings | more)

    return run


def weights(run):
    return (run / "latest/merged/model.safetensors").read_bytes()


def test_a_run_moves_to_another_machine_through_its_remote_copy(train, tmp_path, url, monkeypatch):
    train("whole", 3, run__remote="null")
    train("first", 1)
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "put_file", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="Trying again at the next"):
            assert "Cannot use run.remote" in train("first", 2, status=1)
    shutil.rmtree(tmp_path / "first")

    assert "run.seed was 0 and is now 1" in train("second", 3, run__seed=1, status=2)
    printed = train("second", 3)
    assert "Resuming after iteration 1" in printed
    assert "Imitated" not in printed
    assert [name.rpartition("/")[2] for name in fsspec.filesystem("memory").ls(f"{url}/saves", False)] == ["000003"]
    assert "Iteration" not in train("third", 3)
    assert weights(tmp_path / "whole") == weights(tmp_path / "second") == weights(tmp_path / "third")
    assert len(read_metrics(tmp_path / "third")) == 3
    assert "holds another run" in train("whole", 4, status=2)


def test_bad_storage_is_refused_before_any_work(train, url, monkeypatch):
    assert "Protocol not known" in train("run", 1, run__remote="nowhere://bucket", status=2)
    listing = {"format": 1, "iteration": 1, "folders": {"base": ["../../escaped"]}}
    fsspec.filesystem("memory").pipe_file(f"{url}/latest.json", json.dumps(listing).encode())
    assert "outside a run" in train("run", 1, status=2)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_: time.sleep(5))
    with pytest.raises(OSError, match=r"not done in 0\.1 s"):
        Remote(url, 0.1)
