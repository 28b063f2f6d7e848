"""Uploads run beside training."""

import json
import threading
import time
import warnings

import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support import read_json
from tests.support.damage import contents
from tests.support.training import graded_reward, quiz_config, run_quiz
from vla_rl import UserError
from vla_rl.checkpoint import lease
from vla_rl.checkpoint.checksums import find_damage
from vla_rl.checkpoint.manager import CheckpointManager
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import lock_run
from vla_rl.checkpoint.snapshot import RunSnapshot
from vla_rl.checkpoint.storage import Storage
from vla_rl.checkpoint.uploader import Uploader

PATIENCE_S = 60  # for what should happen at once


class Gate:
    """Holds up the first upload of a file until it is opened."""

    def __init__(self, monkeypatch):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.thread = None
        put_file = LocalFileSystem.put_file

        def wait_and_put(filesystem, *arguments):
            if self.thread is None:
                self.thread = threading.current_thread()
                self.reached.set()
                assert self.opened.wait(PATIENCE_S)
            put_file(filesystem, *arguments)

        monkeypatch.setattr(LocalFileSystem, "put_file", wait_and_put)

    def open_and_join(self):
        self.opened.set()
        self.thread.join(PATIENCE_S)
        assert not self.thread.is_alive()


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.opened.set()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def config(checkpoints, remote):
    settings = {"run__iterations": 4, "run__save_every": 1, "run__keep_saves": 1, "run__keep_best": False}
    return quiz_config(checkpoints, "compact", run__remote=remote, rollout__episodes=4, **settings)


def snapshot(run, *iterations):
    """Make up saves, and take a snapshot of the run with these."""
    saves = [run / "saves" / f"{iteration:06d}" for iteration in iterations]
    for iteration, save in zip(iterations, saves, strict=True):
        save.mkdir(parents=True, exist_ok=True)
        (save / "first").write_text("1")
        (save / "second").write_text("2")
        (save / "state.json").write_text(json.dumps({"format": 3, "run": "a", "iteration": iteration, "base": ""}))
    (run / "metrics.jsonl").write_text(f"up to {iterations[-1]}")
    return RunSnapshot.take(run, saves)


def save_names(folder):
    return sorted(path.name for path in (folder / "saves").iterdir())


def after_each_save(monkeypatch, action):
    save = CheckpointManager.save

    def save_and_act(manager, iteration):
        save(manager, iteration)
        action(iteration)

    monkeypatch.setattr(CheckpointManager, "save", save_and_act)


@pytest.mark.slow
def test_training_goes_on_and_pruning_spares_only_the_save_being_uploaded(config, run, remote, gate, monkeypatch):
    on_disk = []
    threads = []

    def observe(iteration):
        assert gate.reached.wait(PATIENCE_S)
        on_disk.append([int(name) for name in save_names(run)])
        threads.append(threading.active_count())
        if iteration == 4:
            gate.opened.set()

    after_each_save(monkeypatch, observe)
    run_quiz(config, run, graded_reward)
    assert on_disk == [[1], [1, 2], [1, 3], [1, 4]]
    assert max(threads) <= threads[0]
    assert save_names(run) == save_names(remote) == ["000004"]
    assert find_damage(remote / "saves/000004") is None


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_an_upload_which_then_stops(config, run, remote, gate, monkeypatch):
    def interrupt(_iteration):
        assert gate.reached.wait(PATIENCE_S)
        raise KeyboardInterrupt

    after_each_save(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt), lock_run(run, config):
        run_quiz(config, run, graded_reward)
    assert gate.thread.is_alive()
    gate.open_and_join()
    assert read_json(remote / "latest.json")["iteration"] == 0
    assert len(contents(remote / "saves")) == 1


