"""`serve --record`, against openpi's own client."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from multiprocessing import active_children
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.serving import announced_port, serving
from tests.support.training import quiz_config
from vla_rl import UserError, api, load_policy
from vla_rl.config.schema import Demos
from vla_rl.data.dataset import Dataset
from vla_rl.serving.marks import read_marks
from vla_rl.serving.model import ServedPolicy

GUIDE = Path(__file__).parents[2] / "docs/own_experience.md"
ONE_STEP = {"offline__value_steps": 1, "offline__steps": 1}
END = {"record/end": True}


def served_policy(checkpoints, kind="compact"):
    config = quiz_config(checkpoints, kind)
    return ServedPolicy(config.policy.path, config.policy, None, "cpu")


def observation(seed, size=40):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(size, size, 3), dtype=np.uint8)
    return {"observation/image": image, "observation/state": rng.uniform(-0.5, 0.5, 8), "prompt": "go left"}


def outcomes(root):
    return [episode["success"] for episode in api.label(root)]


@contextmanager
def serve_command(*arguments):
    """Run `vla-rl serve` in a process group of its own, and yield the process and its port."""
    command = [Path(sys.executable).with_name("vla-rl"), "serve", *arguments, "--port", "0"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as server:
        try:
            yield server, announced_port(next(line for line in server.stdout if line.startswith("Serving")))
        finally:
            server.kill()


def test_the_dataset_has_what_ran_and_a_full_disk_stops_only_the_recording(checkpoints, client, tmp_path):
    correction = np.full((3, 7), 0.25)
    with serving(served_policy(checkpoints), record=tmp_path) as port:
        robot = client(port)
        other_robot = client(port)
        replies = [robot.infer(observation(0))]
        other_robot.infer(observation(9))
        replies.append(robot.infer(observation(1)))
        replies.append(robot.infer(observation(2) | {"record/executed": np.int64(1), "record/success": False}))
        replies.append(robot.infer(observation(3) | {"record/correction": correction}))
        ending = END | {"record/success": np.True_, "record/executed": 1, "record/correction": correction[0]}
        assert robot.infer(ending) == {"episode": 0, "recording": True}

        robot.infer(observation(4))
        assert robot.infer({"record/discard": True})["episode"] is None
        robot.infer(observation(5))
        assert "actions" in robot.infer(observation(6) | END | {"record/success": False})
        assert robot.infer(END)["episode"] is None  # it has no steps
        assert other_robot.infer(END)["episode"] == 2

        robot.infer(observation(7, size=24))
        with pytest.warns(UserWarning, match="so it is in .*other_sizes_1") as warned:
            robot.infer(observation(7, size=32))
            assert robot.infer(END | {"record/success": True}) == {"episode": None, "recording": True}
        assert "cut where its cameras or sizes changed" in str(warned[0].message)
        assert [outcomes(tmp_path / f"other_sizes_{number}") for number in (1, 2)] == [[None], [True]]

        (process,) = [child for child in active_children() if child.name == "recorder"]
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        robot.infer(observation(8))
        with pytest.warns(UserWarning, match="has stopped, and serving goes on"):
            assert robot.infer(END) == {"episode": None, "recording": False}
        last_reply = robot.infer(observation(0))
        assert np.array_equal(last_reply["actions"], replies[0]["actions"])
        assert not last_reply["recording"]
        for connection in (robot, other_robot):
            connection._ws.close()

    assert outcomes(tmp_path) == [True, False, None]
    assert api.label(tmp_path)[0]["weights"] == [replies[0]["checkpoint"]]
    with pytest.warns(UserWarning, match="1 episodes have no|is a dataset itself"):
        dataset = Dataset.open(tmp_path, ("scene",), Demos())
    first = dataset.episodes[0]
    ran = [replies[0]["actions"], replies[1]["actions"][:1], correction, replies[3]["actions"][:1], correction[:1]]
    np.testing.assert_allclose(first.labels, np.concatenate(ran), atol=1e-7)
    assert first.observed_steps.tolist() == [0, 2, 3, 6]
    assert first.corrected_steps == (3, 4, 5, 7)
    assert np.array_equal(dataset.frames(first)["scene"], [observation(seed)["observation/image"] for seed in range(4)])
    np.testing.assert_allclose(first.states[6], observation(3)["observation/state"], atol=1e-7)
    assert [episode.steps for episode in dataset.episodes[1:]] == [2, 2]


def test_a_client_that_marks_its_episodes_needs_no_recording(checkpoints, client):
    with serving(served_policy(checkpoints)) as port:
        robot = client(port)
        assert not robot.get_server_metadata()["recording"]
        assert "actions" in robot.infer(observation(0) | {"record/executed": 0})
        assert robot.infer(END) == {"episode": None, "recording": False}


def test_a_temperature_makes_the_server_sample(checkpoints, client):
    served = served_policy(checkpoints)
    greedy = served.policy.predict(
        [observation(0)["observation/image"]], "go left", observation(0)["observation/state"]
    )
    for temperature, is_greedy in ((1.0, False), (1e-6, True)):
        with serving(served, temperature=temperature) as port:
            assert np.array_equal(client(port).infer(observation(0))["actions"], greedy) == is_greedy


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"record/sucess": True}, "record/success"),
        ({"record/success": "False"}, "True or False"),
        ({"record/end": [True, False]}, "True or False"),
        ({"record/executed": 3}, "from 0 to 2"),
        ({"record/executed": 1.5}, "whole number"),
        ({"record/correction": np.zeros((2, 6))}, r"\[steps, 7\]"),
        ({"record/correction": np.full(7, np.nan)}, "finite"),
        ({"record/correction": True}, r"\[steps, 7\]"),
    ],
)
def test_a_wrong_mark_is_named(checkpoints, marks, message):
    with pytest.raises(UserError, match=message):
        read_marks(marks, load_policy(checkpoints / "compact"))


def test_a_folder_that_holds_something_else_is_refused_before_the_model_is_read(cli, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "holds no recording" in cli("serve", "missing", "--record", tmp_path, status=2)
    assert "needs --record" in cli("serve", "missing", "--record-fps", 30, status=2)


@pytest.mark.slow
def test_openvlas_gripper_is_stored_as_the_robots_and_its_unread_state_is_kept(
    checkpoints, client, tmp_path, tmp_path_factory
):
    served = served_policy(checkpoints, "openvla")
    with serving(served, record=tmp_path) as port:
        robot = client(port)
        actions = robot.infer(observation(0))["actions"]
        robot.infer(END | {"record/executed": 1, "record/correction": [0, 0, 0, 0, 0, 0, 1], "record/success": True})
    (episode,) = Dataset.open(tmp_path, ("scene",), Demos()).episodes
    np.testing.assert_allclose(episode.labels[0], served.policy.to_simulator(actions)[0], atol=1e-7)
    assert episode.labels[1, 6] == -1  # 1 opens OpenVLA's gripper
    np.testing.assert_allclose(episode.states[0], observation(0)["observation/state"], atol=1e-7)

    with serving(served, record=tmp_path) as port:
        robot = client(port)
        robot.infer(observation(1))
        robot.infer(END | {"record/success": False})
    config = quiz_config(checkpoints, "openvla")
    keys = {f"policy.{key}": getattr(config.policy, key) for key in ("path", "family", "stats_key")}
    improved = api.offline(
        tmp_path, tmp_path_factory.mktemp("out"), keys | {"offline.steps": 1, "offline.value_steps": 1}
    )
    assert load_policy(improved).action_units == served.policy.action_units


@pytest.mark.slow
def test_a_crash_loses_at_most_the_open_episode_and_the_next_server_goes_on(checkpoints, client, tmp_path):
    def press_ctrl_c_twice(server):
        for _ in range(2):
            os.killpg(server.pid, signal.SIGINT)
            time.sleep(0.02)

    stops = [
        (lambda server: os.killpg(server.pid, signal.SIGKILL), [True]),
        (lambda server: server.kill(), [True, None]),  # the recording process outlives it
        (lambda server: os.killpg(server.pid, signal.SIGTERM), [True, None]),
        (press_ctrl_c_twice, [True, None]),
    ]
    expected = []
    for stop, kept in stops:
        with serve_command(checkpoints / "compact", "--record", tmp_path) as (server, port):
            robot = client(port)
            robot.infer(observation(0))
            assert robot.infer(END | {"record/success": True})["episode"] == len(expected)
            for seed in range(3):
                robot.infer(observation(seed))
                time.sleep(0.3)  # as a robot moves, in which time the request is handed over
            children = psutil.Process(server.pid).children()
            stop(server)
            assert "Traceback" not in server.stdout.read()
            assert not any(child.status() != psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 1)[1])
        expected += kept
        assert outcomes(tmp_path) == expected


@pytest.mark.slow
def test_the_guides_cycle_serves_records_improves_and_serves_again(quickstart, client, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(quickstart / "base", "checkpoints/quickstart/base")
    guide = GUIDE.read_text()
    robot_code = re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1]
    first_server, improve, second_server = re.findall(r"^    vla-rl ((?:serve|offline) .*)$", guide, re.MULTILINE)[:3]

    def play(command):
        with serve_command(*command.split()[1:]) as (_, port):
            exec(robot_code.replace("8000", str(port)).replace("range(200)", "range(15)"), {})
        return api.label(command.split()[-1])

    before = play(first_server)
    assert "Learning from 45 episodes" in cli(*improve.split(), offline__value_steps=20, offline__steps=20)
    after = play(second_server)
    assert before[0]["weights"] != after[0]["weights"]
    for episodes in (before, after):
        assert len(episodes) == 45
        assert {episode["success"] for episode in episodes} == {True, False}
    assert "Learning from 90 episodes" in cli(
        "offline", "round1", "round2", "--out", "again", policy__path="improved/merged", **ONE_STEP
    )
