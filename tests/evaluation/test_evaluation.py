import re

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import edit_json, read_json, tiny
from tests.support.quiz import UnstableQuizSuite
from vla_rl import make_env
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import paired, wilson_interval
from vla_rl.files import shipped
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.openpi.family import Pi0, Pi05
from vla_rl.sim.protocol import EvalProtocol
from vla_rl.sim.registry import find_suite


@pytest.mark.parametrize(("successes", "episodes"), [(0, 10), (7, 50), (200, 200), (1, 1)])
def test_the_interval_is_scipys(successes, episodes):
    expected = pytest.importorskip("scipy.stats").binomtest(successes, episodes).proportion_ci(method="wilson")
    assert wilson_interval(successes, episodes) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("kind", "named", "expected"),
    [
        ("openvla", None, ("openvla", 0, 2, 520, 10, 0, {"eval_transform": True})),
        ("pi05", None, ("openpi", 7, 2, 520, 10, 0, {"chunk": 5})),
        ("oft-l1", "openpi", ("openpi", 7, 2, 520, 10, 0, {"eval_transform": False})),
        ("oft-tokens", "simplevla", ("simplevla", 0, 0, 512, 10, 0, {"eval_transform": True})),
        ("oft-tokens", "rlinf", ("rlinf", 0, 0, 520, 15, 1.6, {"eval_transform": False})),
        ("pi0", "rlinf", ("rlinf", 0, 0, 520, 15, 0, {"chunk": 5})),
    ],
)
def test_liberos_protocols(checkpoints, libero_assets, kind, named, expected):
    folder, options = tiny.KINDS[kind]
    overrides = [f"policy.{key}={options[key]}" for key in ("family", "preset") if key in options]
    overrides += [f"eval.protocol={named or 'null'}", *(["policy.horizon=10"] if kind.startswith("pi") else [])]
    evaluation = Evaluation(
        EvalSettings.from_config(load_config(None, overrides)),
        find_suite("libero_long"),
        Checkpoint.find(checkpoints / folder),
    )
    third, settings = evaluation.episodes[2], evaluation._settings()
    found = (
        settings["protocol"],
        third.seed,
        third.reset_index,
        third.max_steps,
        third.settle_steps,
        settings["temperature"],
    )
    assert (*found, {key: settings["policy"][key] for key in expected[-1]}) == expected
    assert third.settle_opens_gripper == ((kind, named) != ("oft-tokens", "rlinf"))
    assert (third.init_state, len(evaluation.episodes)) == (2, 500)


@pytest.mark.parametrize(("family", "steps"), [(Pi0, 240), (Pi05, 280)])
def test_rlinfs_step_limit_on_libero_object(family, steps):
    assert family().adapt_protocol(EvalProtocol("rlinf"), "libero_object", None).max_steps == steps


def test_settings_that_a_suite_cannot_meet(checkpoints, libero_assets, cli, tmp_path):
    command = ("eval", checkpoints / "l1", "--out", tmp_path / "out", "env.suite=libero_10")
    assert "has 50 evaluation states" in cli(*command, eval__episodes=51, status=2)
    assert "choose from: openvla, openpi" in cli(*command, eval__protocol="standard", status=2)
    assert not (tmp_path / "out").exists()


def read_frames(path):
    """Return a video's frames as signed integers, so that they can be subtracted."""
    with av.open(path) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def test_results_videos_and_the_models_view(quickstart, cli, tmp_path):
    printed = cli("eval", quickstart / "base", "quickstart", "--out", tmp_path, eval__episodes=4, eval__videos=12)
    results = read_json(tmp_path / "results.json")
    assert (
        0 < results["successes"] == sum(record["success"] for record in results["records"]) < results["episodes"] == 12
    )
    assert f"{results['successes']} of 12" in printed
    assert f"Videos: {tmp_path / 'videos'}" in printed
    assert (results["format"], results["protocol"], results["versions"]["mujoco"]) == (5, "standard", "3.3.7")
    assert [video["success"] for video in results["videos"]] == sorted(
        record["success"] for record in results["records"]
    )
    for video in results["videos"]:
        parts, frames = video["file"].split("_"), read_frames(tmp_path / video["file"])
        assert len(frames) == results["records"][4 * int(parts[1]) + int(parts[-3])]["steps"] + 10
        assert np.abs(frames[0] - frames[-1]).max() > 50
    with make_env("tabletop", image_size=64) as env:
        seen = np.hstack(list(env.reset(options={"init_state": 0})[0]["images"].values()))
    assert np.array_equal(Image.open(tmp_path / "model_view.png"), seen)


def test_records_are_the_same_for_any_workers_and_after_an_interruption(quickstart, cli, tmp_path, monkeypatch):
    def evaluate(name, status=0, **more):
        settings = {"eval__episodes": 5, "eval__seeds": 2, "eval__temperature": 1, "eval__videos": 0} | more
        return cli("eval", quickstart / "base", "quickstart", "--out", tmp_path / name, status=status, **settings)

    append = EpisodeLog.append
    appended = []

    def append_until_interrupted(episode_log, trajectory, with_values):
        appended.append(trajectory.episode)
        if len(appended) == 12:
            with episode_log.path.open("a") as file:
                file.write('{"episode": {"ta')
            raise KeyboardInterrupt
        append(episode_log, trajectory, with_values)

    for workers in (1, 2, 3):
        evaluate(str(workers), env__workers=workers)
    monkeypatch.setattr(EpisodeLog, "append", append_until_interrupted)
    assert "The same command continues" in evaluate("cut", status=130)
    assert "other temperature (1.0 before, 0.0 now)" in evaluate("cut", status=2, eval__temperature=0)
    evaluate("cut")
    assert len(appended) == 31  # only the episode that was being written ran twice
    first, *others = (read_json(tmp_path / name / "results.json")["records"] for name in ("1", "2", "3", "cut"))
    assert others == [first] * 3
    assert any(a["steps"] != b["steps"] for a, b in zip(first[::2], first[1::2], strict=True))


