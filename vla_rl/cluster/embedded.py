"""Starts a private Ray instance that listens on loopback only and contacts nothing, or connects to a cluster."""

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
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

from packaging.specifiers import SpecifierSet

from vla_rl.errors import UserError

# Ray reads some of these when it is imported.
_COMMON_ENV = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, do not copy the working directory and rebuild its venv
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the default of newer releases. Older ones warn unless it is set
}
_LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, this binds to loopback on Linux too
SETTINGS = _COMMON_ENV | _LOOPBACK_ENV | {"RAY_AUTH_MODE": "token"}
_TEMP_DIR_LIMIT = 43  # a socket's path has 107 bytes, and Ray adds up to 64
# The releases in which the settings above and the patch below are known to hold. Before adding one, read in its source
# that `Node.start_api_server` alone starts the dashboard, and that these variables are still read.
CONFINABLE_RAY = SpecifierSet(">=2.55,<2.62")


@contextmanager
def confine_to_loopback() -> Iterator[str]:
    """Keep the Ray nodes that start inside this block on loopback, and yield a folder for their files."""
    _require_confinable_ray()
    if "ray" in sys.modules and any(os.environ.get(key) != value for key, value in SETTINGS.items()):
        raise UserError("Ray was imported before vla-rl could confine it to loopback. Train before importing ray.")
    os.environ.update(SETTINGS)
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # else Ray writes one to the home folder
    from ray._private.node import Node

    folder = _make_temp_dir()
    janitor_command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), folder]
    with (
        subprocess.Popen(janitor_command, stdin=subprocess.PIPE, start_new_session=True),
        # The dashboard's process queries cloud metadata addresses, even with the dashboard switched off.
        mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        yield folder


def _require_confinable_ray() -> None:
    installed = version("ray")
    if not CONFINABLE_RAY.contains(installed, prereleases=False):
        raise UserError(
            f"vla-rl does not start Ray {installed} by itself, since it is not known to stay on loopback and to "
            f"contact nothing. Run: pip install 'ray{CONFINABLE_RAY}'. Or start a cluster, and set cluster.address."
        )


def _make_temp_dir() -> str:
    """Make a folder whose path is short enough for Ray's sockets."""
    default_fits = len(tempfile.gettempdir()) + len("/ray-12345678") <= _TEMP_DIR_LIMIT
    return tempfile.mkdtemp(prefix="ray-", dir=None if default_fits else "/tmp")


@contextmanager
def embedded_ray(cpus: int, gpus: int, store_bytes: int = 200 * 2**20) -> Iterator[None]:
    """Run a private Ray instance for the length of the block. `store_bytes` is the size of its object store."""
    with (
        confine_to_loopback() as folder,
        _connect("local", num_cpus=cpus, num_gpus=gpus, object_store_memory=store_bytes, _temp_dir=folder),
    ):
        yield


def existing_ray(address: str) -> AbstractContextManager[None]:
    """Connect to a running cluster. Its own settings, such as its token, come from the environment."""
    os.environ.update(_COMMON_ENV)
    if address != "auto":
        head_ip = _probe(address)
        if head_ip.startswith(("127.", "::1")):
            os.environ.update(_LOOPBACK_ENV)
    return _connect(address)


def _probe(address: str) -> str:
    """Return the IP address that answers at `host:port`. If none does, Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), timeout=10) as connection:
            return connection.getpeername()[0]
    except OSError as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). Check cluster.address.") from None


@contextmanager
def _connect(address: str, **options: Any) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        raise UserError("This process is already connected to Ray. Call ray.shutdown(), and set cluster.address.")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR, **options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(f"Cannot connect to Ray ({address}): {error}") from None
        if signal.getsignal(signal.SIGTERM) is not sigterm_handler:
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's own handler exits without a message
        yield
    finally:
        ray.shutdown()
