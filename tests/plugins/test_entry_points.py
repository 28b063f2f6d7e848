"""Another package adds a robot, a pool, a family and an algorithm, and this one knows nothing of them."""

import pytest
import torch

import vla_rl
from tests.support import read_json
from vla_rl import api
from vla_rl.checkpoint.state import read_state
from vla_rl.config.recipes import load_config
from vla_rl.policies.registry import families, from_scratch_family
from vla_rl.sim.registry import episode_options, find_suite, suite_names

SHORT = {
    "run__iterations": 2,
    "env__workers": 1,
    "env__tolerance": 0.3,
    "demos__episodes": 4,
    "sft__steps": 20,
    "rollout__episodes": 16,
    "eval__episodes": 4,
    "eval__videos": 1,
}
QUICKSTART_ON_TWO_ARMS = ["quickstart", "env.suite=two_arms", "env.tasks=all"]


def trained_weights(run):
    return read_state(run / "latest/state")


def test_nothing_of_the_example_is_built_in(cli):
    assert "two_arms" not in suite_names()
    assert "flow_mlp" not in families()
    assert "there is no 'filtered_bc'" in cli("config", algo__name="filtered_bc", status=2)
    assert "unknown key 'env.tolerance'" in cli("config", env__tolerance=0.1, status=2)


def test_all_four_seams_train_together(installed, cli, tmp_path):
    run = tmp_path / "run"
    cli("train", installed, run__dir=run, **SHORT)

    assert all(line["elites"] > 0 and line["grad_norm"] > 0 for line in api.metrics(run))
    assert (run / "eval/after" / read_json(run / "eval/after/results.json")["videos"][0]["file"]).exists()

    # The checkpoint is recognised by its files, and remembers its family's own key.
    merged = vla_rl.load_policy(run / "latest/merged")
    assert (merged.family, merged.steps, merged.action_size) == ("flow_mlp", 4, 6)
    assert not torch.equal(merged.head.weight, vla_rl.load_policy(run / "base").head.weight)

    # The package's own pool plays the same episodes as the workers. Its videos are made of stored frames.
    pooled_run = tmp_path / "pooled"
    cli("train", installed, run__dir=pooled_run, policy__path=run / "base", env__suite="two_arms_in_process", **SHORT)
    torch.testing.assert_close(trained_weights(pooled_run), trained_weights(run), rtol=0, atol=0)
    (video,) = read_json(pooled_run / "eval/after/results.json")["videos"]
    assert (pooled_run / "eval/after" / video["file"]).exists()


def test_a_built_in_algorithm_trains_the_installed_family_and_robot(installed, cli, tmp_path):
    recipe = tmp_path / "ppo.yaml"
    recipe.write_text(installed.read_text().replace("name: filtered_bc\n  elites: 1", "name: ppo"))
    cli("train", recipe, run__dir=tmp_path / "run", algo__critic_warmup=1, **SHORT | {"eval__videos": 0})
    last_line = api.metrics(tmp_path / "run")[-1]
    assert last_line["optimizer_steps"] > 0
    assert last_line["first_ratio_error"] < 1e-3


@pytest.mark.slow
def test_the_example_learns(installed, cli, tmp_path):
    run = tmp_path / "run"
    assert "Ready to train" in cli("doctor", installed, run__dir=run)
    cli("train", installed, run__dir=run)
    before = read_json(run / "eval/before/results.json")
    after = read_json(run / "eval/after/results.json")
    assert after["interval"][0] > before["interval"][1]


def test_the_installed_robot_is_a_gymnasium_environment(installed):
    with vla_rl.make_env("two_arms", cameras=["front"], image_size=16) as env:
        observation, _ = env.reset(seed=0)
        assert observation in env.observation_space
        assert observation["state"].shape == (12,)
        assert env.action_space.high.tolist() == pytest.approx([0.1] * 6)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.tolerance=-1", "env.tolerance is '-1'"),
        ("env.tolerence=1", "Did you mean 'tolerance'"),
        ("policy.denoising_steps=1", "policy.denoising_steps is '1'"),
        ("policy.flow_steps=3", "policy.flow_steps does not apply to a new flow_mlp policy"),
        ("algo.elites=0", "algo.elites is '0'"),
        ("algo.name=grpo", "algo.elites does not apply to grpo"),
        ("policy.family=compact", "policy.denoising_steps does not apply to a new compact policy"),
        ("env.suite=two_arms_in_process", "has no scripted expert"),
    ],
)
def test_each_owner_checks_its_own_keys(installed, cli, tmp_path, setting, message):
    assert message in cli("train", installed, setting, run__dir=tmp_path / "run", status=2)
    assert not (tmp_path / "run").exists()


