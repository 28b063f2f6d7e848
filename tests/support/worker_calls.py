"""Functions for `WorkerPool.map`. They live here because a worker must be able to import them."""

import os
import signal
import sys
import time
from typing import NamedTuple


class WorkerInfo(NamedTuple):
    node_resources: dict[str, float]
    pid: int
    loaded_torch: bool


def loaded_packages(simulator, episode):
    """Render a frame, and return the top-level packages that the worker has imported by then."""
    simulator.start(episode).image("scene")
    return {name.partition(".")[0] for name in sys.modules}


def describe_ray_worker(simulator, _):
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    return WorkerInfo(resources, os.getpid(), "torch" in sys.modules)


def double(simulator, number):
    return 2 * number


def fail(simulator, message):
    raise KeyError(message)


def die(simulator, status):
    os._exit(status)


def hang(simulator, _):
    time.sleep(600)


def crash(simulator, _):
    os.kill(os.getpid(), signal.SIGSEGV)
