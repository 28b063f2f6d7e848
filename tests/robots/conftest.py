import pytest

from tests.robots.support import CAMERAS, suite
from tests.support import words
from vla_rl.cli import main


@pytest.fixture(scope="session")
def demos(build_once):
    """Return a function that gives a robot's demonstrations. They are shared, so no test may change them."""

    def find(robot, layout="hdf5"):
        def collect(folder):
            settings = words(env__suite=suite(robot), env__workers=1, compact__cameras=CAMERAS, demos__format=layout)
            assert main(["collect", "--out", str(folder), "demos.episodes=3", "demos.noise=0.01", *settings]) == 0

        return build_once(f"{robot} {layout}", collect)

    return find


@pytest.fixture(scope="session")
def two_arms_policy(build_once, demos):
    def imitate(folder):
        settings = words(compact__cameras=CAMERAS, compact__image_size=16, sft__steps=2)
        assert main(["sft", str(demos("TwoArms")), "--out", str(folder), *settings]) == 0

    return build_once("two arms policy", imitate)
