"""A batched environment gives the episodes that the same environment gives one at a time."""

import json
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from torch.overrides import TorchFunctionMode

from tests.support.datasets import read_dataset
from vla_rl import UserError, make_env, make_vector_env
from vla_rl.config import schema
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.registry import find_suite

FILE = f"gym:{Path(__file__).with_name('vector_envs.py')}"
MODES = ("NextStep", "SameStep", "Disabled")
TOP = View(("top",), 8)
EPISODES = [Episode(0, seed, max_steps=5 + seed % 3) for seed in range(30)] + [Episode(0, 0, 7, init_state=3)]


def load(name, **arguments):
    return find_suite(f"{FILE}:{name}", schema.Env(arguments=arguments))


def chunk_of(episode, steps, length=3):
    """Some of these actions are beyond the bounds."""
    return np.random.default_rng([episode.seed, steps]).uniform(-2.5, 2.5, (length, 2))


def summary(steps, ending, images, state, instruction, reward, info):
    shown = {"images": np.array(images).tolist(), "state": state.tolist(), "instruction": instruction}
    return shown | {"steps": steps, "ending": ending, "reward": reward, "info": (info["steps"], info["success"])}


def play_alone(episode, view):
    suite = load("Countdown")
    runner = EpisodeRunner(suite.open(view.cameras, view.size), episode, suite)
    history = []
    while True:
        images = [runner.world.image(camera) for camera in view.cameras]
        shown = (images, runner.world.state(), runner.instruction, runner.reward, runner.info)
        history.append(summary(runner.steps, runner.ending, *shown))
        if runner.ending:
            return history
        runner.run_chunk(chunk_of(episode, runner.steps))


def play_in_pool(pool, episodes):
    """Answer one result at a time, as a collector with a small batch does. Also count the starts beside others."""
    waiting = deque(episodes)
    running = {}
    histories = {episode: [] for episode in episodes}
    results = deque()
    late_starts = 0
    while waiting or running:
        slots = pool.choose_slots(waiting, running)
        late_starts += bool(slots and running)
        for slot in slots:
            running[slot] = waiting.popleft()
            pool.submit([(slot, running[slot])])
        results.extend(pool.ready(block=not results))
        result = results.popleft()
        episode = running[result.slot]
        shown = (result.images, result.state, result.instruction, result.reward, result.info)
        histories[episode].append(summary(result.steps, result.ending, *shown))
        if result.ending:
            del running[result.slot]
        else:
            pool.submit([(result.slot, chunk_of(episode, result.steps))])
    return list(histories.values()), late_starts


def without_instructions(histories):
    return [[{**moment, "instruction": None} for moment in history] for history in histories]


def test_the_episodes_end_in_every_way_and_at_every_place_in_a_chunk():
    ends = [play_alone(episode, TOP)[-1] for episode in EPISODES]
    endings = (Ending.SUCCESS, Ending.LOST, Ending.TIME_LIMIT)
    assert {end["ending"] for end in ends} == set(endings)
    assert {end["steps"] % 3 for end in ends} == {0, 1, 2}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "arguments"), [("listed", {}), ("listed", {"processes": True}), ("wrapped", {})])
def test_gymnasiums_vector_envs_give_the_episodes_of_a_single_one(name, arguments, mode):
    view = TOP if mode == "SameStep" or arguments else View(("scene", "top"), 8)
    suite = load(name, mode=mode, **arguments)
    assert suite.tasks[0].max_steps == 7
    with open_pool(suite, view, PoolSettings()) as pool:
        histories, late_starts = play_in_pool(pool, EPISODES)
    assert histories == [play_alone(episode, view) for episode in EPISODES]
    assert bool(late_starts) == (name == "listed" or mode == "Disabled")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("partial_resets", [False, True])
def test_an_environment_on_tensors_gives_the_episodes_of_a_single_one(mode, partial_resets):
    suite = load("OnTensors", num_envs=4, mode=mode, partial_resets=partial_resets)
    with open_pool(suite, TOP, PoolSettings()) as pool:
        histories, late_starts = play_in_pool(pool, EPISODES)
    assert without_instructions(histories) == without_instructions(play_alone(episode, TOP) for episode in EPISODES)
    assert bool(late_starts) == partial_resets


