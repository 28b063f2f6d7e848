"""`vla-rl report`, on runs whose figures are made up, so that the right tables are known."""

import csv
import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support import edit_json, read_json
from vla_rl.checkpoint.metrics_file import write_metrics
from vla_rl.config.recipes import RUN_HEADER, as_yaml, load_config
from vla_rl.evaluation.statistics import summarize
from vla_rl.study.grouping import group_runs
from vla_rl.study.runs import find_runs
from vla_rl.study.statistics import RATE_BOUNDS, mean_curve

T_2_DEGREES = 4.302653  # of a two-sided 95% interval
AWKWARD = "=SUM(A1) $x^2$ <script>alert(1)</script> \\input{a} 100% & #_~ [b]\x1b"


@pytest.fixture
def make_run(quickstart, tmp_path):
    template = read_json(quickstart / "eval/before/results.json")

    def make(name, before, after, settings, steps=100):
        """`before` and `after` are successes in 100 episodes. Without `after`, the run has done 2 of 4 iterations."""
        run = tmp_path / "runs" / name
        run.mkdir(parents=True)
        (run / "config.yaml").write_text(RUN_HEADER + as_yaml(load_config(None, {"run.iterations": 4} | settings)))
        line = {"format": 1, "episodes": 10, "env_steps": steps, "collect_seconds": 900, "validation_seconds": 50}
        iterations = range(1, 3 if after is None else 5)
        write_metrics(run, [line | {"iteration": number, "success_rate": number / 10} for number in iterations])
        for stage, successes in {"before": before, "after": after}.items():
            if successes is not None:
                outcomes = [index < successes for index in range(100)]
                records = [template["records"][0] | {"success": outcome} for outcome in outcomes]
                (run / "eval" / stage).mkdir(parents=True)
                results = template | summarize(outcomes) | {"records": records}
                (run / "eval" / stage / "results.json").write_text(json.dumps(results))
        return run

    return make


