import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import words

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_trains_away_from_the_checkout(tmp_path):
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True)
    data_files = [path for path in (ROOT / "vla_rl").rglob("*.*") if path.suffix not in (".py", ".pyc")]
    assert data_files
    assert [path for path in data_files if not (site / path.relative_to(ROOT)).exists()] == []
    code = f"import sys, vla_rl.cli as cli; assert cli.__file__.startswith({str(site)!r}); sys.exit(cli.train_main())"
    settings = words(
        run__iterations=1, demos__episodes=1, sft__steps=2, rollout__episodes=4, eval__episodes=1, eval__videos=1
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", code, *settings], cwd=tmp_path, env=environment, check=True)
    assert "<video" in (tmp_path / "checkpoints/quickstart/report.html").read_text()


@pytest.mark.parametrize(
    ("module", "setting", "extra"),
    [("sim.libero.stock", "env.suite=libero_10", "libero"), ("reporting.trackers", "log.wandb=robots", "wandb")],
)
def test_a_missing_extra_is_named(cli, monkeypatch, tmp_path, module, setting, extra):
    monkeypatch.setattr(f"vla_rl.{module}.find_spec", lambda name: None)
    assert f"`{extra}` extra" in cli("train", setting, run__dir=tmp_path, status=2)
