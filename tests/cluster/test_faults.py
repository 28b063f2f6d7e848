"""One fault of each kind, through the command. `benchmarks/faults.py` has many, at random moments."""

import random
import signal
from contextlib import closing
from functools import cache

import pytest

from tests.support import words
from tests.support.faults import Victim
from vla_rl.checkpoint.metrics_file import read_metrics


@pytest.fixture(scope="module")
def start(quickstart, tmp_path_factory):
    def victim(ranks, **more):
        settings = {
            "policy__path": quickstart / "base",
            "learner__ranks": ranks,
            "run__iterations": 12,
            "run__save_every": 2,
            "run__threads": 1,
            "rollout__episodes": 12,
            "env__workers": 1,
            "eval__episodes": 1,
            "eval__videos": 0,
        }
        return closing(Victim(tmp_path_factory.mktemp("fault") / "run", words(**settings | more)))

    return victim


@pytest.fixture(scope="module")
def unharmed(start):
    @cache
    def weights(ranks):
        with start(ranks) as run:
            return run.finish()

    return weights


@pytest.mark.parametrize(
    ("ranks", "kinds", "notices"),
    [
        (1, ["simulator", "frozen simulator", "save"], ["was lost", "gave no answer", "Resuming"]),
        pytest.param(2, ["rank", "save", "driver"], ["(1 of 5)", "(2 of 5)"], marks=pytest.mark.slow),
        pytest.param(2, ["frozen rank"], ["no sign of life"], marks=pytest.mark.slow),
    ],
)
def test_a_harmed_run_ends_with_the_weights_of_an_unharmed_one(start, unharmed, ranks, kinds, notices):
    expected = unharmed(ranks)
    with start(ranks, faults__simulator_timeout_s=4 * ranks**2, faults__heartbeat_timeout_s=20) as run:
        for kind in kinds:
            run.advance(2)
            run.strike(kind, random.Random(0))
        assert run.finish() == expected
        assert not run.leftovers()
    assert all(notice in run.log.read_text() for notice in notices)
    assert [line["iteration"] for line in read_metrics(run.run)] == list(range(1, 13))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_stopping_two_ranks_leaves_a_run_that_resumes(start, unharmed, how):
    expected = unharmed(2)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    with start(2) as run:
        signal.signal(signal.SIGINT, handler)
        run.advance(3)
        run.family()
        run.driver.send_signal(how)
        assert run.driver.wait(60) == 130
        assert not run.leftovers()
        run.start()
        assert run.finish() == expected
    assert "Traceback" not in run.log.read_text()
