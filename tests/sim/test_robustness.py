"""LIBERO-Plus and LIBERO-PRO as suites: their lists, the choice of variants, their assets and their faults."""

import json
import re
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean, pvariance

import numpy as np
import pytest

from tests.support import read_json
from vla_rl import UserError, make_env
from vla_rl.config import schema
from vla_rl.config.schema import Env
from vla_rl.evaluation.results import build_results, merge_results
from vla_rl.evaluation.statistics import wilson_interval
from vla_rl.policies.loading import Checkpoint
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.libero.suite import stock_tasks
from vla_rl.sim.libero.variants.selection import sample_variants
from vla_rl.sim.protocol import Ending, Episode, Variant
from vla_rl.sim.registry import find_suite
from vla_rl.sim.task_selection import select_tasks

pytestmark = pytest.mark.usefixtures("robustness_benchmarks")

BOWL = "put_the_bowl_on_the_plate"
CAMERA = f"{BOWL}_view_30_15_100_0_0_initstate_0"
ROBOT = f"{BOWL}_view_0_0_100_0_0_initstate_405"
FOG = f"{BOWL}_view_0_0_100_0_0_initstate_0_noise_35"
LANGUAGE = f"{BOWL}_language_11_view_0_0_100_0_0_initstate_0"
LIGHT = f"{BOWL}_light_1"
DISTRACTORS = f"{BOWL}_add_1"
LEVELS = {CAMERA: 1, ROBOT: 2, FOG: 2, LANGUAGE: 1, LIGHT: None, DISTRACTORS: 5}


@pytest.fixture(scope="module")
def plus(robustness_benchmarks):
    return find_suite("libero_plus")


@pytest.fixture
def small_plus(robustness_benchmarks, tmp_path):
    """A copy in the repository's layout, with six variants and their levels. Running any of its code would fail."""
    source, _ = robustness_benchmarks
    root = tmp_path / "LIBERO-plus/libero/libero"
    files = [f"bddl_files/libero_goal/{name.partition('_view_')[0]}.bddl" for name in LEVELS]
    files += [
        f"init_files/libero_goal/{BOWL}.pruned_init",
        f"init_files/libero_newobj/libero_goal/{DISTRACTORS}.pruned_init",
    ]
    files += ["envs/problems/libero_tabletop_manipulation.py", "envs/arenas/style.py", "envs/objects/custom_objects.py"]
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        prefix = b"raise SystemExit('its code was run')\n" if file.endswith(".py") else b""
        (root / file).write_bytes(prefix + (source / file).read_bytes())
    listed = {suite: [] for suite in ("libero_spatial", "libero_object", "libero_10")}
    listed["libero_goal"] = [{"name": name, "difficulty_level": level} for name, level in LEVELS.items()]
    (root / "benchmark").mkdir()
    (root / "benchmark/task_classification.json").write_text(json.dumps(listed))
    return root


def chosen_names(name, **options):
    suite = find_suite(name, Env(**options))
    return [suite.tasks[task].name for task in select_tasks(suite, None)]


def test_plus_has_the_published_numbers_of_variants(plus):
    variants = [task.variant for task in plus.tasks]
    assert list(Counter(variant.suite for variant in variants).values()) == [2402, 2518, 2591, 2519]
    assert Counter(variant.kind for variant in variants) == {
        "camera": 1599,
        "robot": 1550,
        "noise": 1601,
        "language": 1537,
        "layout": 1525,
        "light": 1142,
        "background": 1076,
    }
    with pytest.warns(UserWarning, match=r"2,985 variants .* left out .* needs .*assets/scenes/.*assets.zip"):
        tasks = select_tasks(plus, None)
    assert len(tasks) == 7045
    assert plus.benchmark.unavailable == {"background": 1014, "layout": 829, "light": 1142}

    sharing = [task for task in tasks if variants[task].kind in ("camera", "robot", "noise", "language")]
    assert len({plus.scene_key(task) for task in sharing}) == 40
    scenes = [plus.scene_key(task) for task in tasks]
    assert sum(scene != previous for scene, previous in zip(scenes[1:], scenes, strict=False)) + 1 == len(set(scenes))


def test_plus_offers_both_prompts(plus):
    published = find_suite("libero_plus", Env(prompts="published"))
    pairs = [(task, other) for task, other in zip(plus.tasks, published.tasks, strict=True) if task != other]
    assert Counter(task.variant.kind == "language" for task, _ in pairs) == {False: 8493, True: 1}
    assert all(task.instruction == stock_tasks(task.variant.suite)[task.variant.task].instruction for task, _ in pairs)
    assert any(other.instruction.startswith("here are 20 variations") for _, other in pairs)


