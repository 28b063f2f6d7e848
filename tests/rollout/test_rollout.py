import math
import resource
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.inline_pool import InlineQuizSuite
from tests.support.training import quiz_config, run_quiz
from vla_rl import load_policy, make_env
from vla_rl.config.recipes import load_config
from vla_rl.policies.agent import Agent
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.spill_file import SpillFile
from vla_rl.run_spec import make_schedule
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite

SUITE = find_suite("tabletop")
INSTRUCTIONS = [task.instruction for task in SUITE.tasks]


def collect(agent, episodes, folder, workers, slots, memory=math.inf):
    """Play the episodes on tabletop. Return their trajectories, and the storage that holds their rows."""
    storage = ReplayBuffer(1, memory, folder).add_iteration(1, len(episodes), 4)
    storage.add_episodes(list(range(len(episodes))))
    with WorkerPool(SUITE, agent.policy.view, PoolSettings(workers, slots)) as pool:
        collector = Collector(pool, agent, [INSTRUCTIONS[0], INSTRUCTIONS[3]], batch_size=4)
        trajectories = collector.collect(episodes, 1.0, storage)
    return trajectories, storage


def test_results_do_not_depend_on_the_workers_or_on_spilling(checkpoints, tmp_path):
    agent = Agent(load_policy(checkpoints / "compact"), with_value_head=True)
    episodes = [Episode(task, seed, 7, sample=sample) for task in (0, 3) for seed in range(3) for sample in range(2)]
    alone, memory = collect(agent, episodes, tmp_path, workers=1, slots=1)
    together, spilled = collect(agent, episodes, tmp_path, workers=3, slots=3, memory=0)
    assert (memory.spilled, spilled.spilled) == (False, True)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    assert memory.data["images"].dtype == torch.uint8
    assert (memory.data == spilled.data).all()
    assert [trajectory.final_value for trajectory in alone] == [trajectory.final_value for trajectory in together]
    assert not np.array_equal(alone[0].actions, alone[1].actions)  # a group shares its start, but not its noise
    assert torch.equal(memory.data["images"][0, 0], memory.data["images"][1, 0])


