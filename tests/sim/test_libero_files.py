"""Users' BDDL tasks and files of initial states, as LIBERO, its forks and people write them."""

import os
import pickle
import zipfile
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.sim.samples import PROBLEM, STATE_WRITERS
from tests.support.libero import physics_state
from vla_rl import UserError, make_env
from vla_rl.config import schema
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.libero.bddl import read_problem
from vla_rl.sim.libero.init_states import read_states
from vla_rl.sim.libero.stock import import_libero, package_root
from vla_rl.sim.registry import find_suite

pytestmark = pytest.mark.usefixtures("libero_assets")

STATES = np.arange(12).reshape(3, 4) / 8


def write(path, text=PROBLEM):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("writer", STATE_WRITERS)
def test_states_are_read_however_they_were_saved(tmp_path, writer):
    (tmp_path / "states").write_bytes(STATE_WRITERS[writer](STATES))
    states = read_states(tmp_path / "states")
    assert states.dtype == np.float64
    np.testing.assert_array_equal(states, STATES)


@pytest.mark.parametrize("state", [STATES[1], torch.from_numpy(STATES)[1], STATES[1].tolist()])
def test_a_vector_is_one_state(tmp_path, state):
    torch.save(state, tmp_path / "states")
    np.testing.assert_array_equal(read_states(tmp_path / "states"), STATES[1:2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (os.getcwd, "getcwd. Only NumPy arrays"),
        (np.array([]), "holds none"),
        ([], "holds none"),
        (STATES * np.nan, "not finite"),
        (STATES[None], r"shape \[1, 3, 4\]"),
        ([STATES[0], STATES[0, :2]], "differ in length"),
        (np.array(["a"]), "not numbers"),
        ({"qpos": STATES, "qvel": STATES}, "'states'"),
        (torch.zeros(1).expand(10**6, 10**6), "more than 8,388,608 values"),
        ([np.zeros(10**4)] * 10**4, "more than 8,388,608 values"),
    ],
)
def test_other_contents_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "states")
    with pytest.raises(UserError, match=f"states cannot give initial states.*{message}"):
        read_states(tmp_path / "states")