def test_several_suites_in_one_call(quickstart, cli, tmp_path):
    scene = shipped("envs") / "tabletop/blocks.yaml"
    cli(
        "eval",
        quickstart / "base",
        "--out",
        tmp_path,
        env__suite=f"tabletop,{scene}",
        env__tasks="0,1",
        eval__episodes=3,
        eval__videos=1,
    )
    results = read_json(tmp_path / "results.json")
    assert [(suite["suite"], suite["episodes"]) for suite in results["suites"]] == [("tabletop", 6), (str(scene), 6)]
    assert (results["episodes"], len(results["records"]), len(results["tasks"])) == (12, 12, 4)
    links = re.findall(r'src="([^"]+)"', (tmp_path / "report.html").read_text())
    assert [(tmp_path / link).is_file() for link in links] == [True] * 4


def test_a_fault_is_not_the_policys_failure(checkpoints, tmp_path):
    config = load_config(None, ["eval.episodes=5", "eval.videos=0"])
    checkpoint = Checkpoint.find(checkpoints / "compact")
    results = Evaluation(EvalSettings.from_config(config), UnstableQuizSuite(), checkpoint).run(tmp_path, Silent())
    assert [record["init_state"] for record in results["records"]] == [0, 2, 4] * 2
    assert (results["episodes"], len(results["faults"])) == (6, 4)


@pytest.mark.parametrize(("gained", "lost"), [(12, 3), (0, 0), (2, 9), (400, 350)])
def test_the_paired_test_is_mcnemars(gained, lost):
    pairs = [(False, True)] * gained + [(True, False)] * lost + [(True, True)] * 20
    once = paired([(start, *pair) for start, pair in enumerate(pairs)])
    expected = pytest.importorskip("scipy.stats").binomtest(gained, gained + lost).pvalue if gained + lost else 1
    assert (once["gained"], once["lost"], once["p_value"]) == (gained, lost, pytest.approx(expected))
    changes = np.diff(np.array(pairs, float))
    half_width = (
        1.959964 * changes.std(ddof=1) / len(pairs) ** 0.5 if gained + lost else 0.161125
    )  # Wilson's, of 0 in 20
    assert once["interval"][1] == pytest.approx(changes.mean() + half_width, abs=1e-6)
    repeated = paired([(start, *pair) for start, pair in enumerate(pairs)] * 4)  # adds no evidence
    assert (repeated["p_value"], *repeated["interval"]) == pytest.approx((once["p_value"], *once["interval"]))


def test_compare(quickstart, cli, tmp_path):
    before, after = quickstart / "eval/before", quickstart / "eval/after"
    cli("compare", before, after / "results.json", "--out", tmp_path / "out", eval__videos=2)
    found = read_json(tmp_path / "out/comparison.json")
    successes_before = read_json(before / "results.json")["successes"]
    successes_after = read_json(after / "results.json")["successes"]
    assert found["gained"] - found["lost"] == successes_after - successes_before
    assert (found["episodes"], sum(task["gained"] for task in found["tasks"])) == (120, found["gained"])
    assert found["p_value"] < 0.001
    assert [read_frames(tmp_path / "out" / video["file"]).shape[1:3] for video in found["videos"]] == [(320, 512)] * 2

    cli(
        "eval",
        quickstart / "base",
        "quickstart",
        "--out",
        tmp_path / "short",
        eval__episodes=1,
        eval__videos=0,
        env__max_steps=9,
    )
    assert "differ in the step limit" in cli("compare", before, tmp_path / "short", "--out", tmp_path / "no", status=2)
    edit_json(tmp_path / "short/results.json", protocol="openpi")
    assert "differ in protocol" in cli("compare", before, tmp_path / "short", "--out", tmp_path / "no", status=2)
    assert f"final one is {after}" in cli("compare", before, quickstart, "--out", tmp_path / "no", status=2)


def test_a_users_text_stays_text(quickstart, cli, tmp_path):
    scene = (shipped("envs") / "tabletop/blocks.yaml").read_text()
    scene = scene.replace("pick up the red block", "<script>alert(1)</script>").replace("lift_red_block", "../../x y")
    (tmp_path / "scene.yaml").write_text(scene)
    with pytest.warns(match="never saw the words"):
        cli(
            "eval",
            quickstart / "base",
            "--out",
            tmp_path / "out",
            env__suite=tmp_path / "scene.yaml",
            env__tasks=0,
            eval__episodes=1,
        )
    page = (tmp_path / "out/report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert [path.name[:19] for path in (tmp_path / "out/videos").iterdir()] == ["scene_yaml_00__x_y_"]


@pytest.mark.parametrize(("protocols_own", "expected"), [(None, 10), (0, 0), (15, 15)])
def test_a_protocol_replaces_the_suites_settling_steps(libero_assets, protocols_own, expected):
    protocol = EvalProtocol("mine", settle_steps=protocols_own)
    episodes = evaluation_episodes(load_config(None).eval, find_suite("libero_goal"), [0], protocol)
    assert {episode.settle_steps for episode in episodes} == {expected}
