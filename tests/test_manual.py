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
    """Return the arguments of each command in a page's indented blocks. Synopses, which have capitals, are left out."""
    text = page.read_text().replace("\\\n", " ")
    found = []
    for line in re.findall(r"^    ((?:train-vla|vla-rl) .*)", text, re.MULTILINE):
        _, *arguments = shlex.split(line.replace("train-vla", "vla-rl train"), comments=True)
        if not re.search("DATASET|RECIPE|ADAPTER|DIR|CHECKPOINT|SUITE", " ".join(arguments)):
            found.append(arguments)
    return found


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_links_keys_and_recipes_exist(page):
    text = page.read_text()
    keys = {".".join(key.split(".")[:2]) for key in flatten(Config())}
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            assert anchor in anchors(linked), anchor
    for key in re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_0-9]+)[`=]", text):
        assert key in keys or key.endswith((".py", ".json", ".md", ".predict")), key
    for name, *arguments in commands(page):
        if name in ("train", "doctor", "config"):
            recipe, overrides = split_settings(arguments)
            load_config(recipe or "quickstart", overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/own_robot.md",
        "docs/rewards.md",
        "docs/demonstrations.md",
        "docs/evaluation.md",
        "docs/publishing.md",
    ],
)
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
        cli(*command, *([] if command[0] in ("merge", "list", "render", "report", "publish") else short))