def test_pro_has_its_160_tasks_in_the_stock_order_with_the_stock_limits():
    suite = find_suite("libero_pro")
    assert select_tasks(suite, None) == list(range(160))
    for task in suite.tasks:
        stock = stock_tasks(task.variant.suite)[task.variant.task]
        assert (task.name.partition("/")[2], task.max_steps) == (stock.name, stock.max_steps)
        if task.variant.kind in ("object", "position"):
            assert task.instruction == stock.instruction
    names = chosen_names("libero_pro", base_suites="long", kinds="position", base_tasks=2)
    assert names == ["libero_10_swap/KITCHEN_SCENE3_turn_on_the_stove_and_put_the_moka_pot_on_it"]


@pytest.mark.slow
def test_every_new_object_of_pro_is_built_and_fits_its_states():
    from vla_rl.sim.libero.bddl import read_problem
    from vla_rl.sim.libero.variants.pro_objects import OBJECTS

    suite = find_suite("libero_pro", Env(kinds="object"))
    unbuilt = set(OBJECTS)
    with closing(suite.open((), 64)) as simulator:
        for task in select_tasks(suite, None):
            problem = read_problem(suite.bddl_files[task])
            types = {*problem.object_types, *problem.fixture_types}
            if types & unbuilt:
                assert simulator.start(Episode(task, 0, 9, init_state=49)).step(np.zeros(7)) is None
                unbuilt -= types
    assert not unbuilt


def test_variants_are_chosen_by_kind_and_level(small_plus):
    folder = str(small_plus.parents[1])
    assert chosen_names("libero_plus", plus_dir=folder, levels="2") == [ROBOT, FOG]
    assert chosen_names("libero_plus", plus_dir=folder, levels="1,2", kinds="noise,language") == [FOG, LANGUAGE]
    refusals = {
        "Did you mean 'camera'": {"kinds": "cameras"},
        "No variant of libero_plus fits": {"levels": "3"},
        "No light variant .* needs .*scenes/lights/.*xml": {"kinds": "camera,light"},
        "None of the chosen .* needs .*new_objects/": {"levels": "5"},
        "env.sample is 5, but only 4": {"sample": 5},
    }
    for message, options in refusals.items():
        with pytest.raises(UserError, match=message):
            chosen_names("libero_plus", plus_dir=folder, **options)
    with pytest.raises(UserError, match=f"{LIGHT} needs .*scenes/lights/"):
        make_env("libero_plus", LIGHT, plus_dir=folder)
    with pytest.raises(UserError, match="is not among those that"):
        make_env("libero_plus", CAMERA, plus_dir=folder, kinds="robot")
    with pytest.raises(UserError, match=r"env.levels needs .*task_classification.json"):
        find_suite("libero_plus", Env(levels="1"))


def test_a_twentieth_of_the_variants_estimates_the_whole_within_its_interval():
    rng = np.random.default_rng(0)
    variants = [Variant("suite", number % 10, f"kind {rng.integers(7)}", rng.integers(1, 6)) for number in range(4000)]
    chances = {f"kind {kind}": 0.15 * kind for kind in range(7)}
    succeeded = [bool(rng.random() < chances[variant.kind]) for variant in variants]
    population = list(range(len(variants)))
    samples = [sample_variants(variants, population, 0.05, seed) for seed in range(200)]
    assert samples[0] == sample_variants(variants, population, 200, 0) != samples[1]
    assert all(len(set(sample)) == 200 for sample in samples)

    strata = Counter((variant.kind, variant.level) for variant in variants)
    drawn = Counter((variants[number].kind, variants[number].level) for number in samples[0])
    assert all(abs(drawn[stratum] - count / 20) < 1 for stratum, count in strata.items())

    truth = fmean(succeeded)
    successes = [sum(succeeded[number] for number in sample) for sample in samples]
    assert fmean(successes) / 200 == pytest.approx(truth, abs=0.006)
    assert pvariance(successes) < 200 * truth * (1 - truth)  # that of a sample without strata
    assert fmean(low <= truth <= high for low, high in (wilson_interval(count, 200) for count in successes)) >= 0.95


def test_a_sample_of_pro_mixes_its_tasks_and_its_interval_counts_variants():
    suite = find_suite("libero_pro", Env(sample=0.1))
    tasks = select_tasks(suite, None)
    assert len({suite.tasks[task].variant.task for task in tasks}) > 5

    def results(chosen):
        endings = {task: Ending.SUCCESS if index < 4 else Ending.TIME_LIMIT for index, task in enumerate(chosen)}
        played = [Trajectory(Episode(task, 0, 9, state), endings[task]) for task in chosen for state in range(50)]
        settings = {"protocol": "openvla", "step_limits": dict.fromkeys(map(str, chosen), 9)}
        return build_results("model", suite, chosen, settings, played, [], 0)

    assert results(tasks)["interval"] == pytest.approx(wilson_interval(4, 16))
    assert merge_results({"pro": results(tasks)})["interval"] == pytest.approx(wilson_interval(4, 16))
    named = results(tasks[:8])
    assert named["suites"][0]["benchmark"]["sampled_from"] is None
    assert named["interval"] == pytest.approx(wilson_interval(200, 400))


