import os
import signal

import pytest
from hypothesis import settings

from tests.support import fetch_libero_assets, words
from vla_rl.cli import main
from vla_rl.sim.rendering.opengl import import_triton_first

import_triton_first()  # some tests render in this process, and later ones train in it
os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Shared, so a test that changes one copies it first."""
    from tests.support import tiny

    return tiny.build_all(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def libero_assets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLA_RL_LIBERO_ASSETS", str(fetch_libero_assets.fetch()))
        yield os.environ["VLA_RL_LIBERO_ASSETS"]


@pytest.fixture
def cli(capsys):
    """Run a command in this process, check its status, and return what it printed."""

    def run(*arguments, status=0, **overrides):
        returned = main([*map(str, arguments), *words(**overrides)])
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def quickstart(tmp_path_factory):
    """The quickstart, cut short. Its `base` is a policy that succeeds some of the time."""
    run = tmp_path_factory.mktemp("quickstart") / "my run"
    settings = words(run__dir=run, run__iterations=25, run__save_every=10, eval__episodes=40, eval__videos=2)
    assert main(["train", *settings]) == 0
    return run
