"""The rule for writing: only into an empty place, under a lock, and deleting only what was written."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from vla_rl import UserError
from vla_rl.files import atomic_write
from vla_rl.folders import lock_folder, new_folder, remove_files


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("first", [new_folder, lock_folder])
@pytest.mark.parametrize("second", [new_folder, lock_folder])
def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path, exists, first, second):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with first(out) as scratch:
        for _ in range(2):  # a refusal must not remove the lock
            with pytest.raises(UserError, match="Another process is writing"), second(out):
                pass
        ((scratch or out) / "result").write_text("first")
    assert tree(tmp_path) == ["out", "out/result"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_the_place_as_it_was(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(KeyboardInterrupt), new_folder(out) as scratch:
        (scratch / "half").touch()
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), lock_folder(out):
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as scratch:
        scratch.touch()
        raise KeyboardInterrupt
    assert tree(tmp_path) == ["out"] * exists


@pytest.mark.parametrize("exists", [False, True])
def test_what_a_killed_command_left_is_cleared_by_the_next(tmp_path, exists):
    out = tmp_path / "o[u]t"
    if exists:
        out.mkdir()
    (tmp_path / ".other.12345678.partial").mkdir()
    code = "import os, sys, pathlib, vla_rl.folders as f\nwith f.new_folder(pathlib.Path(sys.argv[1])): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, out]).returncode == 9
    with new_folder(out) as scratch:
        (scratch / "result").touch()
    assert tree(tmp_path) == [".other.12345678.partial", "o[u]t", "o[u]t/result"]


def test_a_file_that_arrives_meanwhile_is_kept_and_so_is_the_result(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(UserError, match=r"whole, in .*out\.finished-1"), new_folder(out) as scratch:
        (scratch / "result").write_text("ours")
        out.mkdir()
        (out / "result").write_text("theirs")
    assert (out / "result").read_text() == "theirs"
    assert (tmp_path / "out.finished-1/result").read_text() == "ours"


def test_an_existing_folder_is_filled_without_touching_its_parent(tmp_path, monkeypatch):
    """So it may be the working directory or a mount point, or lie in a read-only folder."""
    out = tmp_path / "out"
    out.mkdir()
    (out / ".DS_Store").touch()
    monkeypatch.chdir(out)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).resolve() != tmp_path)  # root may write anywhere
    parent_changed_at = tmp_path.stat().st_mtime_ns
    with new_folder(Path()) as scratch:
        (scratch / "result").touch()
    assert tree(Path()) == [".DS_Store", "result"]
    assert tmp_path.stat().st_mtime_ns == parent_changed_at


def test_only_the_named_files_are_removed(tmp_path):
    for name in ("a/b/ours", "c/ours", "c/theirs"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    remove_files(tmp_path, ["a/b/ours", "c/ours", "gone"])
    assert tree(tmp_path) == ["c", "c/theirs"]


@pytest.mark.parametrize("write", [new_folder, lock_folder])
def test_a_link_to_a_new_folder_is_followed_and_a_loop_is_named(tmp_path, write):
    out = tmp_path / "out"
    out.symlink_to("scratch_disk")
    with write(out) as scratch:
        ((scratch or out) / "result").touch()
    assert (tmp_path / "scratch_disk/result").exists()

    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match="loop of symbolic links"), write(tmp_path / "loop"):
        pass
