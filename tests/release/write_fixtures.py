"""Write `fixtures/` with the code of release 0.1.0, which it takes from the git history.

    python -m tests.release.write_fixtures

Run it to add a fixture. A test that fails on the present fixtures has found a change that breaks users' files.

`names.json` lists the released signatures, keys, flags and recipes. `expected.json` holds what the release computed
from the stored files. `stored.tar.xz` holds:

    examples/, recipes/    the release's examples, and its recipes as `vla-rl config` printed them
    tabletop/              PPO from nothing, with buffer rows in its save and an HDF5 dataset in `demos/`
    reach/                 GRPO from nothing, on examples/reach.py
    critic_prime/          PPO with a separate critic, PRIME and buffer rows
    rewards/, effort.py    RLOO with a reward model and a reward function, started from Python
    format_1/              a run whose save has format 1, written by an earlier commit
    evaluation/            `vla-rl eval` of the adapter of `reach/`
    comparison/            `vla-rl compare` of the evaluations before and after that run
    lerobot/, rollouts/    a LeRobot dataset from the expert, and an HDF5 dataset with failures from a policy
    reward_model/          trained on `rollouts/`
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
import shutil
import sys
import tarfile
import tempfile
from enum import Enum
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

from tests.release import support
from tests.release.support import REACH, WRITTEN_IN, read_json
from vla_rl.cli import main as run_command

FORMAT_1_COMMIT = "6c18504"
NARROW_WIDTH = 16
COMMANDS = ["train", "doctor", "eval", "compare", "merge", "collect", "sft", "train-reward", "serve", "list", "config"]
WHOLE_MODULES = [
    "vla_rl.api",
    "vla_rl.display",
    "vla_rl.policies.base",
    "vla_rl.policies.distributions",
    "vla_rl.policies.images",
    "vla_rl.policies.source",
]
SINGLE_NAMES = [
    "vla_rl:load_policy",
    "vla_rl:make_env",
    "vla_rl:make_vector_env",
    "vla_rl:UserError",
    "vla_rl.train:train",
    "vla_rl.checkpoint.state:read_state",
    "vla_rl.config.schema:Algo",
    "vla_rl.config.schema:Config",
    "vla_rl.learner.objective:Elements",
    "vla_rl.learner.targets:Rewards",
    "vla_rl.rewards.function:Rollout",
    "vla_rl.sim.protocol:View",
    "vla_rl.sim.protocol:Ending",
    "vla_rl.policies.base:PAD",
    "vla_rl.policies.base:Part",
    "vla_rl.policies.source:STATISTICS_FILE",
    "vla_rl.policies.source:TOKENIZER_FILE",
]

SMALL_RUN = [
    "run.iterations=2",
    "run.keep_saves=1",
    "run.device=cpu",
    "run.threads=1",
    "env.workers=1",
    "compact.image_size=16",
    "compact.chunk=2",
    "lora.rank=2",
    "rollout.episodes=4",
    "rollout.batch_size=4",
    "algo.critic_warmup=1",
    "learner.epochs=1",
    "learner.minibatches=2",
    "eval.episodes=1",
    "eval.videos=0",
]
ON_TABLETOP = ["env.tasks=0,1", "env.max_steps=20", "rollout.max_steps=4", "demos.episodes=1", "sft.steps=30"]
ON_REACH = [f"env.suite={REACH}", "env.tasks=all", "compact.cameras=[scene]"]
REPLAY = ["rollout.keep_iterations=2", "learner.lr=0.003"]
NO_TENSORBOARD = "log.tensorboard=false"  # its files are named after the host

EFFORT = '''"""A reward whose arguments must arrive as numbers."""

import numpy as np


def effort(rollout, cost, weights, power):
    spent = (np.abs(rollout.actions) ** power * weights).mean()
    return {"reward": -cost * spent, "spent": spent}
'''


def command(*arguments):
    """Run a command, and return what it printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):  # --help exits
        assert run_command([str(argument) for argument in arguments]) == 0
    assert printed.getvalue()
    return printed.getvalue()


def narrow_networks():
    """Make new compact policies narrow. No setting does this, but their `config.json` records the width."""
    name = "vla_rl.demos.sft.CompactConfig"
    return mock.patch(name, partial(pkgutil.resolve_name(name), width=NARROW_WIDTH))


def write_format_1_run():
    settings = [*SMALL_RUN, *ON_TABLETOP, *REPLAY, "compact.cameras=[scene]"]
    with narrow_networks():
        command("train", "run.dir=format_1", *settings)