def test_the_buffer_holds_what_was_seen_and_the_cut_off_is_valued(checkpoints, tmp_path):
    agent = Agent(load_policy(checkpoints / "compact"), with_value_head=True)
    (trajectory,), storage = collect(agent, [Episode(3, 5, 7)], tmp_path, 1, 1)
    with make_env("tabletop", 3, image_size=16, cameras=["scene"]) as env:
        observation, info = env.reset(seed=5)
        for step, action in enumerate(trajectory.actions):
            if step % 2 == 0:
                assert np.array_equal(storage.data["images"][0, step // 2, 0], observation["images"]["scene"])
            observation, *_ = env.step(action)
    inputs = agent.policy.observe([observation["images"]["scene"]], info["instruction"], observation["state"])
    assert (len(trajectory.actions), len(trajectory.values)) == (7, 4)
    assert math.isclose(trajectory.final_value, agent.act(inputs, 0.0, [])[1].item(), abs_tol=1e-7)


def test_every_row_of_the_last_iterations_is_sampled_once(tmp_path):
    buffer = ReplayBuffer(2, math.inf, tmp_path)
    for iteration in range(1, 4):
        places = [(0, 0), (0, 1), (1, 0), (2, 0)]
        columns = {"mark": 10 * iteration + torch.arange(4), "executed": torch.tensor([2, 1, 2, 0])}
        storage = buffer.add_iteration(iteration, 3, 3)
        storage.add_episodes([0, 1, 2])
        storage.write(places, columns)
    minibatches = list(buffer.sample(4, np.random.default_rng(0), Ranks()))
    marks = [mark for minibatch in minibatches for mark in buffer.read(minibatch.rows, ["mark"])["mark"].tolist()]
    assert sorted(marks) == [20, 21, 22, 30, 31, 32]
    rows = np.concatenate([minibatch.all_rows for minibatch in minibatches])
    lengths = rows[["episode", "episode_actions", "episode_chunks"]].tolist()
    assert sorted(lengths) == [(0, 3, 2)] * 4 + [(1, 2, 1)] * 2


def test_a_failed_write_of_a_spilled_buffer_is_an_error(tmp_path):
    """A write to a mapping would get past the limit on a file's size, and die of SIGBUS on a full disk."""
    storage = ReplayBuffer(1, 0, tmp_path).add_iteration(1, 4, 1)
    storage.add_episodes([0, 1, 2, 3])
    frame = {"images": torch.full((1, 2**18), 7, dtype=torch.uint8)}
    storage.write([(0, 1)], frame)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"Cannot keep the buffer in .*: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20 + 5, limits[1]))
        try:
            storage.write([(2, 0)], frame)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert storage.data["images"][0].sum(1).tolist() == [0, 7 * 2**18]


def test_choosing_slots_does_not_go_through_all_waiting_episodes(checkpoints):
    agent = Agent(load_policy(checkpoints / "compact"))
    pool = InlineQuizSuite().open_pool(agent.policy.view, PoolSettings(1, 4))
    episodes = [Episode(0, seed, 1) for seed in range(40)]
    with mock.patch.object(pool, "choose_slots", wraps=pool.choose_slots) as choose_slots:
        trajectories = Collector(pool, agent, ["go left"], batch_size=4).collect(episodes, 1.0)
    assert [trajectory.steps for trajectory in trajectories] == [1] * 40
    assert max(len(call.args[0]) for call in choose_slots.call_args_list) == 4


def test_the_schedule_covers_all_tasks_with_new_starts():
    config = load_config(None, ["algo.name=grpo", "algo.group_size=4", "rollout.episodes=8"])
    episodes = [
        episode for iteration in (1, 2, 3) for episode in make_schedule(config, SUITE, [0, 2, 5], 4).episodes(iteration)
    ]
    starts = [(episode.task, episode.seed) for episode in episodes]
    assert starts == [start for start in starts[::4] for _ in range(4)]
    assert sorted(task for task, _ in set(starts)) == [0, 0, 2, 2, 5, 5]
    assert {episode.init_state for episode in episodes} == {None}


def test_a_worker_keeps_to_few_tasks(checkpoints, monkeypatch):
    monkeypatch.setattr(type(SUITE), "tasks_per_worker", 2)
    agent = Agent(load_policy(checkpoints / "compact"))
    hosted = {}  # the task in each slot
    task_counts = []
    episodes = [Episode(task, seed, 2 + 2 * seed) for task in range(5) for seed in range(3)]
    with WorkerPool(SUITE, agent.policy.view, PoolSettings(2, 8)) as pool:
        submit, ready = pool.submit, pool.ready

        def watch_submit(commands):
            hosted.update({slot: command.task for slot, command in commands if isinstance(command, Episode)})
            for worker in range(2):
                task_counts.append(len({task for slot, task in hosted.items() if pool.worker_of(slot) == worker}))
            submit(commands)

        def watch_ready(block):
            outcomes = ready(block)
            for outcome in outcomes:
                if outcome.ending:
                    del hosted[outcome.slot]
            return outcomes

        pool.submit, pool.ready = watch_submit, watch_ready
        trajectories = Collector(pool, agent, INSTRUCTIONS[:5], batch_size=4).collect(episodes, 1.0)
    assert [trajectory.steps for trajectory in trajectories] == [episode.max_steps for episode in episodes]
    assert max(task_counts) == 2


def test_the_papers_way_trains_on_evaluation_states():
    config = load_config(None, ["rollout.starts=evaluation", "eval.episodes=5", "rollout.max_steps=9"])
    episodes = make_schedule(config, SUITE, [0]).episodes(1)
    assert {(episode.init_state, episode.max_steps) for episode in episodes} == {(index, 9) for index in range(5)}


@pytest.mark.parametrize("is_named", [False, True])
def test_the_buffer_spills_outside_the_run(checkpoints, tmp_path, monkeypatch, is_named):
    folders = []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(
        "vla_rl.rollout.storage.SpillFile", lambda folder, *sizes: folders.append(folder) or SpillFile(folder, *sizes)
    )
    named = {"rollout__spill_dir": tmp_path / "new"} if is_named else {}
    run_quiz(quiz_config(checkpoints, "compact", run__iterations=1, rollout__spill_gib=0, **named), tmp_path / "run")
    assert set(folders) == {tmp_path / "new" if is_named else tmp_path}
