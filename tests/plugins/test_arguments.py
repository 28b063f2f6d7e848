"""A plug-in's arguments arrive as text, and are read by what its parameters take."""

import pytest

from vla_rl.plugins import parse_arguments


def plugin(hard=False, strict: bool | None = None, name: str | None = None, mode="fast", cap=None, **others): ...


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("hard", "no", False),
        ("hard", "On", True),
        ("strict", "off", False),
        ("name", "007", "007"),
        ("mode", "off", "off"),
        ("cap", "007", 7),
        ("other", "False", False),
    ],
)
def test_an_argument_has_its_parameters_type(name, typed, expected):
    value = parse_arguments(plugin, {name: typed})[name]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(("name", "typed"), [("hard", "None"), ("cap", "None"), ("other", "no")])
def test_a_negative_word_that_stays_text_is_named(name, typed):
    with pytest.warns(UserWarning, match=f"{name} is passed as the text '{typed}'.*false or null"):
        assert parse_arguments(plugin, {name: typed}) == {name: typed}
