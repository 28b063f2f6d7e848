"""What the tests of release 0.1.0 share with the script that writes their fixtures.

The tests in this folder import released names only, so that they keep passing, unedited, when the rest of the package
moves.
"""

import inspect
import io
import json
import lzma
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

import vla_rl

RELEASE = "ba7a3ab"
ROOT = Path(__file__).resolve().parents[2]
FIXTURES = Path(__file__).resolve().parent / "fixtures"
ARCHIVE = FIXTURES / "stored.tar.xz"
WRITTEN_IN = Path("/tmp/vla-rl-0.1.0")  # the release stores absolute paths, so the fixtures all name this folder

REACH = "gym:examples/reach.py:Reach"
OPTIMIZER_FOLDERS = ("state", "critic", "prime")

# The run in `rewards/` was started with exactly this dict, and is resumed with it.
REWARDS_RUN = {
    "run.dir": "rewards",
    "run.iterations": 2,
    "run.keep_saves": 1,
    "run.keep_best": False,
    "run.device": "cpu",
    "run.threads": 1,
    "policy.path": "reach/base",
    "env.suite": REACH,
    "env.tasks": "all",
    "env.workers": 1,
    "lora.rank": 2,
    "rollout.episodes": 4,
    "algo.name": "rloo",
    "algo.group_size": 2,
    "learner.epochs": 1,
    "learner.minibatches": 2,
    "reward.function": "effort.py:effort",
    "reward.arguments": {"cost": 0.25, "weights": [1, 0.5]},
    "reward.arguments.power": 2,
    "reward.model": "reward_model",
    "log.tensorboard": False,
    "eval.episodes": 1,
    "eval.videos": 0,
}
SHORT_SFT = [
    "policy.path=tabletop/base",
    "lora.rank=2",
    "sft.steps=4",
    "sft.batch_size=16",
    "sft.lr=0.01",
    "run.device=cpu",
    "run.threads=1",
]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def has_commit(commit):
    """Return whether git is installed and the history holds this commit."""
    try:
        result = subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, capture_output=True)
    except FileNotFoundError:
        return False
    return result.returncode == 0


def extract_commit(commit, folder):
    """Write the files of a commit into a new folder."""
    result = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def run_with_code(code, module, *arguments, cwd):
    """Run a module of this folder in a process that imports vla_rl from the folder `code`."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(code), str(ROOT)]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", f"tests.release.{module}", str(code), *map(str, arguments)]
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def assert_imported_from(code):
    imported = Path(vla_rl.__file__).resolve()
    assert imported.is_relative_to(Path(code).resolve()), f"vla_rl came from {imported}, not from {code}"


@cache
def decompressed_archive():
    return lzma.decompress(ARCHIVE.read_bytes())


def unpack_fixtures(folder):
    """Unpack the stored files. The recipes in them name their paths relative to this folder."""
    with tarfile.open(fileobj=io.BytesIO(decompressed_archive())) as archive:
        archive.extractall(folder, filter="data")

    # A gymnasium suite is named by its file's absolute path, so that name has to follow the file. Every other
    # absolute path is left pointing at nothing, as in a run that was moved.
    old_name = f"gym:{WRITTEN_IN}/"
    new_name = f"gym:{folder.resolve()}/"
    for path in [*folder.rglob("*.json"), *folder.rglob("*.jsonl")]:
        text = path.read_text()
        if old_name in text:
            path.write_text(text.replace(old_name, new_name))
    return folder


def without_measurements(metrics):
    """Return one iteration's metrics without its times and memory sizes."""
    return {key: value for key, value in metrics.items() if not key.endswith(("_seconds", "_gib"))}


def policy_outputs(checkpoint):
    """Return a checkpoint's greedy actions for a fixed observation, and their log-probabilities."""
    policy = vla_rl.load_policy(checkpoint)
    pixels = np.arange(2 * 32 * 32 * 3) * 37 % 251
    images = list(pixels.astype(np.uint8).reshape(2, 32, 32, 3))
    state = np.linspace(-0.1, 0.1, policy.state_size)

    actions = policy.predict(images, "the red", state=state)
    with torch.no_grad():
        decision = policy.act(policy.observe(images, "the red", state), 0.0, [np.random.default_rng(0)])
    return {"actions": actions.ravel().tolist(), "logp": decision.logp.flatten().tolist()}


def state_norms(save):
    """Return the norm of the weights, of Adam's moments and of the step counts, for each optimizer of a save."""
    from vla_rl.checkpoint.state import read_state  # the commit that wrote format 1 has no such module

    norms = {}
    for folder in OPTIMIZER_FOLDERS:
        if not (save / folder).exists():
            continue
        state = read_state(save / folder)
        for kind in ("weight", "exp_avg", "exp_avg_sq", "step"):
            tensors = [tensor.flatten().double() for key, tensor in state.items() if key.startswith(f"{kind}/")]
            norms[f"{folder}/{kind}"] = torch.cat(tensors).norm().item()
    return norms


def key_paths(content, prefix=""):
    """Return every key of a JSON value as a path, such as `records/success`. A list's items share their paths."""
    paths = set()
    if isinstance(content, list):
        for item in content:
            paths |= key_paths(item, prefix)
    if isinstance(content, dict):
        for key, value in content.items():
            paths.add(prefix + key)
            paths |= key_paths(value, f"{prefix}{key}/")
    return paths


def describe_parameters(function):
    """Return a function's parameters as text: `name`, `name=default`, `*`, `*name` or `**name`.

    A default that is not a plain value is written as `...`.
    """
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        parameter = parameter.replace(annotation=parameter.empty)
        is_plain = parameter.default is None or type(parameter.default) in (bool, int, float, str)
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        if is_plain or parameter.default is parameter.empty:
            parameters.append(str(parameter))
        else:
            parameters.append(f"{parameter.name}=...")
    return parameters