def test_a_camera_that_the_robot_lacks_is_refused(installed, cli, tmp_path):
    printed = cli("train", *QUICKSTART_ON_TWO_ARMS, compact__cameras="[scene]", run__dir=tmp_path / "run", status=2)
    assert "There is no camera 'scene'. Choose from: overhead, front" in printed


def test_an_evaluation_is_not_reused_under_other_options_of_the_simulator(installed, cli, tmp_path):
    cli("train", installed, run__dir=tmp_path / "run", **SHORT | {"run__iterations": 1, "eval__videos": 0})
    evaluate = ("eval", tmp_path / "run/base", installed, "eval.episodes=4", "eval.videos=0", "env.workers=1")
    before = tmp_path / "run/eval/before"
    assert read_json(before / "results.json")["suites"][0]["settings"]["env"] == {"tolerance": 0.3}
    cli(*evaluate, "--out", tmp_path / "strict", env__tolerance=0.01)
    assert "with other env.tolerance (" in cli(*evaluate, "--out", tmp_path / "strict", env__tolerance=0.02, status=2)
    assert "differ in the env" in cli("compare", before, tmp_path / "strict", "--out", tmp_path / "out", status=2)


@pytest.mark.parametrize(
    ("suite", "tolerance", "expected"),
    [("two_arms", 0.2, {"tolerance": 0.2}), ("two_arms", 0.1, {}), ("tabletop", 0.2, {})],
)
def test_only_options_that_have_an_effect_are_recorded(installed, suite, tolerance, expected):
    config = load_config(None, {"env.tolerance": tolerance, "env.stepping": "stock"})
    assert episode_options(suite, config.env) == expected


def test_a_comparison_replays_only_under_the_recorded_options(installed, cli, tmp_path):
    cli("train", installed, run__dir=tmp_path / "run", run__iterations=3, eval__episodes=100, eval__videos=0)
    compare = ("compare", tmp_path / "run/eval/before", tmp_path / "run/eval/after", "eval.videos=1")
    assert "evaluated with env.tolerance=0.08" in cli(*compare, "--out", tmp_path / "default")
    cli(*compare, "--out", tmp_path / "same", env__tolerance=0.08)
    assert len(list(tmp_path.glob("same/videos/*.mp4"))) == 1


def test_a_simulator_that_draws_without_opengl_needs_none(installed, cli, tmp_path, monkeypatch):
    def no_renderer():
        raise vla_rl.UserError("No renderer was found.")

    for module in ("sim.rendering.opengl", "doctor.preflight"):
        monkeypatch.setattr(f"vla_rl.{module}.choose_backend", no_renderer)
    assert "rendered by two_arms" in cli("doctor", installed, run__dir=tmp_path, **SHORT)
    assert "No renderer" in cli("train", "quickstart", run__dir=tmp_path, status=2)


def test_another_family_does_not_become_the_default_by_its_name(installed, monkeypatch):
    known = families()
    monkeypatch.setattr("vla_rl.policies.registry.families", lambda: {"a_flow_mlp": known["flow_mlp"]} | known)
    assert from_scratch_family(load_config("quickstart").policy).name == "compact"


def test_another_simulators_key_gets_a_warning(installed):
    config = load_config("quickstart", ["env.tolerance=0.2"])
    with pytest.warns(UserWarning, match="env.tolerance has no effect on tabletop"):
        find_suite("tabletop", config.env)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("no_such_module:Backend", "cannot be imported"),
        ("pathlib:Path", "should name a subclass"),
        ("vla_rl.sim.backend:SimulatorBackend", "lacks the methods load"),
    ],
)
def test_a_broken_entry_point_stops_nothing_else(tmp_path, monkeypatch, target, message):
    metadata = tmp_path / "broken-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vla_rl.simulators]\nbroken = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match=f"'broken' in vla_rl.simulators .* {message}"):
        assert find_suite("tabletop").name == "tabletop"
