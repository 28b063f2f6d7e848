"""What is written gets the permissions that the umask allows, so that a group can share it."""

import os
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from vla_rl.model_files.tensor_files import save_tensors


@pytest.fixture
def set_umask():
    original = os.umask(0o022)
    yield os.umask
    os.umask(original)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("umask", "expected"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_a_tensor_file_follows_the_umask(tmp_path, set_umask, umask, expected):
    set_umask(umask)
    save_tensors({"weight": torch.ones(2)}, tmp_path / "file")
    assert mode(tmp_path / "file") == expected
    assert load_file(tmp_path / "file")["weight"].tolist() == [1, 1]


def test_nothing_else_calls_the_librarys_writer():
    callers = [path.name for path in Path(vla_rl.__file__).parent.rglob("*.py") if "save_file(" in path.read_text()]
    assert callers == ["tensor_files.py"]


@pytest.mark.slow
def test_all_that_a_run_writes_follows_the_umask(cli, tmp_path, set_umask):
    set_umask(0o007)
    short = {"env__tasks": 0, "env__workers": 1, "demos__episodes": 1, "sft__steps": 2, "rollout__episodes": 2}
    short |= {"run__iterations": 1, "eval__episodes": 1, "eval__videos": 1}
    run = tmp_path / "run"
    cli("train", run__dir=run, run__remote=tmp_path / "remote", run__merge="end", rollout__keep_iterations=2, **short)

    for name in ("base/model", "latest/adapter/adapter_model", "latest/merged/model", "latest/buffer-0"):
        assert (run / f"{name}.safetensors").is_file()
    wrong = [path for path in tmp_path.rglob("*") if mode(path) != (0o770 if path.is_dir() else 0o660)]
    assert not wrong