def summary(folder):
    with (folder / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_is_a_setting_over_its_finished_seeds(make_run, cli, tmp_path):
    for seed, (before, after) in enumerate([(10, 50), (30, 60), (20, 70), (20, None)]):
        make_run(f"a{seed}", before, after, {"run.seed": seed, "learner.lr": 1e-3, "run.save_every": 1 + seed})
    make_run("b", 10, 40, {"learner.lr": 2e-4})
    printed = cli("report", tmp_path / "runs", tmp_path / "runs/b", "--out", tmp_path / "out")

    single, several = summary(tmp_path / "out")
    assert (single["setting"], single["seeds"], single["interval_over"]) == ("learner.lr=0.0002", "1", "episodes")
    assert [float(single[key]) for key in ("success_low", "success_high")] == pytest.approx([0.3094, 0.498], abs=1e-4)
    half_width = T_2_DEGREES * 0.1 / 3**0.5
    expected = {"seeds": 3, "unfinished": 1, "success_rate": 0.6, "success_low": 0.6 - half_width, "success_std": 0.1}
    expected |= {"success_before": 0.2, "gain": 0.4, "gain_high": 0.4 + half_width, "env_steps": 400, "hours": 1}
    assert {key: float(several[key]) for key in expected} == pytest.approx(expected, abs=1e-5)
    assert "Not finished, and so left out of the table: a3" in printed
    assert "0.001 & 3 & 20.0 & 60.0 & 35.2 to 84.8 & +40.0 & 400 & 1 \\\\" in (tmp_path / "out/summary.tex").read_text()
    names = {f"success_rate_by_{axis}.{kind}" for axis in ("iterations", "steps", "hours") for kind in ("svg", "pdf")}
    assert {path.name for path in (tmp_path / "out/figures").iterdir()} == names


def test_a_label_takes_the_place_of_a_groups_settings(make_run, cli, tmp_path):
    runs = [make_run(f"a{seed}", 10, 50, {"run.seed": seed}) for seed in range(2)]
    make_run("b", 10, 40, {"learner.lr": 0.5, "algo.gamma": 0.5})
    command = ["report", tmp_path / "runs", "--out", tmp_path / "out"]
    cli(*command, "--label", runs[1], "Ours & co")
    assert r"Ours \& co & 2 & 10.0" in (tmp_path / "out/summary.tex").read_text()
    assert "Ours &amp; co" in (tmp_path / "out/figures/success_rate_by_steps.svg").read_text()
    assert "holds runs of 2" in cli(*command, "--label", tmp_path / "runs", "All", status=2)
    assert "of the same group" in cli(*command, "--label", runs[0], "A", "--label", runs[1], "B", status=2)


def test_seeds_that_agree_still_have_an_interval(make_run, cli, tmp_path):
    for seed in range(2):
        make_run(f"a{seed}", 10, 50, {"run.seed": seed})
    cli("report", tmp_path / "runs", "--out", tmp_path / "out")
    assert float(summary(tmp_path / "out")[0]["success_low"]) == pytest.approx(0.4314, abs=1e-4)  # of 100 in 200
    assert float(summary(tmp_path / "out")[0]["gain_low"]) == pytest.approx(0.3314, abs=1e-4)


def test_the_evaluation_of_an_earlier_end_is_not_the_runs(make_run, tmp_path):
    run = make_run("extended", 10, 50, {})
    edit_json(run / "eval/after/results.json", checkpoint=str(run / "saves/000002/merged"))
    assert find_runs([run])[0].after is None


def test_curves_meet_at_equal_steps_and_not_at_equal_iterations(make_run, tmp_path):
    make_run("slow", 0, 1, {"run.seed": 0}, steps=200)
    make_run("fast", 0, 1, {"run.seed": 1}, steps=100)
    (group,) = group_runs(find_runs([tmp_path / "runs"])).groups
    places, band = mean_curve(group, "success_rate", "steps", RATE_BOUNDS)
    assert places.tolist() == [200, 300, 400]
    np.testing.assert_allclose(band.mean, [(0.1 + 0.2) / 2, (0.15 + 0.3) / 2, (0.2 + 0.4) / 2])


def test_a_repeated_seed_is_not_pooled_and_a_setting_can_be_ignored(make_run, tmp_path):
    for name, seed in [("a", 0), ("copy", 0), ("b", 1)]:
        make_run(name, 0, 1, {"run.seed": seed, "policy.path": f"base{seed}"})
    runs = find_runs([tmp_path / "runs"])
    assert [len(group.runs) for group in group_runs(runs).groups] == [1, 1, 1]
    assert [len(group.runs) for group in group_runs(runs, ignored_keys=["policy.path"]).groups] == [2, 1]


@pytest.fixture
def awkward_report(make_run, cli, tmp_path):
    make_run("<b>&", 1, 2, {"demos.instruction": AWKWARD})
    make_run("plain", 1, 2, {"demos.instruction": "_x"})
    cli("report", tmp_path / "runs", "--out", tmp_path / "out")
    return tmp_path / "out"


def test_users_text_stays_text(awkward_report):
    assert summary(awkward_report)[0]["demos.instruction"] == f"'{AWKWARD}"
    page = (awkward_report / "report.html").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert r"\textbackslash{}input\{a\} 100\% \& \#\_" in (awkward_report / "summary.tex").read_text()
    figure = ElementTree.parse(awkward_report / "figures/success_rate_by_steps.svg")
    assert "$x^2$" in "".join(figure.getroot().itertext())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_takes_the_table_and_a_figure(awkward_report):
    body = r"\input{summary.tex} \includegraphics{figures/success_rate_by_steps.pdf}"
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (awkward_report / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], cwd=awkward_report, check=True)


def test_it_replaces_its_own_report_and_nothing_else(make_run, cli, tmp_path):
    run, out = make_run("a", 1, 2, {}), tmp_path / "out"
    cli("report", run, "--out", out, "--metric", "env_steps")
    (out / "figures/mine.pdf").write_text("mine")
    cli("report", run, "--out", out)
    assert {path.name for path in (out / "figures").iterdir() if "success" not in path.name} == {"mine.pdf"}

    assert "not empty" in cli("report", run, "--out", run, status=2)
    assert "Did you mean 'env_steps'" in cli("report", run, "--out", out, "--metric", "env_step", status=2)
    assert "is not a run" in cli("report", out, "--out", tmp_path / "other", status=2)
    assert not (tmp_path / "other").exists()
