"""`env.renderer` and `eval.renderer` through the commands: what is used, what is recorded, and what is compared."""

import pytest

from tests.support import read_json
from vla_rl import UserError

SHORT = {"eval__episodes": 2, "eval__videos": 0, "env__workers": 1}


def recorded_env(evaluation):
    return read_json(evaluation / "results.json")["suites"][0]["settings"].get("env")


@pytest.fixture
def no_opengl(monkeypatch):
    """A machine whose MUJOCO_GL names a library that is not there."""

    def no_backend():
        raise UserError("No renderer was found.")

    for module in ("sim.rendering.opengl", "doctor.preflight", "evaluation.comparison_videos"):
        monkeypatch.setattr(f"vla_rl.{module}.choose_backend", no_backend)
    monkeypatch.setenv("MUJOCO_GL", "missing")


def test_results_record_the_renderer_and_a_comparison_names_it(cli, quickstart, tmp_path):
    model = quickstart / "latest/merged"
    assert "Renderer: cpu" in cli("eval", model, "--out", tmp_path / "cpu", env__renderer="cpu", **SHORT)
    cli("eval", model, "--out", tmp_path / "opengl", env__renderer="cpu", eval__renderer="opengl", **SHORT)
    assert recorded_env(tmp_path / "cpu") == {"renderer": "cpu"}
    assert recorded_env(tmp_path / "opengl") is None
    assert "env.renderer=cpu" in (tmp_path / "cpu/report.html").read_text()
    assert "env.renderer" not in (tmp_path / "opengl/report.html").read_text()

    with pytest.warns(UserWarning, match=r"The sides differ in env\.renderer: cpu and opengl"):
        cli("compare", tmp_path / "cpu", tmp_path / "opengl", "--out", tmp_path / "comparison")
    refusal = cli("eval", model, "--out", tmp_path / "cpu", status=2, **SHORT)
    assert "other env.renderer (cpu before, unset now)" in refusal


@pytest.mark.slow
def test_a_run_trains_with_one_renderer_and_evaluates_with_another(cli, quickstart, tmp_path, recwarn):
    run = {"policy__path": quickstart / "base", "run__dir": tmp_path, "run__iterations": 1, "rollout__episodes": 6}
    cli("train", "quickstart", env__renderer="cpu", eval__renderer="opengl", **run, **SHORT)
    assert not [warning for warning in recwarn if "trained with" in str(warning.message)]
    assert recorded_env(tmp_path / "eval/after") is None
    assert "env.renderer was cpu" in cli("train", "quickstart", status=2, **run, **SHORT)


def test_a_run_needs_opengl_only_if_it_or_its_evaluations_use_it(cli, quickstart, tmp_path, no_opengl):
    run = {"policy__path": quickstart / "base", "run__dir": tmp_path, "run__iterations": 1, "rollout__episodes": 6}
    settings = run | SHORT | {"env__renderer": "cpu", "eval__videos": 1}
    assert "No renderer" in cli("train", "quickstart", eval__renderer="opengl", status=2, **settings)
    cli("train", "quickstart", **settings)
    assert recorded_env(tmp_path / "eval/after") == {"renderer": "cpu"}
    assert read_json(tmp_path / "eval/after/results.json")["videos"]


def test_a_comparison_without_opengl_films_with_the_recorded_renderer(cli, quickstart, tmp_path, no_opengl):
    for name in ("base", "latest/merged"):
        cli("eval", quickstart / name, "--out", tmp_path / name, env__renderer="cpu", **SHORT | {"eval__episodes": 10})
    cli("compare", tmp_path / "base", tmp_path / "latest/merged", "--out", tmp_path / "cpu", eval__videos=1)
    assert list((tmp_path / "cpu").rglob("*.mp4"))

    printed = cli("compare", quickstart / "eval/before", quickstart / "eval/after", "--out", tmp_path / "opengl")
    assert "No videos: No renderer" in printed
