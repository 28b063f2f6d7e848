"""`run.remote` is written only where it is empty or this run's, and by one process at a time."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.support import read_json
from tests.support.damage import contents, zero_bytes
from vla_rl import UserError
from vla_rl.checkpoint import lease, saves
from vla_rl.checkpoint.checksums import find_damage
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import check_folder, lock_run, upload
from vla_rl.config.recipes import load_config

pytestmark = pytest.mark.usefixtures("project")

RUN = Path("run")


def with_remote(url="remote", **settings):
    return load_config("recipe.yaml", {"run.remote": url} | settings)


def copy_run(run=RUN, url="remote"):
    with lock_run(run, with_remote(url)):
        upload(run, Remote(url, 10))


@pytest.mark.parametrize("name", ["config.yaml", "latest.json", "saves/000001/thesis.tex", ".git/HEAD"])
def test_storage_with_the_users_files_is_refused(cli, name):
    path = Path("remote", name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(UserError, match=r"Set another run\.remote"):
        check_folder(Path("new"), with_remote())  # as the doctor does
    cli("train", "recipe.yaml", run__dir="new", run__remote="remote", status=2)
    assert contents("remote") == {name: b"{}"}
    assert not Path("new").exists()


def test_a_runs_own_folder_or_another_runs_is_no_storage(cli):
    before = contents(RUN)
    assert "no copy of a run" in cli("train", "recipe.yaml", run__dir="new", run__remote="run", status=2)
    assert "own folder" in cli("train", "recipe.yaml", run__dir="new", run__remote="new", status=2)
    assert contents(RUN) == before


def test_a_url_with_one_slash_is_not_taken_for_a_folder():
    with pytest.raises(UserError, match="would be a local folder"):
        Remote("s3:/bucket/run", 10)


def test_a_second_run_is_refused_before_the_first_has_saved(cli):
    with lock_run(Path("first"), with_remote()):
        assert "Another process" in cli("train", "recipe.yaml", run__dir="second", run__remote="remote", status=2)
    assert contents("remote") == {}


def test_the_lease_of_a_killed_process_is_taken_over():
    code = (
        "import os, pathlib; from vla_rl.checkpoint import lease, storage\n"
        "with lease.hold_lease(storage.Storage('remote', 10), pathlib.Path('run')): os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert Path("remote/.lease").exists()
    copy_run()
    assert Remote("remote", 10).iteration == 2


def test_another_machines_lease_holds_only_while_its_heart_beats(monkeypatch):
    holder = {"token": "theirs", "host": "elsewhere", "pid": 1, "started": 0, "heartbeats": 0}

    def beat(_seconds=None):
        holder["heartbeats"] += 1
        Path("remote/.lease").write_text(json.dumps(holder))

    Path("remote").mkdir()
    beat()
    monkeypatch.setattr(lease.time, "sleep", beat)
    with pytest.raises(UserError, match="1 on elsewhere"):
        copy_run()

    monkeypatch.setattr(lease.time, "sleep", lambda _seconds: None)
    with lock_run(RUN, with_remote()):
        beat()  # it takes the lease back, so this run must stop writing
        with pytest.raises(UserError, match="1 on elsewhere"):
            upload(RUN, Remote("remote", 10))
    assert contents("remote").keys() == {".lease"}


def test_pruning_the_copy_keeps_the_users_files():
    copy_run()
    Path("remote/saves/000001/notes.txt").write_text("mine")
    saves.prune(RUN, keep=1, keep_best=False)
    copy_run()
    assert contents("remote/saves/000001") == {"notes.txt": b"mine"}


def test_a_run_from_its_copy_keeps_its_tracker_id_and_its_inputs():
    Path("run/wandb_id.txt").write_text("abc")
    copy_run()
    with lock_run(Path("fetched"), with_remote()):
        assert Path("fetched/wandb_id.txt").read_text() == "abc"
        new_place = {"folder": str(Path("fetched").resolve())}
        assert read_json("fetched/inputs.json") == read_json("run/inputs.json") | new_place


def test_damaged_local_saves_are_fetched_again():
    copy_run()
    for save in saves.kept_saves(RUN):
        zero_bytes(save / "state/__0_0.distcp")
    with pytest.warns(UserWarning, match="remote copy"), lock_run(RUN, with_remote()):
        assert saves.saved_iteration(RUN) == 2
        assert find_damage(RUN / "latest") is None


def test_a_damaged_remote_save_gives_way_and_is_replaced(cli):
    copy_run()
    shutil.rmtree(RUN)
    zero_bytes("remote/saves/000002/state/__0_0.distcp")
    with pytest.warns(UserWarning, match="Going back to the save of iteration 1"):
        assert "Resuming after iteration 1" in cli("train", "recipe.yaml", run__remote="remote")
    assert find_damage(Path("remote/saves/000002")) is None


def test_a_backend_that_passes_its_options_on_gets_none(tmp_path):
    class LikeSftp(MemoryFileSystem):
        protocol = "strict"

        def __init__(self):
            super().__init__()

    fsspec.register_implementation("strict", LikeSftp, clobber=True)
    assert Remote(f"strict://{tmp_path.name}", 10).iteration == 0


@pytest.mark.parametrize("url", ["remote", "memory://gaps"])
def test_files_that_the_copy_has_lost_are_uploaded_again(url, monkeypatch):
    copy_run(url=url)
    filesystem, root = fsspec.url_to_fs(url)
    whole = filesystem.find(root)
    filesystem.rm([f"{root}/base", f"{root}/saves/000002/adapter"], recursive=True)
    copy_run(url=url)
    assert filesystem.find(root) == whole

    monkeypatch.setattr(type(filesystem), "put_file", None)  # nothing is uploaded twice
    copy_run(url=url)


@pytest.mark.parametrize(("working_folder", "copy"), [(".", "fork"), ("other_project", "run")])
def test_a_copy_of_a_run_is_told_that_it_shares_the_originals_storage(monkeypatch, working_folder, copy):
    url = str(Path("remote").resolve())
    copy_run(url=url)
    original = RUN.resolve()
    shutil.copytree(RUN, Path(working_folder, copy), symlinks=True)
    shutil.copy("recipe.yaml", Path(working_folder, "copied.yaml"))
    monkeypatch.chdir(working_folder)
    Path("copied.yaml").rename("recipe.yaml")
    with pytest.warns(UserWarning, match=f"{copy} is a copy of {original}"):
        copy_run(Path(copy), url)