@pytest.mark.parametrize(("name", "key"), [("libero_plus", "plus_dir"), ("libero_pro", "pro_dir")])
def test_a_wrong_folder_is_named(name, key, tmp_path, monkeypatch, robustness_benchmarks):
    other_benchmark = robustness_benchmarks[name == "libero_plus"]
    for folder in (tmp_path, tmp_path / "missing", other_benchmark):
        with pytest.raises(UserError, match=f"{re.escape(str(folder))}.*env.{key}"):
            find_suite(name, Env(**{key: str(folder)}))
    monkeypatch.delenv(f"VLA_RL_{name.upper()}")
    with pytest.raises(UserError, match=f"your own copy.*env.{key}"):
        find_suite(name)


def test_faults_of_a_copy_are_named_and_stop_only_their_own_tasks(robustness_benchmarks, tmp_path):
    _, source = robustness_benchmarks
    for tree in ("bddl_files", "init_files"):
        shutil.copytree(source / tree / "libero_goal_swap", tmp_path / tree / "libero_goal_swap")
    names = [task.name for task in stock_tasks("libero_goal")]
    states = [tmp_path / f"init_files/libero_goal_swap/{name}.pruned_init.npz" for name in names]
    tasks = [tmp_path / f"bddl_files/libero_goal_swap/{name}.bddl" for name in names]
    np.savez(states[0], states=np.zeros((0, 79)))
    states[1].write_bytes(b"")
    states[2].unlink()
    np.savez(states[3], states=np.zeros((7, 79)))
    tasks[4].write_text(tasks[4].read_text().replace("(:goal", "(:goal ("))
    tasks[5].write_text(tasks[5].read_text().replace("- wine_bottle", "- purple_bottle"))

    options = {"pro_dir": str(tmp_path), "base_suites": "goal", "kinds": "position"}
    for task, message in enumerate(["holds none", "is damaged", "is missing", "holds 7 states", "never closed"]):
        with pytest.raises(UserError, match=f"{names[task]}.*{message}"):
            chosen_names("libero_pro", base_tasks=task, **options)
    with pytest.raises(UserError, match=f"{names[5]}.*purple_bottle"):
        chosen_names("libero_pro", base_tasks=5, **options)
    assert len(chosen_names("libero_pro", base_tasks="6,7", **options)) == 2
    with pytest.raises(UserError, match=r"libero_spatial_object/.*bddl"):
        chosen_names("libero_pro", pro_dir=str(tmp_path))


def test_a_missing_mesh_of_pro_is_named(libero_assets, tmp_path):
    for folder in Path(libero_assets).iterdir():
        if folder.name == "articulated_objects":
            (tmp_path / folder.name).mkdir()
        else:
            (tmp_path / folder.name).symlink_to(folder)
    with pytest.raises(UserError, match=r"needs .*articulated_objects/yellow_.*Zxy-MLlab"):
        make_env("libero_pro", "libero_goal_object/put_the_bowl_on_the_stove", assets=tmp_path)


@pytest.mark.slow
def test_an_archive_gives_lights_and_distractors(small_plus, libero_assets):
    """The archive here is made up: a stock room with its lights off, and boxes."""
    stock = Path(libero_assets)
    room = (stock / "scenes/libero_tabletop_base_style.xml").read_text().replace('file="', f'file="{stock}/scenes/')
    box = """<mujoco><worldbody><body name="object"><site name="bottom_site" pos="0 0 -0.02"/>
        <site name="top_site" pos="0 0 0.02"/><site name="horizontal_radius_site" pos="0.02 0.02 0"/>
        <geom type="box" size="0.02 0.02 0.02" group="0"/></body></worldbody></mujoco>"""
    for name, content in ((LIGHT, re.sub("<light [^>]*>", "", room)), (DISTRACTORS, box)):
        for _ in range(5):  # a variant has at most five distractors, and names one missing file at a time
            suite = find_suite("libero_plus", Env(plus_dir=str(small_plus)))
            missing = next(entry.missing for entry in suite.entries if entry.task.name == name)
            if missing:
                path = Path(missing.partition(". It is in")[0])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content)

    suite = find_suite("libero_plus", Env(plus_dir=str(small_plus), renderer="cpu"))
    assert len(select_tasks(suite, None)) == len(LEVELS)
    with closing(suite.open(("scene",), 64)) as simulator:
        tasks = select_tasks(suite, [LANGUAGE, LIGHT, DISTRACTORS])
        plain, dark, cluttered = (simulator.start(Episode(task, 0, 9, init_state=0)) for task in tasks)
        assert dark.image("scene").mean() < 0.8 * plain.image("scene").mean()
        assert cluttered.scene.model.nq > plain.scene.model.nq
        assert cluttered.step(np.zeros(7)) is None


