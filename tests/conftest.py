import gc
import os
import signal
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.support import fetch_libero_assets, words
from vla_rl.cli import main
from vla_rl.sim.rendering.opengl import import_triton_first

# The tests run side by side, a pytest-xdist worker to a core, and their tensors are too small to gain from threads.
# The libraries read these variables when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LP_NUM_THREADS="0")
os.environ["HF_HUB_OFFLINE"] = "1"
import_triton_first()  # some tests render in this process, and later ones train in it

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")

# Each worker takes a whole file at a time, and these long ones go first so that the workers end together. The first
# builds the `quickstart` fixture. The next few do not use it, so that the other worker does not have to wait for it.
LONG_FILES = (
    "cli/test_train.py",
    "learner/test_learning.py",
    "cluster/test_ranks.py",
    "sim/test_libero.py",
    "test_notebooks.py",
    "release/test_same_weights.py",
    "cluster/test_faults.py",
    "cli/test_libero_recipes.py",
    "test_manual.py",
)


def pytest_collection_modifyitems(items):
    positions = {Path(__file__).parent / name: position for position, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: positions.get(item.path, len(positions)))


def pytest_collection_finish():
    """Exempt the imported libraries from garbage collection. Each job ends with one, which they slow by 0.4 s."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def one_core():
    """Make the commands that run in this process count one core, so that they start one torch thread."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that fills a folder once for all workers: `build_once(name, build)` returns the folder.

    `build` writes to a scratch folder, which is then moved into place.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def build_folder(name, build):
        folder = root / name
        with FileLock(root / f"{name}.lock"):
            if not folder.exists():
                scratch = tmp_path_factory.mktemp("building") / name
                build(scratch)
                scratch.rename(folder)
        return folder

    return build_folder


@pytest.fixture(scope="session")
def checkpoints(build_once):
    """The folder of tiny checkpoints. It is shared, so a test that changes one copies it first."""
    from tests.support import tiny

    return build_once("tiny checkpoints", tiny.build_all)


@pytest.fixture(scope="session")
def quickstart(build_once):
    """A finished run of the quickstart, cut short. Its `base` is a policy that succeeds some of the time.

    It is shared, so no test may change it.
    """

    def train(run):
        overrides = words(run__dir=run, run__iterations=16, run__save_every=8, eval__episodes=40, eval__videos=2)
        assert main(["train", *overrides]) == 0

    return build_once("my run", train)


@pytest.fixture(scope="session")
def libero_assets():
    assets = str(fetch_libero_assets.fetch())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLA_RL_LIBERO_ASSETS", assets)
        yield assets


@pytest.fixture(scope="session")
def robustness_benchmarks(libero_assets):
    """The folders of LIBERO-Plus and LIBERO-PRO, which their variables then name."""
    plus = fetch_libero_assets.fetch_plus()
    pro = fetch_libero_assets.fetch_pro()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLA_RL_LIBERO_PLUS", str(plus))
        patch.setenv("VLA_RL_LIBERO_PRO", str(pro))
        yield plus, pro


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process, checks its status, and returns what it printed."""

    def run(*arguments, status=0, **overrides):
        actual_status = main([*map(str, arguments), *words(**overrides)])
        printed = "".join(capsys.readouterr())
        assert actual_status == status, printed
        return printed

    handler = signal.getsignal(signal.SIGTERM)  # every command installs its own
    yield run
    signal.signal(signal.SIGTERM, handler)
