import av
import numpy as np
import pytest

from tests.support import read_json
from vla_rl import UserError
from vla_rl.config.recipes import load_config
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.evaluation.statistics import wilson_interval
from vla_rl.files import shipped
from vla_rl.sim.suites import find_suite


@pytest.mark.parametrize(("successes", "episodes"), [(0, 10), (7, 50), (200, 200), (1, 1)])
def test_the_interval_is_scipys(successes, episodes):
    expected = pytest.importorskip("scipy.stats").binomtest(successes, episodes).proportion_ci(method="wilson")
    assert wilson_interval(successes, episodes) == pytest.approx(tuple(expected))


def test_liberos_protocols(libero_assets):
    def third(*overrides):
        name, episodes = evaluation_episodes(load_config(None, overrides), find_suite("libero_long"), [4])
        return name, *(
            getattr(episodes[2], key) for key in ("init_state", "seed", "reset_index", "max_steps", "settle_steps")
        )

    assert third() == ("openvla", 2, 0, 2, 520, 10)
    assert third("eval.protocol=openpi") == ("openpi", 2, 7, 2, 520, 10)
    assert third("eval.protocol=simplevla") == ("simplevla", 2, 0, 0, 512, 10)
    for override, message in [
        ("eval.episodes=51", "has 50 evaluation states"),
        ("eval.protocol=tabletop", "choose from"),
    ]:
        with pytest.raises(UserError, match=message):
            third(override)


def test_results_and_videos(quickstart, cli, tmp_path):
    printed = cli(
        "eval", quickstart / "base", "quickstart", "--out", tmp_path / "out", eval__episodes=10, env__workers=3
    )
    results = read_json(tmp_path / "out/results.json")
    assert (
        0 < results["successes"] == sum(record["success"] for record in results["records"]) < results["episodes"] == 30
    )
    assert f"{results['successes']} of 30" in printed
    assert (results["format"], results["protocol"], results["versions"]["mujoco"]) == (1, "tabletop", "3.3.7")
    assert [video["success"] for video in results["videos"]] == [False, True, False, True]
    for video in results["videos"]:
        task, start = int(video["file"].split("/")[1][:2]), int(video["file"].split("_")[-2])
        with av.open(tmp_path / "out" / video["file"]) as container:
            assert container.streams.video[0].codec_context.name == "h264"
            frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
        assert len(frames) == results["records"][10 * task + start]["steps"] + 10
        assert np.abs(frames[0] - frames[-1]).max() > 50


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
    assert [path.name[:8] for path in (tmp_path / "out/videos").iterdir()] == ["00__x_y_"]
