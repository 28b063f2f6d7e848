import gymnasium as gym
import numpy as np
import pytest

from vla_rl import UserError, make_env, make_vector_env


def test_a_registered_environment_runs_with_scaled_actions():
    stock, vector = gym.make("Pendulum-v1"), make_vector_env("gym:Pendulum-v1", num_envs=2, workers=1, cameras=[])
    stock.reset(seed=4)
    vector.reset(seed=3)
    for step in range(1, 201):
        observation, _, terminated, truncated, _ = vector.step(np.array([[0.0], [0.5]]))
        np.testing.assert_allclose(observation["state"][1], stock.step(np.float32([1.0]))[0], atol=1e-6)
        assert (terminated[1], truncated[1]) == (False, step == 200)
    vector.close()


def test_the_example_ends_in_success_or_in_loss():
    with make_env("gym:examples.reach:Reach", "blue", image_size=32, cameras=["scene"]) as env:
        for target, reward in (("blue", 1), ("red", 0)):
            assert env.reset(seed=0)[1]["instruction"] == "go to the blue dot"
            direction = env._runner.world.env.dots[target]
            earned, terminated, truncated = 0, False, False
            while not (earned or terminated or truncated):
                _, earned, terminated, truncated, _ = env.step(direction)
            assert (earned, terminated, truncated) == (reward, True, False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gym:CartPole-v1", "should be a Box"),
        ("gym:Nothing-v0", "cannot be made"),
        ("gym:no/such.py:Env", "cannot be made"),
    ],
)
def test_environments_that_cannot_be_used(name, message):
    with pytest.raises(UserError, match=message):
        make_env(name)
