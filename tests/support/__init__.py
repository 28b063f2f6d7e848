"""Helpers for the tests: tiny checkpoints, a one-step simulator, and ways to drive the commands."""

import json
import os
from pathlib import Path


def reference(name):
    """Return a file or folder of outputs that the upstream projects' own code computed, or skip the test."""
    import pytest  # simulator workers import this package too, and start faster without pytest

    root = os.environ.get("VLA_RL_REFERENCE")
    if not root:
        pytest.skip("VLA_RL_REFERENCE is unset: the reference data is third-party, and is not in the repository")
    return Path(root, name).resolve()


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def words(**settings):
    """Return the settings as a command's overrides: `run__seed=1` becomes "run.seed=1"."""
    return [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
