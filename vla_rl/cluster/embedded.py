"""Getting a Ray: a private instance that listens on loopback only and contacts nothing, or a cluster by its address."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from vla_rl.errors import UserError

# Ray reads some of these when it is imported.
_QUIET = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, do not copy the working directory and rebuild its venv
    "RAY_USAGE_STATS_ENABLED": "0",
}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too
SETTINGS = _QUIET | _LOOPBACK | {"RAY_AUTH_MODE": "token"}
_TEMP_DIR_LIMIT = 43  # a socket's path has 107 bytes, and Ray adds up to 64


@contextmanager
def confine_to_loopback() -> Iterator[str]:
    """Ray nodes that start inside this block stay on loopback. Yields a folder for their files."""
    if "ray" in sys.modules and any(os.environ.get(key) != value for key, value in SETTINGS.items()):
        raise UserError("Ray was imported before vla-rl could confine it to loopback. Train before importing ray.")
    os.environ.update(SETTINGS)
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # else Ray writes one to the home folder
    from ray._private.node import Node

    parent = None if len(tempfile.gettempdir()) + len("/ray-12345678") <= _TEMP_DIR_LIMIT else "/tmp"
    folder = tempfile.mkdtemp(prefix="ray-", dir=parent)
    janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), folder]
    with (
        subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True),
        # The dashboard's process queries cloud metadata addresses, even with the dashboard switched off.
        mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        yield folder


@contextmanager
def embedded_ray(cpus: int, gpus: int, store_bytes: int = 200 * 2**20) -> Iterator[None]:
    with (
        confine_to_loopback() as folder,
        _connected("local", num_cpus=cpus, num_gpus=gpus, object_store_memory=store_bytes, _temp_dir=folder),
    ):
        yield


def existing_ray(address: str) -> AbstractContextManager[None]:
    """The cluster's own settings, such as its token, come from the environment."""
    os.environ.update(_QUIET)
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            # Ray itself would keep trying for minutes.
            with socket.create_connection((host, int(port)), timeout=10) as probe:
                os.environ.update(_LOOPBACK if probe.getpeername()[0].startswith(("127.", "::1")) else {})
        except OSError as error:
            raise UserError(f"No Ray cluster answers at {address} ({error}). Check cluster.address.") from None
    return _connected(address)


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        raise UserError("This process is already connected to Ray. Call ray.shutdown(), and set cluster.address.")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR, **options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(f"Cannot connect to Ray ({address}): {error}") from None
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)  # Ray's exits without a word
        yield
    finally:
        ray.shutdown()
