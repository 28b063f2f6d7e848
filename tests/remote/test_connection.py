"""Who may connect, and what becomes of a robot that sends the wrong thing."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.remote.robots import Dial
from vla_rl import UserError, make_vector_env
from vla_rl.config.recipes import load_config
from vla_rl.network.messages import pack, unpack
from vla_rl.sim.gymnasium.observations import ObservationReader
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.registry import configured_suite
from vla_rl.sim.remote import client
from vla_rl.sim.remote.listener import shared_listener, stop_listening
from vla_rl.sim.remote.options import RemoteOptions

HELLO = client._Robot(Dial, None, ask=False).describe()
OBSERVATION = HELLO["observation"]
REPLY = {"observation": OBSERVATION, "info": {}, "rewards": [], "terminated": False, "truncated": False}
EPISODE = Episode(task=0, seed=5, max_steps=7)
CHUNK = np.zeros((2, 2))


@pytest.fixture
def join(port):
    """Return a function that connects a robot whose messages the test writes."""
    listener = shared_listener(RemoteOptions(port=port))
    with ExitStack() as cleanup:

        def connect_robot(hello=HELLO):
            earlier = set(listener.links())
            connection = cleanup.enter_context(connect(listener.url, proxy=None))
            connection.recv(10)
            connection.send(pack(hello) if isinstance(hello, dict) else hello)
            listener.wait_until(lambda: bool(set(listener.links()) - earlier), 10)
            return connection

        yield connect_robot


def open_pool(remote):
    suite = configured_suite(load_config(None, remote).env)
    return suite.open_pool(View(("top",), 16), PoolSettings())


def answer(connection, **changes):
    request = msgpack.unpackb(connection.recv(10))
    connection.send(pack(REPLY | changes))
    return request


def with_joints(joints):
    return OBSERVATION | {"state": OBSERVATION["state"] | {"joints": joints}}


def with_image(image):
    return OBSERVATION | {"pixels": {"top": image}}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"action_high": [0.5, 3.0]}, "action_high"),
        ({"action_low": [0.0], "action_high": [1.0]}, "action_size"),
        ({"action_low": [np.nan, 0.0]}, "action_low"),
        ({"render_fps": 30.0}, "control_hz"),
        ({"renders": False}, "cameras"),
        ({"tasks": {"up": "go right"}}, "tasks"),
        ({"max_steps": 9}, "max_steps"),
        ({"protocol": 2}, "protocol"),
        ({"observation": with_joints(np.zeros(3))}, "state_size"),
        ({"observation": with_image(np.zeros((9, 9, 3), np.uint8))}, "camera_sizes"),
    ],
)
def test_another_robot_is_turned_away(changes, field, join, remote, capsys):
    first = join()
    with open_pool(remote) as pool:
        other = join(HELLO | changes)
        pool.submit([(0, EPISODE)])
        assert field in other.recv(10)
        assert field in capsys.readouterr().out
        answer(first)
        assert pool.ready()[0].ending is None


@pytest.mark.parametrize("hello", [b"\x80\x04K\x01.", "text", b"\xc1", {"protocol": 1}])
def test_a_bad_first_client_does_not_decide_the_suite(hello, join, remote):
    bad = join(hello)
    join()
    with open_pool(remote) as pool:
        assert [task.name for task in pool.suite.tasks] == ["up", "down"]
    assert bad.recv(10).startswith("Its ")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"observation": with_joints(np.array([0, np.nan]))}, "state.joints"),
        ({"observation": with_joints(np.array([0, 1e300]))}, "not finite"),
        ({"observation": with_joints(np.zeros(3))}, "state"),
        ({"observation": with_joints("text")}, "state"),
        ({"observation": with_joints(np.array([None, 1]))}, "arrays of object"),
        ({"observation": with_joints({b"__ndarray__": True, b"dtype": "f4,(", b"data": b""})}, "message"),
        ({"observation": with_image(np.zeros((9, 9, 3), np.uint8))}, "camera 'top'"),
        ({"observation": with_image(np.full((18, 24, 3), np.nan))}, "pixels.top"),
        ({"observation": {}}, "pixels.top"),
        ({"rewards": [0.0, np.inf]}, "rewards"),
        ({"rewards": [0.0]}, "rewards"),
        ({"rewards": [0.0] * 3}, "rewards"),
        ({"terminated": "no"}, "terminated"),
        ({"info": {"success": np.nan}}, "success"),
        ({"info": {"instruction": "go " * 500}}, "instruction"),
    ],
)
def test_bad_data_costs_one_episode(changes, field, join, remote):
    bad = join()
    with open_pool(remote) as pool:
        pool.submit([(0, EPISODE), (1, Episode(0, 6, 7))])
        answer(bad)
        pool.ready()
        pool.submit([(0, CHUNK)])
        answer(bad, **{"rewards": [0.0, 0.0]} | changes)
        (result,) = pool.ready()
        assert (result.slot, result.ending, result.steps) == (0, Ending.FAULT, 0)
        assert field in bad.recv(10)

        good = join()
        pool.ready(block=False)
        assert answer(good)["seeds"] == [6]
        assert pool.ready()[0].slot == 1


def test_an_episode_that_has_not_begun_passes_to_the_next_robot(join, remote):
    first = join()
    second = join()
    with open_pool(remote) as pool, ThreadPoolExecutor() as executor:
        pool.submit([(0, EPISODE)])
        answer(first, observation=with_joints(np.zeros(3)))
        request = executor.submit(answer, second)
        assert pool.ready()[0].ending is None
    assert request.result()["seeds"] == [5]
    assert "state_size 4, and its observation_space has 3" in first.recv(10)


def test_a_pool_says_when_it_needs_another_robot(join, remote):
    """A vector environment steps only once all of its episodes have begun."""
    only = join()
    with open_pool([*remote, "env.connect_timeout_s=0.05"]) as pool:
        pool.submit([(0, EPISODE), (1, Episode(0, 6, 7))])
        answer(only)
        pool.ready()
        with pytest.raises(UserError, match="No robot connected"):
            pool.ready()


def test_a_robot_may_neither_speak_unasked_nor_at_any_length(join):
    talker = join()
    talker.send(pack(REPLY))
    assert "nobody asked" in talker.recv(10)
    with pytest.raises(ConnectionClosed):
        connection = join()
        connection.send(bytes(17 * 2**20))
        connection.recv(10)


def test_keys_hosts_and_browsers(port, remote, start_robot, cli, tmp_path, monkeypatch):
    printed = cli("collect", *remote, "--out", tmp_path / "out", env__host="0.0.0.0", status=2)
    assert "needs an API key. Set VLA_RL_API_KEY" in printed

    monkeypatch.setenv("VLA_RL_API_KEY", "right")
    url = shared_listener(RemoteOptions(port=port)).url
    for options, status in [
        ({}, 401),
        ({"additional_headers": {"Authorization": "Api-Key right"}, "origin": url}, 403),
    ]:
        with pytest.raises(InvalidStatus, match=str(status)), connect(url, proxy=None, **options):
            pass
    with pytest.raises(client.ClientError, match=r"401.*VLA_RL_API_KEY"):
        client.connect(Dial, url, api_key="wrong")


def test_the_client_stops_for_what_waiting_would_not_cure(port):
    url = shared_listener(RemoteOptions(port=port, max_message_mib=0.001)).url
    with pytest.raises(client.ClientError, match=r"env\.max_message_mib"):
        client.connect(Dial, url)
    with pytest.raises(client.ClientError, match="not an address"):
        client.connect(Dial, "trainer")
    with pytest.raises(client.ClientError, match="several tasks"):
        client.connect(Dial("up"), url)


def test_a_client_that_is_turned_away_says_why(join, remote, start_robot):
    join(HELLO | {"max_steps": 9})
    with open_pool(remote) as pool:
        robot = start_robot("Dial")
        listener = shared_listener(load_config(None, remote).env.parse_options(RemoteOptions, ""))
        listener.wait_until(lambda: len(listener.links()) == 2, 60)
        pool.ready(block=False)
    status, said = robot.finish()
    assert status == 2
    assert "max_steps 7, and the first robot has 9" in said
    assert robot.events() == []


def test_an_unclear_observation_stops_the_trainer_and_not_the_robot(join, remote):
    observation = {"pixels": OBSERVATION["pixels"], "arm": np.zeros(2), "secret": np.zeros(3)}
    join(HELLO | {"observation": observation, "renders": False})
    with pytest.raises(UserError, match=r"env\.state_keys"):
        open_pool(remote)
    assert configured_suite(load_config(None, [*remote, "env.state_keys=arm"]).env).robot.state_size == 2


def test_the_client_needs_nothing_else_and_outlasts_a_trainer(port, start_robot, tmp_path):
    blocker = tmp_path / "blocker"
    blocker.mkdir()
    (blocker / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['torch', 'mujoco', 'vla_rl', 'PIL', 'pydantic', 'yaml']))"
    )
    blocked = subprocess.run([sys.executable, "-c", "import vla_rl"], env=os.environ | {"PYTHONPATH": str(blocker)})
    assert blocked.returncode == 1

    robot = start_robot("Dial", PYTHONPATH=str(blocker))
    for seed in (3, 4):
        envs = make_vector_env("remote", num_envs=1, image_size=16, port=port, connect_timeout_s=60)
        envs.reset(seed=seed)
        envs.step(np.array([[0.0, 1.0]]))
        envs.close()
        stop_listening()
    assert robot.events() == [["reset", 3], ["step", [0, 2]], ["reset", 4], ["step", [0, 2]]]


def test_a_tuple_of_images_and_numbers_is_read_as_gym_reads_it():
    observation = (np.zeros((8, 8, 3), np.uint8), np.arange(2.0), np.ones(3), (np.float32(4), 5))
    received = unpack(msgpack.packb({"observation": client._plain(observation)}, default=client._pack_array))
    options = RemoteOptions()
    reader = ObservationReader.from_example(received["observation"], {}, options, renders=False)
    assert reader == ObservationReader.from_example(observation, {}, options, renders=False)
    assert reader.state(received["observation"]).tolist() == [0, 1, 1, 1, 1, 4, 5]


def test_the_installed_client_is_a_command():
    command = [sys.executable, "-m", "vla_rl.sim.remote.client", "Nothing-v0", "nowhere"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert finished.returncode == 2
    assert "Nothing-v0 cannot be made" in finished.stderr
