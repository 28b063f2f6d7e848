"""Which of a user's files decide episodes and rewards."""

import shutil
import sys

import pytest

from vla_rl.config import schema
from vla_rl.files import shipped
from vla_rl.plugins import load_plugin, source_files
from vla_rl.sim.registry import find_suite

ENV = """
import gymnasium as gym, numpy as np
class Env(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Box(-1, 1, (2,))
    def __init__(self, model=None): ...
    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_file(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write_file


def test_a_plugin_depends_on_the_users_modules_that_it_imports_whether_or_not_it_has_run(write):
    text = "import sys, os, numpy, vla_rl.errors, files_helper\n"
    text += "sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))\n"
    text += "def reward(rollout):\n    from files_package.inner import value\n"
    plugin = write("rewards/reward.py", text)
    imported = [
        write("files_package/__init__.py"),
        write("files_package/constants.py", "import files_package.inner"),
        write("files_package/inner.py", "from . import constants\nvalue = 1"),
        write("rewards/files_helper.py"),
    ]
    write("files_package/unused.py")
    write("rewards/unused.py")

    assert source_files(f"{plugin}:reward") == (plugin, *imported)
    load_plugin(f"{plugin}:reward", "reward.function")
    assert source_files(f"{plugin}:reward") == (plugin, *imported)


@pytest.mark.parametrize("name", ["grpo", "json:loads", "numpy.linalg:norm", "vla_rl.errors:suggest", "absent.py:f"])
def test_built_in_and_installed_names_have_no_files(name):
    assert source_files(name) == ()


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_a_registered_id_depends_on_its_entry_point_and_wrappers(write, tmp_path):
    registration = "import gymnasium\ngymnasium.register('Files-v0', 'files_robot.env:Env')"
    files = {write("files_robot/__init__.py", registration), write("files_robot/env.py", ENV)}
    wrapper = write("wrapper.py", "def wrap(env): return env")
    sys.path.append(str(tmp_path))

    suite = find_suite("gym:files_robot:Files-v0", schema.Env(wrapper=f"{wrapper}:wrap"))
    assert set(suite.user_files) == files | {wrapper}
    assert set(find_suite("gym:Files-v0").user_files) == files


def test_a_model_file_among_the_arguments_counts(write):
    files = (write("robot.py", ENV), write("arm.xml"))
    assert find_suite(f"gym:{files[0]}:Env", schema.Env(arguments={"model": str(files[1])})).user_files == files


def test_scene_files_are_the_users_unless_they_are_shipped(tmp_path):
    folder = shutil.copytree(shipped("envs") / "tabletop", tmp_path / "scenes")
    assert find_suite(str(folder)).user_files == tuple(sorted(folder.glob("*.yaml"))) != ()
    assert find_suite("tabletop").user_files == ()


def test_a_plugin_gets_the_module_beside_it_as_it_is_now(write):
    def value_in(folder, value):
        write(f"{folder}/files_settings.py", f"VALUE = {value}")
        plugin = write(f"{folder}/reward.py", "from files_settings import VALUE\ndef value(): return VALUE")
        return load_plugin(f"{plugin}:value", "reward.function")()

    assert [value_in("first", 1), value_in("second", 2), value_in("first", 30), value_in("first", 400)] == [
        1,
        2,
        30,
        400,
    ]


def test_an_edited_environment_is_loaded_anew(write):
    for steps in (5, 6):
        file = write("robot.py", f"{ENV}    max_steps = {steps}")
        assert find_suite(f"gym:{file}:Env").tasks[0].max_steps == steps


@pytest.mark.parametrize(
    ("helper", "folder"),
    [
        ("code/src/added.py", "os.path.dirname(__file__) + '/src'"),
        ("common/lib/added.py", "os.path.join(os.path.dirname(__file__), '..', 'common', 'lib')"),
        ("shared/added.py", "str(Path(__file__).parents[1] / 'shared')"),
    ],
)
def test_a_module_in_a_folder_that_is_added_to_the_path_is_followed(write, monkeypatch, helper, folder):
    monkeypatch.delitem(sys.modules, "added", raising=False)
    added = write(helper, "VALUE = 1")
    header = f"import os, sys\nfrom pathlib import Path\nsys.path.insert(0, {folder})\n"
    plugin = write("code/plugin.py", f"{header}import added\ndef value(): return added.VALUE")
    name = f"{plugin}:value"
    assert source_files(name) == (plugin, added)
    assert load_plugin(name, "reward.function")() == 1
    write(helper, "VALUE = 20")
    assert load_plugin(name, "reward.function")() == 20
