"""The collector waits for a fuller batch only where that is faster."""

import math
import time

import numpy as np
import pytest

from benchmarks.flops.virtual_collecting import Costs, collect
from tests.support.quiz import QuizSuite
from vla_rl import load_policy
from vla_rl.policies.agent import Agent
from vla_rl.rollout.collector import Collector
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.forecast import Forecast
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode

CHUNK = np.zeros((1, 7))


def collect_ten(costs, waits):
    """Ten episodes of 20 chunks on eight workers, of which two host two."""
    lengths = {Episode(0, seed, 20): 20 for seed in range(10)}
    sizes = {"workers": 8, "episodes_per_worker": 2, "batch_size": 10, "chunk": 1}
    return collect(QuizSuite(), lengths, has_critic=False, costs=costs, waits=waits, **sizes)


def test_with_slow_inference_batches_are_full():
    costs = Costs(batch=0.27, chunk=0.011, start=0.04)
    eager, waiting = (collect_ten(costs, waits) for waits in (False, True))
    assert eager.batches >= 39
    assert waiting.batches <= 22
    assert waiting.seconds < 0.65 * eager.seconds


def test_with_slow_simulators_no_time_goes_to_waiting():
    costs = Costs(batch=0.01, chunk=0.3, start=0.3)
    assert collect_ten(costs, waits=True).seconds == pytest.approx(collect_ten(costs, waits=False).seconds, rel=0.01)


def test_the_forecast_queues_a_workers_messages_and_knows_nothing_at_first():
    forecast = Forecast(workers=2)
    forecast.expect(0, [CHUNK], now=0)
    assert forecast.seconds_until(1, now=0) == math.inf
    forecast.record(0, [2.0])

    forecast.expect(0, [CHUNK, CHUNK], now=10)
    forecast.expect(0, [CHUNK], now=11)
    forecast.expect(1, [CHUNK], now=11)
    assert [forecast.seconds_until(results, now=12) for results in (1, 3, 4, 5)] == [1, 2, 4, math.inf]
    forecast.expect(1, [Episode(0, 0, 1)], now=12)  # no start has been timed
    assert forecast.seconds_until(5, now=12) == math.inf


@pytest.mark.slow
def test_real_workers_fill_slow_batches_and_the_episodes_stay_the_same(checkpoints, monkeypatch):
    agent = Agent(load_policy(checkpoints / "compact"))
    act = agent.act
    batches = []

    def act_slowly(*arguments):
        batches.append(time.sleep(0.2))
        return act(*arguments)

    episodes = [Episode(0, seed, 20) for seed in range(6)]
    with WorkerPool(QuizSuite(), agent.policy.view, PoolSettings(4, 2)) as pool:
        collector = Collector(pool, agent, ["go left"], batch_size=6)
        quick = collector.collect(episodes, 1.0)
        monkeypatch.setattr(agent, "act", act_slowly)
        slow = collector.collect(episodes, 1.0)
    assert len(batches) <= max(len(trajectory.chunks) for trajectory in slow) + 2
    for first, second in zip(quick, slow, strict=True):
        np.testing.assert_array_equal(first.actions, second.actions)
