"""Paths that start with `~`, which a shell leaves alone in quotes, after `=` and in Python."""

import pytest

import vla_rl
from vla_rl import api
from vla_rl.files import expand_home

NO_SUCH_HOME = "~no-such-user"  # as `~/no-such-user` is mistyped


def test_only_a_home_that_exists_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand_home("~/runs") == tmp_path / "runs"
    monkeypatch.chdir(tmp_path)
    (tmp_path / NO_SUCH_HOME).mkdir()
    assert str(expand_home(f"{NO_SUCH_HOME}/runs")) == f"{NO_SUCH_HOME}/runs"


@pytest.mark.parametrize(
    "call",
    [
        lambda: api.metrics(NO_SUCH_HOME),
        lambda: api.evaluate(NO_SUCH_HOME, "out"),
        lambda: api.merge(NO_SUCH_HOME, "out"),
        lambda: api.compare(NO_SUCH_HOME, NO_SUCH_HOME, "out"),
        lambda: vla_rl.make_env(NO_SUCH_HOME),
    ],
)
def test_a_path_in_no_users_home_is_named(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(vla_rl.UserError, match=NO_SUCH_HOME):
        call()
