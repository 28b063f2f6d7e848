"""Whatever a file or a robot's message holds, reading it gives a result or a `UserError`."""

import copy
import io
import random
import re
import zipfile
from collections import Counter

import numpy as np
import pytest

from tests.remote.robots import Dial
from tests.remote.without_network import packed
from tests.sim.samples import PROBLEM, SCENE, STATE_WRITERS
from vla_rl import UserError
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.libero.bddl import read_problem
from vla_rl.sim.libero.init_states import read_states
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.protocol import Episode, View
from vla_rl.sim.remote import client
from vla_rl.sim.remote.description import Description
from vla_rl.sim.remote.episode import RemoteEpisode
from vla_rl.sim.remote.messages import Hello, Reply, read_message
from vla_rl.sim.tabletop.scene import CompiledScene
from vla_rl.sim.tabletop.starts import sample_initial_qpos
from vla_rl.sim.tabletop.suite import load_suite

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("trials", [300, pytest.param(4000, marks=pytest.mark.slow)]),
]

ODD_WORDS = (
    *"()[]:-;#,'\"~?|0é\0\t\n",
    *("()", "[]", "{}", "&a", "*a", "!!set", "!!binary", "on", "null", "nan", ".inf", "1e999", "-1", "0.3"),
    "9" * 5000,
    "rgb(999,0,0)",
)
ODD_VALUES = (
    *(None, True, -1, 0, 2**63, 0.5, 1e300, np.nan, np.inf, "", "False", b"\xff", [], [[]], [1, [2]], ["a"], {}),
    {"": None},
    {b"key": 1},
    {b"__ndarray__": True},
    *(np.zeros(shape) for shape in [(), (0,), (1,), (2, 2), (0, 4, 3), (4, 4, 3), (1, 1, 1, 1), (1,) * 20]),
    np.array(["text"]),
    np.array([b"bytes"]),
    np.zeros((18, 24, 3), bool),
    np.full(2, np.nan, np.float16),
)


def fuzz(trials, read_mutant):
    """`read_mutant` takes a generator. Both outcomes must occur, or the mutants would test nothing."""
    outcomes = Counter()
    for seed in range(trials):
        try:
            read_mutant(random.Random(seed))
            outcomes["read"] += 1
        except UserError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"The mutant has the seed {seed}.")
            raise
    assert outcomes["read"] and outcomes["refused"]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        length = rng.choice([1, 1, 1, 4, 50])
        data[start : start + length] = rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length), b""])
    return bytes(data)


def mutate_text(text, rng):
    if rng.random() < 0.1:
        return mutate_bytes(text.encode(), rng)
    pieces = re.findall(r"[\w.:-]+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(pieces))
        pieces[start : start + rng.choice([0, 1, 1, 1, 5])] = [rng.choice(rng.choice([ODD_WORDS, pieces, [""]]))]
    return "".join(pieces).encode()


def mutate_archive(data, rng):
    """Change one member, and keep the checksums right so that it is read."""
    source = zipfile.ZipFile(io.BytesIO(data))
    chosen = rng.choice([source.namelist()[0], rng.choice(source.namelist())])
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, mutate_bytes(source.read(name), rng) if name == chosen else source.read(name))
    return result.getvalue()


def mutate_message(content, rng):
    if rng.random() < 0.2:
        return mutate_bytes(packed(content), rng)
    content = node = copy.deepcopy(content)
    key = rng.choice([*node, "observation"])
    while isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
        node = node[key]
        key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return packed(content)


def test_bddl_files(trials, tmp_path):
    path = tmp_path / "task.bddl"
    sample = PROBLEM.replace("(:ranges", "(:yaw_rotation ((0 pi))) (:rgba (0 0 1 0)) (:ranges", 1)

    def read(rng):
        path.write_bytes(mutate_text(sample, rng))
        assert read_problem(path).instruction

    fuzz(trials, read)


def test_scene_files(trials, tmp_path):
    path = tmp_path / "scene.yaml"

    def read(rng):
        path.write_bytes(mutate_text(SCENE, rng))
        scene = load_suite(str(path), path).scenes[0]
        positions = sample_initial_qpos(scene, next(iter(scene.tasks)), np.random.default_rng(0))
        assert len(positions) == CompiledScene(scene, None).model.nq

    fuzz(trials, read)


def test_files_of_initial_states(trials, tmp_path):
    path = tmp_path / "task.init"
    samples = [write(np.arange(6.0).reshape(2, 3)) for write in STATE_WRITERS.values()]

    def read(rng):
        data = rng.choice(samples)
        mutate = mutate_archive if data.startswith(b"PK") and rng.random() < 0.7 else mutate_bytes
        path.write_bytes(mutate(data, rng))
        states = read_states(path)
        assert states.ndim == 2 and states.size and np.isfinite(states).all()

    fuzz(trials, read)


def test_robots_messages(trials, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOT_LOG", str(tmp_path / "log"))
    robot = client._Robot(Dial, None, ask=False)
    hello = robot.describe()
    start = robot.reset({"task": "up", "seeds": [0], "max_steps": 7, "render": True, "expert": True})
    step = robot.step({"actions": np.zeros((2, 2))})
    step["info"] |= {"instruction": "go", "abort": False}
    step["texts"][0]["info"] = {"instruction": "wait"}
    view = View(("top", "scene"), 8)

    def read(rng):
        contents = [hello, start, step]
        chosen = rng.randrange(3)
        messages = [packed(content) for content in contents]
        messages[chosen] = mutate_message(contents[chosen], rng)
        description = Description.from_hello(read_message(messages[0], Hello), RobotOptions())
        view.check(description.robot)
        episode = RemoteEpisode(0, Episode(0, 0, 7), description, view, PoolSettings(asks_expert=True))
        episode.read(read_message(messages[1], Reply))
        episode.step_request(np.zeros((2, description.robot.action_size)))
        result = episode.read(read_message(messages[2], Reply))
        assert result.images.shape == (2, 8, 8, 3) and np.isfinite(result.state).all()

    fuzz(trials, read)
