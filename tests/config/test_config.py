from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support import key_table
from vla_rl import UserError
from vla_rl.config.recipes import flatten, load_config, shipped_recipes
from vla_rl.config.schema import Config


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_reads_back_from_its_dump(name, tmp_path):
    config = load_config(name)
    (tmp_path / "dump.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert flatten(load_config(str(tmp_path / "dump.yaml"))) == flatten(config) != flatten(Config())


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("learner.lr=1e-4", 1e-4),
        ("run.seed=010", 10),
        ("run.dir=a: b #1", "a: b #1"),
        ("run.dir=2026-01-01", "2026-01-01"),
        ("env.tasks=3", [3]),
        ("env.tasks=0,2", [0, 2]),
        ("env.tasks=[1, lift_red_block]", [1, "lift_red_block"]),
        ("env.tasks=all", None),
        ("algo.dual_clip=null", None),
        ("policy.eval_transform=False", False),
    ],
)
def test_overrides_as_people_type_them(override, expected):
    assert flatten(load_config("quickstart", [override]))[override.partition("=")[0]] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["run.sede=1"], "unknown key 'run.sede'. Did you mean 'seed'"),
        (["lerner.lr=1"], "Did you mean 'learner'"),
        (["seed=1"], "section.key=value"),
        (["learner.lr=-1"], "learner.lr is '-1'.*greater than 0"),
        (["learner.lr=nan"], "finite"),
        (["algo.name=sac"], "Choose from: ppo, grpo"),
        (["algo.name=grpo", "algo.group_size=1"], "algo.group_size"),
        (["algo.name=grpo", "rollout.episodes=12"], "multiple of algo.group_size"),
        (["rollout.episodes=1", "learner.ranks=2"], "at least learner.ranks"),
        (["tune.vision=frozen", "tune.language=frozen", "tune.head=frozen"], "every part is frozen"),
        (["env.tasks=[]"], "env.tasks"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(None, overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"run:\n  seed: 1\n  seed: 2\n", "line 3: 'seed' is given twice"),
        (b"a: &a [1]\nb: *a\n", "aliases"),
        (b"run: 3\n", "run is a section"),
        (b"- run\n", "key: value"),
        (b"run:\n  dir: caf\xe9\n", "Save it as UTF-8"),
        (b"run: !!python/object/apply:os.getcwd []\n", "could not determine a constructor"),
        (b"a: " + b"[" * 5000, "cannot be read as YAML"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(8),
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.yaml.*{message}"):
        load_config(str(tmp_path / "bad.yaml"))


@given(
    st.sampled_from(sorted(flatten(Config()))),
    st.text() | st.from_regex(r"[\[\]{}~!,:&*'0-9a-e. -]{0,12}", fullmatch=True),
)
def test_any_override_is_taken_or_refused_by_name(key, value):
    with suppress(UserError):
        others = flatten(load_config(None, [f"{key}={value}"])) | {key: flatten(Config())[key]}
        assert others == flatten(Config())


def test_the_manual_lists_todays_keys():
    assert key_table.PAGE.read_text() == key_table.expected_page(), "run `make docs`"