def test_damaged_and_oversized_state_files_are_refused(tmp_path):
    path = tmp_path / "states"
    huge_index = b"\x80\x02]r\xff\xff\xff\x7f."
    for data, message in [
        (b"", "damaged"),
        (pickle.dumps(STATES)[:-20], "damaged"),
        (STATE_WRITERS["old tensor"](STATES)[:-8], "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (huge_index, "Python objects"),
    ]:
        path.write_bytes(data)
        with pytest.raises(UserError, match=message):
            read_states(path)

    os.truncate(path, 2**32)
    with pytest.raises(UserError, match="larger than 64 MiB"):
        read_states(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", bytes(2**26 + 1))
    with pytest.raises(UserError, match="unpacks to more than 64 MiB"):
        read_states(path)


@pytest.mark.parametrize(
    ("task", "states"),
    [
        ("mine/butter.bddl", "mine/butter.init"),
        ("bddl_files/mine/butter.bddl", "init_files/mine/butter.pruned_init"),
        ("bddl_files/mine/butter.bddl", "init_files/mine/butter.pruned_init.npz"),
        ("bddl_files/mine/butter_language_12.bddl", "init_files/mine/butter.pruned_init"),
        (
            "bddl_files/mine/butter_level1_sample2.bddl",
            "init_files/libero_newobj/mine/butter_level1_sample2.pruned_init",
        ),
    ],
)
def test_state_files_are_found_where_libero_and_its_forks_keep_them(tmp_path, task, states):
    bddl_file = write(tmp_path / task)
    write(bddl_file.with_name("._butter.bddl"), "\0")
    write(tmp_path / states).write_bytes(STATE_WRITERS["npz" if states.endswith("npz") else "array"](STATES))
    for typed in (bddl_file, bddl_file.parent):
        suite = find_suite(str(typed))
        assert (suite.user_files, suite.init_states) == ((bddl_file, tmp_path / states), 3)


@pytest.mark.parametrize("name", ["butter.pruned_init", "butter.init"])
def test_states_are_found_with_the_suffix_that_numpy_adds(tmp_path, name):
    np.save(tmp_path / name, STATES)
    suite = find_suite(str(write(tmp_path / "butter.bddl")))
    np.testing.assert_array_equal(suite.evaluation_states(0), STATES)


def test_a_second_state_file_is_named(tmp_path):
    np.save(tmp_path / "butter.pruned_init", STATES[:1])
    torch.save(STATES, tmp_path / "butter.init")
    with pytest.warns(UserWarning, match=r"butter\.init, and not butter\.pruned_init\.npy"):
        assert find_suite(str(write(tmp_path / "butter.bddl"))).init_states == 3


@pytest.mark.filterwarnings("error:Evaluation starts")
def test_another_tasks_states_are_not_stray(tmp_path):
    bddl_file, *_ = [write(tmp_path / name) for name in ("butter.bddl", "other.bddl", "other.pruned_init")]
    assert find_suite(str(bddl_file)).init_states is None


@pytest.mark.parametrize(
    "files",
    [
        ["bddl_files/mine/butter.bddl"],
        *(["butter.bddl", name] for name in ("butter.npy", "old.pruned_init", "butter.init.pt", "butter.bddl.init")),
    ],
)
def test_drawn_starts_are_announced_where_stored_ones_are_expected(tmp_path, files):
    bddl_file, *_ = [write(tmp_path / name) for name in files]
    with pytest.warns(UserWarning, match=r"drawn for butter\.bddl"):
        assert find_suite(str(bddl_file)).init_states is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(:goal (And (On butter_1 plate_1)))", "", r"no \(:goal"),
        ("(And (On butter_1 plate_1))", "(And)", "always hold"),
        ("(And (On", "(Or (On", "predicate LIBERO lacks"),
        ("(On butter_1 plate_1)", "(On butter_1 plate_1 plate_1)", "takes 2 names"),
        ("(On butter_1 plate_1)", "(On butter_1 plate)", "Did you mean 'plate_1'"),
        ("(:obj_of_interest", "(:goal (Up plate_1)) (:obj_of_interest", "given twice"),
        ("(:language set the butter on the plate)", "", "no instruction"),
        ("on the plate)", "down; gently)", "never closed"),
        ("(:fixtures", ")) (:fixtures", "line 7 has a `\\)` too many"),
        ("plate_1 - plate", "plate_1", "has no type"),
        ("0.06 0.16", "0,06 0,16", "in numbers"),
        ("(:ranges", "(:range", "Did you mean ':ranges'"),
        ("(:ranges", "(:yaw_rotation ((0 np.os.getpid))) (:ranges", "in numbers"),
        ("(:ranges", "(:yaw_rotation ((0 9**9**9))) (:ranges", "in numbers"),
        pytest.param("(:init", "(" * 10**5, "nested more than 20", id="nesting"),
        pytest.param("(:init", " " * 2**18, "256 KiB", id="size"),
        pytest.param("butter_1 -", " ".join(f"butter_{n}" for n in range(200)) + " -", "limit is 100", id="objects"),
        pytest.param("(near", "(r (:target main_table))" * 1000 + "(near", "limit is 1000", id="regions"),
    ],
)
def test_a_mistake_in_a_task_is_named_when_it_is_loaded(tmp_path, old, new, message):
    assert old in PROBLEM
    with pytest.raises(UserError, match=f"butter.bddl.*{message}"):
        find_suite(str(write(tmp_path / "butter.bddl", PROBLEM.replace(old, new, 1))))


@pytest.mark.parametrize(("old", "new"), [("(:init", "(:inits"), ("main_table_near", "near")])
def test_what_libero_would_skip_gets_a_warning(tmp_path, old, new):
    with pytest.warns(UserWarning, match=new.lstrip("(")):
        read_problem(write(tmp_path / "butter.bddl", PROBLEM.replace(old, new)))


def parse_as_libero(path):
    parsed = import_libero(find_suite("libero_goal").assets).BDDLUtils.robosuite_parse_problem(str(path))
    del parsed["language_instruction"]
    return repr(parsed)  # which also compares the order of objects, and so of a state's values


def test_libero_reads_the_checked_copy_of_each_stock_task_as_it_reads_the_file(tmp_path):
    files = sorted((package_root() / "bddl_files").glob("*/*.bddl"))
    assert len(files) == 130
    for file in files:
        copy = write(tmp_path / "copy.bddl", read_problem(file).text)
        assert parse_as_libero(copy) == parse_as_libero(file)


def test_a_task_that_libero_would_misread_is_built_as_it_is_meant(tmp_path):
    text = PROBLEM.replace("on the plate)", "on the\n  plate (gently))").replace("\n", "\r\n")
    text = text.replace("plate_1 - plate", "plate_1 - plate butter_2 - butter")
    text = text.replace("(:init", "(:init (On butter_2 main_table_side)")
    text = text.replace(
        "(near", "(side (:target main_table) (:ranges ((-0.2 0.1 -0.16 0.14))) (:yaw_rotation ((0 pi/2)))) (near"
    )
    text = text.replace("(And (On butter_1 plate_1))", "(True plate_1) (On butter_1 plate_1)")
    (tmp_path / "butter.bddl").write_text(text, "utf-8-sig")
    arm = [0, -0.2, 0, -2.4, 0, 2.2, 0.8, 0.031, -0.031]
    objects = [value for y in (-0.14, 0, 0.14) for value in (0, y, 0.92, 1, 0, 0, 0)]
    state = np.array([0, *arm, *objects, *np.zeros(9 + 3 * 6)])
    torch.save(torch.from_numpy(state), tmp_path / "butter.pruned_init")

    suite = find_suite(str(tmp_path), schema.Env(stepping="stock"))
    assert suite.tasks[0].instruction == "set the butter on the plate (gently)"
    rlinf = next(protocol for protocol in suite.protocols if protocol.name == "rlinf")
    with closing(suite.open((), 8)) as simulator:
        for opens, finger in [(True, 0.04), (False, 0.02)]:
            protocol = replace(rlinf, settle_opens_gripper=opens)
            (episode,) = evaluation_episodes(schema.Eval(episodes=1), suite, [0], protocol)
            runner = EpisodeRunner(simulator, episode, suite)
            # A command of 0 takes the fingers to half of their travel, where the benchmark's states have them.
            assert runner.world.state()[6] == pytest.approx(finger, abs=0.002)
        runner.step(np.zeros(7))
        assert runner.ending is None
        np.testing.assert_array_equal(physics_state(simulator.start(replace(episode, settle_steps=0))), state)


@pytest.mark.parametrize(
    ("old", "new"), [("- plate", "- yellow_plate"), ("Tabletop_Manipulation", "Tabletop_Manipulation_light_3")]
)
def test_what_only_a_fork_can_build_is_named(tmp_path, old, new):
    bddl_file = write(tmp_path / "butter.bddl", PROBLEM.replace(old, new))
    with pytest.raises(UserError, match=f"{new[2:].lower()}.*fork"), make_env(str(bddl_file), cameras=[]) as env:
        env.reset()


@pytest.mark.parametrize(("suite", "steps"), [("libero_10", 520), ("libero_goal", 512)])
def test_rlinfs_step_limits_are_those_of_its_evaluations(suite, steps):
    limits = {protocol.name: protocol.max_steps for protocol in find_suite(suite).protocols}
    assert (limits["rlinf"], limits["simplevla"]) == (steps, 512)
