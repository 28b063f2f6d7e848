import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from vla_rl import UserError
from vla_rl.cluster import embedded


@pytest.mark.parametrize("release", ["2.54.1", "2.62.0", "3.0.0.dev0"])
def test_an_unknown_ray_is_refused_before_anything_starts(monkeypatch, release):
    def start(*arguments, **options):
        pytest.fail("something was started")

    monkeypatch.setattr(embedded, "version", lambda name: release)
    monkeypatch.setattr(embedded, "_make_temp_dir", start)
    monkeypatch.setattr(embedded, "_connect", start)
    environment = dict(os.environ)
    with pytest.raises(UserError, match=f"Ray {release} .* set cluster.address"), embedded.embedded_ray(1, 0):
        pass
    assert dict(os.environ) == environment


def test_every_ray_that_pip_may_choose_can_be_confined():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = {requirement.name: requirement for requirement in map(Requirement, project["dependencies"])}
    assert requirements["ray"].specifier == embedded.CONFINABLE_RAY
