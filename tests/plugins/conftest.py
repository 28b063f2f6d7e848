import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


@pytest.fixture(scope="package")
def example_site(tmp_path_factory):
    """Build and install `examples/plugin` with pip, into a folder that nothing imports from yet."""
    site = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLE], check=True)
    return site


@pytest.fixture
def installed(example_site, monkeypatch):
    """Let this process and its workers find the example package. Return its recipe."""
    monkeypatch.syspath_prepend(example_site)
    monkeypatch.setenv("PYTHONPATH", str(example_site), prepend=os.pathsep)
    return EXAMPLE / "recipe.yaml"