def test_variants_take_turns_on_one_scene_without_a_trace(small_plus):
    suite = find_suite("libero_plus", Env(plus_dir=str(small_plus), renderer="cpu"))
    episodes = [Episode(task, 0, 9, init_state=0) for task in select_tasks(suite, [CAMERA, ROBOT, FOG, LANGUAGE])]
    action = np.array([0.3, 0, 0, 0, 0, 0, -1])

    def step_and_look(world):
        world.step(action)
        return world.image("scene").tobytes(), world.state().tobytes()

    with closing(suite.open(("scene",), 48)) as simulator:
        alone = [[step_and_look(world) for _ in range(3)] for world in map(simulator.start, episodes)]
        worlds = [simulator.start(episode) for episode in reversed(episodes)][::-1]
        assert len({id(world.scene) for world in worlds}) == 1
        snapshots = [world.snapshot() for world in worlds]
        for _ in range(2):
            for world in worlds:
                world.step(action)  # a frame that is not looked at still takes its numbers from the stream
            for step in (1, 2):
                assert [step_and_look(world) for world in worlds] == [steps[step] for steps in alone]
            for world, snapshot in zip(worlds, snapshots, strict=True):
                world.restore(snapshot)
    assert len({steps[0] for steps in alone}) == len(episodes)


def test_evaluating_and_comparing_give_the_table_by_kind_and_level(cli, checkpoints, small_plus, tmp_path):
    settings = {"env__suite": "libero_plus", "env__plus_dir": small_plus, "env__renderer": "cpu"}
    settings |= {"env__max_steps": 2, "env__workers": 1, "eval__videos": 0, "eval__episodes": 10}
    printed = cli("eval", checkpoints / "compact", "--out", tmp_path / "all", **settings)
    assert "4 of 6 variants, with the corrected prompts" in printed
    results = read_json(tmp_path / "all/results.json")
    benchmark = results["suites"][0]["benchmark"]
    assert benchmark["unavailable"] == {"light": 1, "layout": 1}
    counts = {
        row["title"]: {kind: cell["episodes"] for kind, cell in row["kinds"].items()} for row in benchmark["table"]
    }
    assert list(counts) == ["All", "libero_goal", "Level 1", "Level 2"]
    assert (counts["Level 1"], counts["Level 2"]) == ({"camera": 1, "language": 1}, {"robot": 1, "noise": 1})
    page = (tmp_path / "all/report.html").read_text()
    assert len(benchmark["examples"]) == 4
    for example in benchmark["examples"]:
        assert (tmp_path / "all" / example["file"]).is_file() and example["file"] in page

    shutil.copytree(tmp_path / "all", tmp_path / "other")
    results["suites"][0]["benchmark"]["prompts"] = "published"
    results["suites"][0]["settings"]["env"]["prompts"] = "published"
    results["records"] = [results["records"][2] | {"success": True}, results["records"][0]]
    (tmp_path / "other/results.json").write_text(json.dumps(results | {"successes": 1, "episodes": 2}))
    cli("compare", tmp_path / "all", tmp_path / "other", "--out", tmp_path / "comparison", eval__videos=0)
    comparison = read_json(tmp_path / "comparison/comparison.json")
    assert [(kind["kind"], kind["gained"]) for kind in comparison["kinds"]] == [("camera", 0), ("noise", 1)]
    assert comparison["unpaired"] == 2
    assert comparison["differences"] == ["The sides differ in env.prompts: corrected and published."]


def test_list_takes_the_folder(cli, small_plus):
    assert len(cli("list", "libero_plus", env__plus_dir=small_plus).splitlines()) == len(LEVELS)


@pytest.mark.slow
def test_imitating_variants_is_recorded_and_its_statistics_serve_every_stock_suite(cli, checkpoints, tmp_path):
    cli("collect", "--out", tmp_path / "demos", env__tasks=0, demos__episodes=2, env__workers=1)
    settings = {"policy__family": "openvla", "sft__steps": 1, "sft__statistics": "dataset", "env__suite": "libero_plus"}
    cli("sft", tmp_path / "demos", "--out", tmp_path / "first", policy__path=checkpoints / "tokens", **settings)
    model = Checkpoint.find(tmp_path / "first/merged")
    assert model.meta_model(schema.Policy(), "libero_10").stats_key == "libero_plus"

    settings |= {"env__suite": "tabletop", "env__perturb__light": 0.5}
    cli("sft", tmp_path / "demos", "--out", tmp_path / "second", policy__path=model.folder, **settings)
    perturbations = Checkpoint.find(tmp_path / "second/merged").card.perturbations
    assert perturbations == ({"variants": "libero_plus"}, {"light": 0.5})
