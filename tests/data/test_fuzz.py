"""However a dataset's metadata or bytes are damaged, reading gives usable episodes or a `UserError`."""

import copy
import json
import random

import h5py
import numpy as np
import pyarrow as pa
import pytest

from tests.data.foreign import LeRobotFiles, env_args, libero_demo, read, robomimic_demo, write_hdf5
from vla_rl import UserError
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.robot_record import robot_to_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

lengths = pytest.mark.parametrize("trials", [60, pytest.param(800, marks=pytest.mark.slow)])

ODD_JSON = [
    None,
    True,
    -1,
    0,
    2,
    0.5,
    1e308,
    10**30,
    float("nan"),
    "",
    "x",
    "{0}",
    "../..",
    "9:1",
    [],
    [[1]],
    {},
    {"a": 1},
]
ODD_ARRAYS = [
    h5py.Empty("f"),
    "text",
    np.bytes_(b"\xff"),
    3,
    np.nan,
    np.zeros(0),
    np.zeros((6, 0)),
    np.ones(6, bool),
    np.full((6, 7), 1e30),
    np.zeros((6, 7), complex),
    np.zeros(6, [("a", "f4")]),
    np.zeros((6, 2, 2, 2)),
    np.zeros((6, 1, 1, 3), np.uint8),
    np.array([b"demo_0", b"x"]),
]


def mutate(content, rng):
    """Replace or remove one value, at any depth of a list or a dict."""
    key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if isinstance(content[key], dict | list) and content[key] and rng.random() < 0.75:
        mutate(content[key], rng)
    elif rng.random() < 0.25:
        del content[key]
    else:
        content[key] = copy.deepcopy(rng.choice(ODD_JSON))


def is_read(path):
    """Return whether the dataset is read. If so, it must be fit to train on."""
    try:
        dataset = read(path)
        frames = [dataset.frames(episode)["scene"] for episode in dataset.episodes]
    except UserError:
        return False
    for episode, episode_frames in zip(dataset.episodes, frames, strict=True):
        assert episode.states.shape == (episode.steps, dataset.robot.state_size)
        assert episode.labels.shape == (episode.steps, dataset.robot.action_size)
        assert np.isfinite(episode.labels).all()
        assert np.isfinite(episode.states).all()
        assert (episode_frames.dtype, episode_frames.shape[::3]) == (np.uint8, (episode.steps, 3))
        assert all(isinstance(instruction, str) for instruction in episode.instructions)
    return True


@lengths
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobots_metadata(tmp_path, version, trials):
    rng = random.Random(version)
    original = LeRobotFiles(version, "video")
    original.write(tmp_path)
    outcomes = set()
    for _ in range(trials):
        files = copy.deepcopy(original)
        if rng.random() < 0.3:
            files.info |= {"vla_rl_format": 2, "vla_rl_robot": robot_to_json(LIBERO_ROBOT)}
        mutate(rng.choice([files.info, files.info, files.tasks, files.episodes]), rng)
        try:
            files.write_metadata(tmp_path)
        except (pa.ArrowException, OverflowError, AttributeError, TypeError):  # no table can hold that
            continue
        outcomes.add(is_read(tmp_path))
    assert outcomes == {True, False}


@lengths
def test_hdf5_attributes_and_arrays(tmp_path, trials):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(trials):
        demo = rng.choice([libero_demo, robomimic_demo])(0)
        texts = {
            "env_args": json.loads(env_args()),
            "problem_info": {"language_instruction": "open it"},
            "vla_rl_robot": robot_to_json(LIBERO_ROBOT),
        }
        texts = dict(rng.sample(sorted(texts.items()), rng.randint(1, 3)))
        demo_texts = {"@ep_meta": {"lang": "lift it"}, "@instructions": {"0": "go", "3": "stop"}}
        mutate(rng.choice([texts, texts, demo_texts]), rng)
        attributes = {key: json.dumps(value) for key, value in texts.items()}
        demo |= {key: json.dumps(value) for key, value in demo_texts.items()}
        if rng.random() < 0.5:
            demo[rng.choice([*demo, "@success", "success", "@num_samples", "states"])] = rng.choice(ODD_ARRAYS)
        elif rng.random() < 0.3:
            attributes[rng.choice([*attributes, "vla_rl_format", "macros_image_convention"])] = rng.choice(ODD_ARRAYS)
        path = write_hdf5(tmp_path / "a.hdf5", [demo], **attributes)
        if rng.random() < 0.1:
            with h5py.File(path, "r+") as file:
                file[rng.choice(["mask", "mask/train", "data/extra"])] = rng.choice(ODD_ARRAYS)
        outcomes.add(is_read(path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("trials", [40, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["image", "video"])
def test_damaged_bytes_of_lerobots_files(tmp_path, dtype, trials):
    rng = random.Random(dtype)
    root = LeRobotFiles("v3.0", dtype).write(tmp_path)
    files = sorted(path for path in root.rglob("*") if path.is_file())
    outcomes = set()
    for _ in range(trials):
        file = rng.choice(files)
        whole = file.read_bytes()
        start = rng.randrange(len(whole))
        rest = b"" if rng.random() < 0.2 else rng.randbytes(4) + whole[start + 4 :]
        file.write_bytes(whole[:start] + rest)
        outcomes.add(is_read(root))
        file.write_bytes(whole)
    assert outcomes == {True, False}