def write_stored_files(code):
    from vla_rl import api

    shutil.copytree(code / "examples", "examples")
    Path("effort.py").write_text(EFFORT)
    Path("recipes").mkdir()
    for recipe in (code / "configs").glob("*.yaml"):
        Path("recipes", recipe.name).write_text(command("config", recipe.stem))

    small = [*SMALL_RUN, NO_TENSORBOARD]
    grpo = ["algo.name=grpo", "algo.group_size=4", "rollout.episodes=16", "learner.lr=0.03"]
    imitation = ["demos.episodes=20", "sft.steps=600", "sft.lr=0.005", "sft.batch_size=32"]
    with narrow_networks():
        command("train", "run.dir=tabletop", *small, *ON_TABLETOP, *REPLAY)
        command("train", "run.dir=reach", *small, *ON_REACH, *grpo, *imitation, "eval.episodes=6", "eval.videos=1")
    on_reach_base = [*small, *ON_REACH, "policy.path=reach/base"]
    critic_prime = ["critic.separate=true", "prime.weight=0.5", *REPLAY]
    command("train", "run.dir=critic_prime", *on_reach_base, *critic_prime)

    command("eval", "reach/latest/adapter", "reach/config.yaml", "--out", "evaluation")
    command("compare", "reach/eval/before", "reach/eval/after", "reach/config.yaml", "--out", "comparison")
    command("collect", "tabletop/config.yaml", "demos.format=lerobot", "--out", "lerobot")
    from_policy = ["demos.source=policy", "demos.keep=all", "demos.episodes=6"]
    command("collect", *on_reach_base, *from_policy, "--out", "rollouts")
    command("train-reward", "rollouts", *on_reach_base, "sft.steps=30", "--out", "reward_model")
    api.train("quickstart", support.REWARDS_RUN)


def compute_expected():
    """Return what the release makes of the stored files in the working folder, which it changes."""
    from vla_rl import api

    runs = ["tabletop", "reach", "critic_prime", "rewards", "format_1"]
    expected = {"outputs": {}, "state": {}, "resumed": {}, "sft": {}}
    for checkpoint in ["tabletop/base", "reach/base", "format_1/base", *(f"{run}/latest/adapter" for run in runs)]:
        expected["outputs"][checkpoint] = support.policy_outputs(checkpoint)

    for run in runs:
        expected["state"][run] = support.state_norms(Path(run, "latest"))
        api.train(f"{run}/config.yaml", ["run.iterations=3"])
        metrics = support.without_measurements(api.metrics(run)[-1])
        expected["resumed"][run] = {"metrics": metrics, "state": support.state_norms(Path(run, "latest"))}

    for number, dataset in enumerate(["tabletop/demos", "lerobot"]):
        out = Path(f"imitated_{number}")
        command("sft", dataset, *support.SHORT_SFT, "--out", out)
        description = read_json(out / "dataset.json")
        del description["path"]
        expected["sft"][dataset] = {"dataset": description, "outputs": support.policy_outputs(out / "merged")}
    return expected


def describe_name(name):
    """Return the parameters of a released name and of its members. What cannot be called has None."""
    value = pkgutil.resolve_name(name)
    if inspect.isfunction(value):
        return {name: support.describe_parameters(value)}
    if not inspect.isclass(value):
        return {name: None}

    is_record = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    is_protocol = getattr(value, "_is_protocol", False)
    has_constructor = is_record or ("__init__" in vars(value) and not is_protocol)
    described = {name: support.describe_parameters(value) if has_constructor else None}
    members = value.__members__ if issubclass(value, Enum) else {}
    for member in [*members, *vars(value)]:
        if member.startswith(("_", "model_")):
            continue
        attribute = getattr(value, member)
        described[f"{name}.{member}"] = support.describe_parameters(attribute) if callable(attribute) else None
    return described


def describe_release():
    from vla_rl.config.schema import Config

    names = list(SINGLE_NAMES)
    for module in WHOLE_MODULES:
        for name, value in vars(import_module(module)).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == module:
                names.append(f"{module}:{name}")
    signatures = {}
    for name in names:
        for member, parameters in describe_name(name).items():
            signatures[member] = None if parameters is None else ", ".join(parameters)

    flags = {}
    for name in COMMANDS:
        usage = command(name, "--help").partition("\n\n")[0]
        flags[name] = re.findall(r"--[\w-]+", usage)
    return {
        "signatures": signatures,
        "config": Config().model_dump(mode="json", exclude={"format"}),
        "flags": flags,
        "recipes": sorted(path.stem for path in Path("recipes").iterdir()),
    }


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive():
    with tarfile.open(support.ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=without_owner)


def write_with_imported_code(code, stage):
    support.assert_imported_from(code)
    if stage == "format_1":
        write_format_1_run()
        return
    write_stored_files(code)
    write_archive()
    write_json(support.FIXTURES / "names.json", describe_release())
    write_json(support.FIXTURES / "expected.json", compute_expected())


def write_fixtures():
    WRITTEN_IN.mkdir()
    try:
        for commit, stage in [(FORMAT_1_COMMIT, "format_1"), (support.RELEASE, "release")]:
            with tempfile.TemporaryDirectory() as folder:
                code = support.extract_commit(commit, Path(folder))
                support.run_with_code(code, "write_fixtures", stage, cwd=WRITTEN_IN)
    finally:
        shutil.rmtree(WRITTEN_IN)  # the tests must not find anything at the stored absolute paths


if __name__ == "__main__":
    if len(sys.argv) == 1:
        write_fixtures()
    else:
        write_with_imported_code(Path(sys.argv[1]), sys.argv[2])