class HostReads(TorchFunctionMode):
    """Records the calls that would copy from a GPU, or wait for it."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("cpu", "item", "tolist", "__array__", "__bool__", "__int__", "__float__", "__index__"):
            self.shapes.append(tuple(args[0].shape))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", MODES)
def test_what_crosses_to_the_host_grows_with_neither_the_chunk_nor_the_batch(mode):
    endless_seeds = [episode.seed for episode in EPISODES if play_alone(episode, TOP)[-1]["steps"] > 5]

    def host_reads(num_envs, length):
        with open_pool(load("OnTensors", num_envs=num_envs, mode=mode), TOP, PoolSettings()) as pool:
            episodes = [Episode(0, endless_seeds[slot % 2], 7) for slot in range(num_envs)]
            pool.submit(enumerate(episodes))
            pool.ready()
            pool.submit((slot, chunk_of(episode, 0, length)) for slot, episode in enumerate(episodes))
            with HostReads() as reads:
                assert [result.steps for result in pool.ready()] == [length] * num_envs
        return reads.shapes

    shapes = host_reads(num_envs=16, length=5)
    assert len(shapes) == len(host_reads(num_envs=2, length=1))
    assert shapes.count((16, 8, 8, 3)) == 1


@pytest.mark.parametrize("partial_resets", [False, True])
def test_a_batch_with_one_seed_never_repeats_an_evaluation_start(partial_resets):
    episodes = [Episode(0, 0, 7, init_state=start) for start in range(20)]
    suite = load("OnTensors", seed_per_env=False, partial_resets=partial_resets)
    with open_pool(suite, TOP, PoolSettings()) as pool:
        histories, _ = play_in_pool(pool, episodes)
    starts = {tuple(history[0]["state"]) for history in histories}
    assert len(starts) == 20
    assert starts <= {tuple(play_alone(Episode(0, 0, 1, init_state=start), TOP)[0]["state"]) for start in range(60)}


def test_a_batch_with_one_seed_warns_of_groups():
    pool = open_pool(load("OnTensors", seed_per_env=False), TOP, PoolSettings())
    with pool, pytest.warns(UserWarning, match="do not share their start"):
        play_in_pool(pool, [Episode(0, 1, 7, sample=sample) for sample in range(2)])


@pytest.mark.parametrize("processes", [False, True])
def test_a_states_parts_keep_the_single_environments_order(processes):
    with open_pool(load("nested", processes=processes), View((), 8), PoolSettings()) as pool:
        pool.submit([(0, EPISODES[0])])
        (result,) = pool.ready()
    assert result.state.tolist() == play_alone(EPISODES[0], TOP)[0]["state"]


def test_what_a_batch_cannot_do_is_refused():
    def play(suite, view=TOP, episodes=EPISODES):
        with open_pool(suite, view, PoolSettings()) as pool:
            play_in_pool(pool, episodes)

    with pytest.raises(UserError, match=r"without info\['final_obs'\]"):
        play(load("OnTensors", mode="SameStep", final_key="something else"))
    with pytest.raises(UserError, match="cannot show the end of an episode"):
        play(load("listed", mode="SameStep"), View(("scene",), 8))
    with pytest.raises(UserError, match="settle"):
        play(load("listed"), episodes=[Episode(0, 0, 7, settle_steps=1)])
    with pytest.raises(UserError, match="Leave out the wrapper DictInfoToList"):
        load("with_listed_info")
    with pytest.warns(UserWarning, match="NEXT_STEP is assumed"):
        load("OnTensors", mode=None)

    envs = make_vector_env(f"{FILE}:OnTensors", num_envs=3, image_size=8)
    envs.reset(seed=0)
    with pytest.raises(UserError, match="cannot reset one environment while others run"):
        for _ in range(8):
            envs.step(np.zeros((3, 2)))
    envs.close()


def test_make_env_plays_a_batchs_first_environment():
    batched = make_env(f"{FILE}:listed", image_size=8)
    single = make_env(f"{FILE}:Countdown", image_size=8)
    np.testing.assert_equal(batched.reset(seed=4), single.reset(seed=4))
    action = np.array([0.25, -0.5])
    np.testing.assert_equal(batched.step(action), single.step(action))


@pytest.mark.slow
def test_a_users_vector_env_trains_evaluates_and_records_as_its_single_env_does(cli, tmp_path):
    keys = {"env__tasks": "all", "eval__episodes": 6, "eval__videos": 0}
    batched = {"env__suite": f"{FILE}:reach", "env__arguments__num_envs": 4}
    small = {"demos__episodes": 3, "sft__steps": 30, "rollout__episodes": 12, "rollout__batch_size": 3}
    run = tmp_path / "run"
    cli("train", run__dir=run, run__iterations=3, compact__cameras="[scene]", **keys, **batched, **small)
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 3

    def episodes(name, **suite):
        cli("eval", run / "base", "--out", tmp_path / name, eval__temperature=1, **keys, **suite)
        records = json.loads((tmp_path / name / "results.json").read_text())["records"]
        return [(record["task"], record["init_state"], record["success"], record["steps"]) for record in records]

    assert episodes("batched", **batched) == episodes("single", env__suite=f"{FILE}:Reach", env__workers=1)

    recording = {"policy__path": run / "base", "demos__source": "policy", "demos__keep": "all", "demos__episodes": 6}
    recording |= {"compact__cameras": "[scene]", "env__tasks": 0}
    cli("collect", "--out", tmp_path / "batched demos", **recording, **batched)
    cli("collect", "--out", tmp_path / "single demos", **recording, env__suite=f"{FILE}:Reach", env__workers=1)
    np.testing.assert_equal(read_dataset(tmp_path / "batched demos"), read_dataset(tmp_path / "single demos"))
