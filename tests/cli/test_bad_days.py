"""A full disk, a path that cannot be used, a reader that leaves and a terminal that closes."""

import errno
import fcntl
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support import words
from vla_rl.checkpoint.saves import saved_iteration
from vla_rl.errors import WorkerError

VLA_RL = Path(sys.executable).with_name("vla-rl")


def short_run(checkpoints, run, iterations):
    return words(
        policy__path=checkpoints / "compact",
        run__dir=run,
        run__device="cpu",
        run__iterations=iterations,
        run__save_every=1,
        run__patience="null",
        env__tasks=0,
        env__workers=1,
        env__max_steps=8,
        rollout__episodes=4,
        eval__episodes=1,
        eval__videos=0,
    )


@contextmanager
def pipe_without_reader():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        yield pipe


def fail_with(monkeypatch, fail):
    """Make `vla-rl list` call `fail`."""
    monkeypatch.setattr("vla_rl.cli.listing.run", lambda arguments: fail())


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize("arguments", [["list", "tabletop"], ["config"], ["--help"]], ids=lambda words: words[0])
def test_output_that_nobody_reads_is_no_error(arguments):
    with pipe_without_reader() as pipe:
        result = subprocess.run([VLA_RL, *arguments], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_the_status_stands_when_the_message_cannot_be_written():
    with pipe_without_reader() as pipe:
        assert subprocess.run([VLA_RL, "config", "run.sede=1"], stderr=pipe).returncode == 2


def test_output_to_a_full_disk_is_an_error():
    with Path("/dev/full").open("wb") as full:
        result = subprocess.run([VLA_RL, "config"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "error: No space left on device. Make room, or name a folder on another disk.\n"


@pytest.mark.parametrize(
    ("number", "status", "fix"),
    [
        (errno.ENOSPC, 1, "Make room"),
        (errno.EDQUOT, 1, "Make room"),
        (errno.EFBIG, 1, "ulimit -f"),
        (errno.ENOMEM, 1, "Lower the batch sizes"),
        (errno.EROFS, 2, "can be written"),
        (errno.EACCES, 2, "permissions"),
    ],
)
def test_the_systems_errors_name_their_fix(cli, monkeypatch, number, status, fix):
    error = OSError(number, os.strerror(number), "my/file")
    fail_with(monkeypatch, raising(error))
    printed = cli("list", status=status)
    assert printed.startswith(f"error: {os.strerror(number)}: my/file. ") and fix in printed

    fail_with(monkeypatch, raising(WorkerError(f"Rank 0 failed.\nTraceback:\n  File 'x.py'\nOSError: {error}\n")))
    printed = cli("list", status=1)
    assert fix in printed and "my/file" in printed and "Traceback" not in printed


def test_libraries_that_word_such_errors_their_own_way(cli, monkeypatch, tmp_path):
    fail_with(monkeypatch, lambda: save_file({"weight": torch.ones(2)}, tmp_path / ("long" * 100) / "file"))
    assert "Name a shorter path" in cli("list", status=2)
    fail_with(monkeypatch, lambda: torch.empty(2**60, dtype=torch.uint8))
    assert "Out of memory" in cli("list", status=1)


def test_a_thread_that_finds_the_disk_full_prints_no_traceback(cli, monkeypatch):
    def write_in_a_thread():
        thread = threading.Thread(target=Path("/dev/full").write_text, args=("metrics",))
        thread.start()
        thread.join()

    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    fail_with(monkeypatch, write_in_a_thread)
    assert cli("list") == "warning: No space left on device. Make room, or name a folder on another disk.\n"


@pytest.mark.slow
@pytest.mark.parametrize("dataset_format", ["hdf5", "lerobot"])
def test_a_recording_that_cannot_be_written_leaves_nothing(tmp_path, dataset_format):
    settings = words(env__tasks=0, env__workers=1, demos__episodes=8, demos__format=dataset_format)
    result = subprocess.run(
        [VLA_RL, "collect", *settings, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, 2**15)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stderr
    assert "File too large" in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    fail_with(monkeypatch, raising(KeyError("mine")))
    with pytest.raises(KeyError):
        cli("list")
    fail_with(monkeypatch, raising(WorkerError("A simulator worker failed.\nTraceback:\nKeyError: 'mine'")))
    assert "Traceback:\nKeyError: 'mine'" in cli("list", status=1)


@pytest.mark.parametrize("path", ["loop", "loop/inside", "~no_such_user/x", "long" * 100], ids=range(4))
def test_a_path_that_cannot_be_used_is_bad_input_to_every_command(checkpoints, cli, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    model = checkpoints / "compact"
    command_lines = [
        ["train", path],
        ["train", f"policy.path={path}"],
        ["eval", path, "--out", "out"],
        ["eval", model, "--out", path],
        ["compare", path, path, "--out", "out"],
        ["merge", path, "--out", "out"],
        ["sft", path, "--out", "out"],
        ["train-reward", path, f"policy.path={model}", "--out", "out"],
        ["offline", path, f"policy.path={model}", "--out", "out"],
        ["label", path],
        ["serve", path],
        ["list", path],
        ["sweep", path, "--over", "run.seed=0,1", "--out", "out"],
        ["sweep", "quickstart", "--over", "run.seed=0,1", "--out", path],
        ["report", path, "--out", "out"],
        ["render", path, "--episode", "0", "--out", "out.mp4"],
        ["publish", path, "--out", "out"],
        ["publish", model, "--out", path],
        ["train", "quickstart", f"run.fork={path}"],
    ]
    for arguments in command_lines:
        assert cli(*arguments, status=2).startswith("error: "), arguments


@pytest.mark.slow
def test_training_goes_on_when_its_reader_leaves(checkpoints, tmp_path):
    with pipe_without_reader() as pipe:
        result = subprocess.run([VLA_RL, "train", *short_run(checkpoints, tmp_path, 2)], stdout=pipe, stderr=pipe)
    assert result.returncode == 0
    assert (tmp_path / "eval/after/results.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_stops_training_cleanly_unless_under_nohup(checkpoints, tmp_path, nohup):
    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)

    window, terminal = pty.openpty()
    command = [VLA_RL, "train", *short_run(checkpoints, tmp_path, 4 if nohup else 1000)]
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(command, start_new_session=True, preexec_fn=take_terminal, **streams) as process:
        try:
            os.close(terminal)
            shown = b""
            while b"Iteration 1/" not in shown:
                shown += os.read(window, 4096)
            workers = psutil.Process(process.pid).children(recursive=True)
            os.close(window)
            time.sleep(0.02)
            process.send_signal(signal.SIGHUP)  # as a shell does too
            assert process.wait(300) == (0 if nohup else 130)
        finally:
            process.kill()
    assert saved_iteration(tmp_path) >= (4 if nohup else 1)
    assert not list(tmp_path.rglob("*.partial"))
    assert workers and not any(worker.is_running() for worker in workers)
