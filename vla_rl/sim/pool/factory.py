"""Opening the right kind of pool for a suite."""

from vla_rl.sim.pool.base import EnvPool, PooledSuite, PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Suite, View


def open_pool(suite: Suite, view: View, settings: PoolSettings) -> EnvPool:
    if isinstance(suite, PooledSuite):
        return suite.open_pool(view, settings)
    return WorkerPool(suite, view, settings)
