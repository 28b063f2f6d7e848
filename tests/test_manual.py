"""The manual's links lead somewhere, its keys exist, and its commands work."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support import words
from vla_rl.cli.arguments import split_settings
from vla_rl.config.recipes import flatten, load_config
from vla_rl.config.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def commands(page):
    """Those in indented blocks, without their comments. Synopses, which have capitals, are left out."""
    lines = re.findall(r"^    ((?:train-vla|vla-rl) .*)", page.read_text().replace("\\\n", " "), re.MULTILINE)
    found = [shlex.split(line.replace("train-vla", "vla-rl train"), comments=True)[1:] for line in lines]
    return [command for command in found if not re.search("RECIPE|ADAPTER|DIR|CHECKPOINT|SUITE", " ".join(command))]


@each_page
def test_links_keys_and_recipes_exist(page):
    text, keys = page.read_text(), flatten(Config())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor
    for key in re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_0-9]+)[`=]", text):
        assert key in keys or key.endswith((".py", ".json", ".md", ".predict")), key
    for name, *arguments in commands(page):
        if name in ("train", "doctor", "config"):
            recipe, overrides = split_settings(arguments)
            load_config(recipe or "quickstart", overrides)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/rewards.md", "docs/demonstrations.md", "docs/evaluation.md"])
def test_the_commands_run(page, quickstart, cli, tmp_path, monkeypatch):
    """Cut short, and without those that need published weights or your own data."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/quickstart").symlink_to(quickstart)
    short = words(
        run__iterations=1, sft__steps=2, demos__episodes=5, rollout__episodes=8, eval__episodes=1, eval__videos=0
    )
    runnable = [command for command in commands(ROOT / page) if "libero" not in " ".join(command).lower()]
    assert runnable
    for command in runnable:
        cli(*command, *([] if command[0] in ("merge", "list") else short))
