"""Every number has a limit, the manual states it, and each command refuses what is past it under a cap on memory."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

from vla_rl import UserError, make_env, make_vector_env
from vla_rl.cluster.resources import check_resources
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.options import OpenSection
from vla_rl.config.recipes import load_config, shipped_recipes
from vla_rl.config.schema import Config
from vla_rl.doctor.job_size import check_job_size
from vla_rl.sim.registry import find_suite

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
COMMANDS = {
    "train": ["train"],
    "doctor": ["doctor"],
    "config": ["config"],
    "eval": ["eval", "model", "--out", "out"],
    "compare": ["compare", "a", "b", "--out", "out"],
    "sft": ["sft", "demos", "--out", "out"],
    "collect": ["collect", "--out", "out"],
    "train-reward": ["train-reward", "demos", "--out", "out"],
    "serve": ["serve", "model"],
}
TOO_LARGE = [
    "rollout.episodes=1000000000",
    "eval.episodes=1000000000",
    "eval.seeds=1000000000",
    "env.max_steps=1000000000",
    "rollout.max_steps=1000000000",
    "rollout.batch_size=100000000",
    "learner.micro_batch=100000000",
    "learner.minibatches=100000000",
    "lora.rank=10000000",
    "demos.episodes=1000000000",
    "sft.batch_size=100000000",
]
_CAPPED_SCRIPT = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
from vla_rl.cli import main
outcomes = []
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        outcomes.append((main(arguments), printed.getvalue()))
print(json.dumps(outcomes))
"""


def run_capped(command_lines, gib, folder):
    """Run the commands in one process with so much address space. Return the status and the output of each."""
    command = [sys.executable, "-c", _CAPPED_SCRIPT, str(gib * 2**30)]
    result = subprocess.run(command, input=json.dumps(command_lines), capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def numeric_keys():
    """Return the field of each key that takes a number, or a list of them, with the type of those."""
    keys = {}
    for section, section_field in Config.model_fields.items():
        model = section_field.annotation
        if section == "format":
            continue
        extension_fields = model.built_in_fields() if issubclass(model, OpenSection) else {}
        for key, field in (model.model_fields | extension_fields).items():
            types = leaf_types(field.annotation)
            if {int, float} & types and str not in types:
                keys[f"{section}.{key}"] = (field, float if float in types else int)
    return keys


def leaf_types(annotation):
    arguments = get_args(annotation)
    if not arguments:
        return {annotation} if isinstance(annotation, type) else set()
    return set().union(*map(leaf_types, arguments))


def own_limit(field):
    """Return the largest whole number that a field's own constraints allow, or None."""
    for constraint in field.metadata:
        if hasattr(constraint, "le"):
            return constraint.le
        if hasattr(constraint, "lt"):
            return constraint.lt - 1
    return None


@pytest.mark.parametrize(
    "text", ["nan", "inf", "-inf", "1e999", "1" + "0" * 19, "-1" + "0" * 19, "9" * 5000], ids=range(7)
)
def test_no_number_is_without_bound(text):
    keys = numeric_keys()
    assert {"learner.lr", "policy.flow_steps", "env.port", "policy.delta_columns"} <= keys.keys()
    for key, (field, _) in keys.items():
        value = f"[{text}]" if "tuple" in str(field.annotation) else text
        with pytest.raises(UserError, match=re.escape(key)):
            load_config(None, [f"{key}={value}"])


def test_every_count_that_sizes_work_has_a_limit_of_its_own():
    """A new whole-number key needs `le=`, or else a place in this list of those that cost nothing."""
    cost_nothing = {
        "run": ["iterations", "save_every", "keep_saves", "keep_every", "patience"],
        "policy": ["delta_columns"],
        "env": ["gripper_columns", "base_tasks", "levels"],
        "rollout": ["top_k"],
        "algo": ["critic_warmup"],
        "learner": ["warmup_steps"],
        "faults": ["simulator_restarts", "rank_restarts"],
        "log": ["profile"],
        "eval": ["every", "top_k", "videos"],
        "sft": ["validate_every", "log_every", "save_every"],
        "offline": ["save_every"],
    }
    unlimited = {key for key, (field, kind) in numeric_keys().items() if kind is int and own_limit(field) is None}
    assert unlimited == {f"{section}.{key}" for section, keys in cost_nothing.items() for key in keys}


def test_evaluating_and_collecting_count_the_tasks(checkpoints, cli, tmp_path):
    sizes = {"env__tasks": "0,1", "eval__episodes": 600_000, "demos__episodes": 600_000}
    for command in (["eval", checkpoints / "compact"], ["collect"]):
        assert "is 1,200,000 episodes" in cli(*command, "--out", tmp_path / "out", status=2, **sizes)


def test_the_arguments_of_environments_have_limits():
    for name, value in [("num_envs", 10**9), ("num_envs", 2.5), ("workers", 10**6), ("workers", 0)]:
        with pytest.raises(UserError, match=f"{name} is {value}"):
            make_vector_env("tabletop", **{name: value})
    with make_env("tabletop", cameras=[]) as env, pytest.raises(UserError, match="above its limit"):
        env.reset(options={"settle_steps": 10**9})


def test_the_manual_states_each_counts_limit():
    rows = [line.split("|") for line in PAGE.read_text().splitlines() if line.startswith("| `")]
    stated = {key: row[2].strip() for row in rows for key in re.findall(r"`([\w.]+)`", row[1])}
    for key, (field, kind) in numeric_keys().items():
        if kind is int and own_limit(field) is not None:
            assert stated.get(key) == f"{own_limit(field):,}", key


def test_a_limit_itself_is_accepted_and_so_are_large_numbers_that_cost_nothing():
    never = ["run.iterations=999999999", "run.save_every=1000000000", "learner.max_grad_norm=1e12"]
    config = load_config(None, ["lora.rank=4096", "eval.episodes=1000", "eval.seeds=1000", *never])
    assert (config.lora.rank, config.run.iterations, config.learner.max_grad_norm) == (4096, 999_999_999, 1e12)
    with pytest.raises(UserError, match=r"lora.rank is '4097', above its limit of 4,096"):
        load_config(None, ["lora.rank=4097"])


def test_every_command_refuses_at_once_under_a_cap_on_memory(tmp_path):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    (tmp_path / "bomb.yaml").write_text(bomb)
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(2**36)
    causes = {word: f"{word.partition('=')[0]} is .*, above its limit" for word in TOO_LARGE}
    causes |= {"bomb.yaml": "aliases", "huge.yaml": "larger than 1 MiB", "learner.lr=nan": "finite"}

    cases = [([*command, word], cause) for command in COMMANDS.values() for word, cause in causes.items()]
    outcomes = run_capped([arguments for arguments, _ in cases], gib=1, folder=tmp_path)
    for (arguments, cause), (status, printed) in zip(cases, outcomes, strict=True):
        assert status == 2 and re.search(cause, printed), (arguments, printed)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bomb.yaml", "huge.yaml"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.episodes=2000 eval.seeds=1000", r"episodes \(2,000\) x seeds \(1,000\) is 2,000,000 episodes"),
        ("env.workers=512 env.episodes_per_worker=256", "131,072 episodes at once"),
        ("eval.episodes=1000 eval.seeds=1000", r"x the tasks \(2\) is 2,000,000 episodes"),
        ("eval.episodes=1000 env.max_steps=1000000", "2,000,000,000 steps, above the limit of 1,000,000,000"),
        ("demos.episodes=600000", "demos.episodes .* is 1,200,000 episodes"),
        ("rollout.episodes=1000 rollout.max_steps=200000", "200,000,000 steps in an iteration"),
        ("algo.name=grpo algo.refills=99 rollout.max_steps=10000", "128,000,000 steps in an iteration"),
        ("rollout.keep_iterations=100 rollout.max_steps=100000", "1,280,000,000 steps in the buffer"),
    ],
)
def test_products_have_limits(overrides, message):
    with pytest.raises(UserError, match=message):
        check_job_size(load_config(None, ["env.tasks=0,1", *overrides.split()]), find_suite("tabletop"))


