"""A private Ray instance that listens on loopback only and contacts nothing."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from vla_rl.errors import UserError

# Ray reads the first two when it is imported.
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, do not copy the working directory and rebuild its venv
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}
_TEMP_DIR_LIMIT = 43  # a socket's path has 107 bytes, and Ray adds up to 64


@contextmanager
def embedded_ray(cpus: int, gpus: int) -> Iterator[None]:
    if "ray" in sys.modules and any(os.environ.get(key) != value for key, value in _SETTINGS.items()):
        raise UserError("Ray was imported before vla-rl could confine it to loopback. Train before importing ray.")
    os.environ.update(_SETTINGS)
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # else Ray writes one to the home folder
    import ray
    from ray._private.node import Node

    parent = None if len(tempfile.gettempdir()) + len("/ray-12345678") <= _TEMP_DIR_LIMIT else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as folder:
        try:
            # The dashboard's process queries cloud metadata addresses, even with the dashboard switched off.
            with mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=200 * 2**20,  # it carries only messages: frames stay on their rank
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield
        finally:
            ray.shutdown()
