"""The environment's own reward, `info` and instructions reach the learner, reward functions and datasets."""

import numpy as np
import pytest
import torch

from tests.robots import envs, rewards
from tests.robots.support import QUICK_EVALUATION, suite
from tests.support import read_json
from vla_rl import api
from vla_rl.config import schema
from vla_rl.data.dataset import Dataset
from vla_rl.data.episodes import instruction_at
from vla_rl.policies.base import PAD
from vla_rl.rollout.buffer import ReplayBuffer

DIALOGUE = {"env__suite": suite("Dialogue"), "env__workers": 1, "compact__cameras": "image", "demos__noise": 0}


@pytest.fixture
def rollouts():
    yield rewards.SEEN
    rewards.SEEN.clear()


def test_the_environments_reward_is_summed_over_each_chunk(two_arms_policy, cli, tmp_path, rollouts):
    env = {"env__suite": suite("TwoArms"), "env__wrapper": "tests.robots.envs:double_reward", "env__max_steps": 3}
    reward = {"reward__success": 0, "reward__env": 0.25, "reward__function": "tests.robots.rewards:remember"}
    run = {"run__dir": tmp_path, "run__iterations": 1, "rollout__episodes": 2, "policy__path": two_arms_policy}
    cli("train", "env.tasks=all", **env, **reward, **run, **QUICK_EVALUATION)

    space = envs.TwoArms().action_space
    for rollout in rollouts:
        errors = np.abs(rollout.robot_actions - envs.POSE).max(1)
        np.testing.assert_allclose(rollout.env_rewards, [-2 * errors.sum()], atol=1e-5)
        assert rollout.info["error"] == pytest.approx(errors[-1], abs=1e-5)
        assert [info.get("steps") for info in rollout.infos] == [None, 3]
        in_robot_units = space.low + (rollout.actions + 1) / 2 * (space.high - space.low)
        np.testing.assert_allclose(in_robot_units, rollout.robot_actions, atol=1e-5)

    (metrics,) = api.metrics(tmp_path)
    assert len(rollouts) == 2
    assert metrics["reward/env"] == pytest.approx(np.mean([rollout.env_rewards.sum() for rollout in rollouts]))
    assert metrics["reward"] == pytest.approx(0.25 * metrics["reward/env"])


@pytest.mark.parametrize("layout", ["hdf5", "lerobot"])
def test_a_dataset_has_each_steps_instruction(cli, tmp_path, layout):
    cli("collect", "--out", tmp_path / "demos", demos__episodes=4, demos__format=layout, **DIALOGUE)
    for episode in Dataset.open(tmp_path / "demos", ("image",), schema.Demos()).episodes:
        first, second = ("left", "right") if episode.labels[0, 0] < 0 else ("right", "left")
        expected = [f"go {first}"] * 2 + [f"and now go {second}"] * 2
        assert [instruction_at(episode, step) for step in range(4)] == expected


def test_a_policy_learns_to_follow_a_dialogue(cli, tmp_path, rollouts):
    imitation = {"compact__chunk": 1, "compact__image_size": 16, "demos__episodes": 8, "sft__steps": 60}
    run = {"run__dir": tmp_path, "run__iterations": 2, "rollout__episodes": 4, "rollout__keep_iterations": 2}
    evaluation = {"eval__episodes": 8, "eval__videos": 0}
    cli(
        "train",
        "env.tasks=all",
        reward__function="tests.robots.rewards:remember",
        **DIALOGUE,
        **imitation,
        **run,
        **evaluation,
    )

    assert read_json(tmp_path / "eval/before/results.json")["success_rate"] == 1
    assert read_json(tmp_path / "eval/after/results.json")["success_rate"] == 1
    assert {rollout.instruction for rollout in rollouts} == {"go left", "go right"}
    assert all(rollout.instructions[2].startswith("and now") for rollout in rollouts)


def test_prompts_of_any_length_share_the_buffer(tmp_path):
    buffer = ReplayBuffer(keep=2, memory_bytes=2**20, spill_dir=tmp_path)
    for iteration, prompts in ((1, [[1], [2, 3]]), (2, [[4, 5, 6], [7]])):
        storage = buffer.add_iteration(iteration, max_episodes=1, max_chunks=2)
        storage.add_episodes([0])
        for chunk, prompt in enumerate(prompts):
            storage.write([(0, chunk)], {"prompt": torch.tensor([prompt]), "executed": torch.tensor([1])})

    rows = buffer.read(buffer._index(rank=0), ["prompt"])
    assert rows["prompt"].tolist() == [[1, PAD, PAD], [2, 3, PAD], [4, 5, 6], [7, PAD, PAD]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"learner__tensor_parallel": 2}, {"rollout__actors": 1}])
def test_a_dialogue_without_state_trains_on_two_ranks(cli, tmp_path, layout):
    imitation = {"compact__chunk": 1, "compact__image_size": 16, "demos__episodes": 8, "sft__steps": 60}
    run = {"run__dir": tmp_path, "run__iterations": 2, "rollout__episodes": 4, "rollout__keep_iterations": 2}
    ranks = {"learner__ranks": 2, "run__threads": 1, **layout}
    cli("train", "env.tasks=all", "eval.episodes=8", "eval.videos=0", **DIALOGUE, **imitation, **run, **ranks)
    assert read_json(tmp_path / "eval/after/results.json")["success_rate"] == 1