@pytest.mark.parametrize("name", shipped_recipes())
def test_ten_times_a_shipped_recipe_is_within_the_limits(name):
    config = load_config(name)
    larger = [f"rollout.episodes={10 * config.rollout.episodes}", f"eval.episodes={10 * config.eval.episodes}"]
    larger += ["env.tasks=all", "env.max_steps=1000"]
    check_job_size(load_config(name, larger), find_suite("tabletop"))


def test_more_processes_than_could_start_are_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * 2**30))
    check_resources(ClusterSettings.from_config(load_config(None, ["run.device=cpu", "learner.ranks=8"])))
    with pytest.raises(UserError, match=r"384 processes need at least .* Lower env.workers, learner.ranks"):
        check_resources(ClusterSettings.from_config(load_config(None, ["run.device=cpu", "learner.ranks=128"])))


@pytest.mark.slow
def test_a_run_that_is_too_large_for_the_limits_or_for_memory_gets_a_short_message(checkpoints, tmp_path):
    run = [f"policy.path={checkpoints / 'compact'}", "run.device=cpu", "env.workers=1", "eval.videos=0"]
    too_many_steps = [*run, "rollout.episodes=100000", "rollout.max_steps=100000"]
    too_many_frames = [*run, "eval.episodes=1", "rollout.episodes=1000", "rollout.max_steps=100000"]
    command_lines = [["train", *too_many_steps], ["doctor", *too_many_steps], ["train", *too_many_frames]]
    trained, examined, exhausted = run_capped(command_lines, gib=8, folder=tmp_path)
    for status, printed in (trained, examined):
        assert status == 2 and "10,000,000,000 steps in an iteration" in printed, printed
    assert exhausted[0] == 1 and "Lower the batch sizes, the episodes or the step limit" in exhausted[1]
