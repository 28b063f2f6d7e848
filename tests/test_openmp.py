"""Importing vla_rl stops torch's idle threads from spinning."""

import os
import re
import subprocess
import sys

import pytest


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(("given", "expected"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_the_default_is_set_without_loading_torch_and_the_users_value_wins(given, expected):
    code = "import os, sys, vla_rl; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    assert run_python(code, **given).stdout.split() == [expected, "False"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads libgomp's report")
@pytest.mark.parametrize(("code", "spins"), [("from vla_rl import load_policy", False), ("import torch, vla_rl", True)])
def test_openmp_takes_it_unless_torch_came_first(code, spins):
    report = run_python(code, OMP_DISPLAY_ENV="VERBOSE").stderr
    spin_count = int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", report)[1])
    assert (spin_count > 0) == spins