@pytest.mark.slow
def test_a_run_that_stops_with_an_error_still_copies_its_last_save(config, run, remote, gate, monkeypatch):
    def stall(_iteration):
        assert gate.reached.wait(PATIENCE_S)
        raise UserError("stalled")

    after_each_save(monkeypatch, stall)
    with (
        pytest.warns(UserWarning, match="Copying its last save"),
        pytest.raises(UserError, match="stalled"),
        lock_run(run, config),
    ):
        run_quiz(config, run, graded_reward)
    gate.open_and_join()
    assert read_json(remote / "latest.json")["iteration"] == 1
    assert find_damage(remote / "saves/000001") is None


def test_the_copy_has_the_metrics_of_the_moment_of_its_save(run, remote, gate):
    uploader = Uploader(str(remote), PATIENCE_S)
    uploader.submit(snapshot(run, 1))
    (run / "metrics.jsonl").write_text("half a later li")
    gate.opened.set()
    uploader.wait()
    assert (remote / "metrics.jsonl").read_text() == "up to 1"


def test_a_save_that_was_pruned_before_its_turn_is_left_out(run, remote, gate):
    uploader = Uploader(str(remote), PATIENCE_S)
    uploader.submit(snapshot(run, 1, 2, 3))
    assert gate.reached.wait(PATIENCE_S)
    with uploader.paused() as in_use:
        assert in_use == run / "saves/000003"
        (run / "saves/000002").rename(run / "pruned")
        uploader.submit(snapshot(run, 1, 4))
    gate.opened.set()
    with warnings.catch_warnings(action="error"):
        uploader.wait()
    assert save_names(remote) == ["000001", "000004"]


def test_a_timed_out_upload_stops_and_the_next_one_is_made(run, remote, gate):
    uploader = Uploader(str(remote), 0.5)
    with pytest.warns(UserWarning, match=r"(?s)not done in 0\.5 s.*Trying again"):
        uploader.submit(snapshot(run, 1))
        uploader.wait()
    Remote(str(remote), PATIENCE_S).upload(snapshot(run, 2))
    gate.open_and_join()
    assert read_json(remote / "latest.json")["iteration"] == 2
    assert contents(remote / "saves/000001").keys() == {"first"}

    uploader.submit(snapshot(run, 3))
    uploader.wait()
    assert read_json(remote / "latest.json")["iteration"] == 3


def test_calls_that_hang_do_not_pile_up(remote):
    storage = Storage(str(remote), PATIENCE_S)
    released = threading.Event()
    threads = set()

    def hang():
        threads.add(threading.current_thread())
        released.wait(PATIENCE_S)

    for cause in ("not done", "not done", "still hang", "still hang"):
        with pytest.raises(OSError, match=cause):
            storage.call(hang, within_s=0.01)
    released.set()
    assert len(threads) == 2
    for thread in threads:
        thread.join()
    assert storage.call(hang) is None


def test_a_lease_that_is_lost_during_an_upload_stops_the_run(run, remote, gate):
    uploader = Uploader(str(remote), PATIENCE_S)
    uploader.submit(snapshot(run, 1))
    assert gate.reached.wait(PATIENCE_S)
    (remote / ".lease").write_text(json.dumps({"token": "theirs", "host": "elsewhere", "pid": 1, "started": 0}))
    gate.opened.set()
    with pytest.raises(UserError, match="1 on elsewhere"):
        uploader.wait()
    with pytest.raises(UserError, match="1 on elsewhere"):
        uploader.submit(snapshot(run, 2))
    assert read_json(remote / "latest.json")["iteration"] == 0


def test_storage_that_hangs_does_not_hold_up_giving_the_lease_back(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(lease, "_RELEASE_S", 0.05)
    hanging = threading.Event()
    released = threading.Event()

    def hang(*_):
        hanging.set()
        released.wait(PATIENCE_S)

    with lease.hold_lease(Storage(str(remote), PATIENCE_S), tmp_path):
        monkeypatch.setattr(LocalFileSystem, "cat_file", hang)
        assert hanging.wait(PATIENCE_S)
        started = time.monotonic()
    released.set()
    assert time.monotonic() - started < PATIENCE_S / 10
