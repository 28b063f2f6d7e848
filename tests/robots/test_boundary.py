"""What an environment gives is read in one way, be it a single one, a batch or a remote robot."""

import itertools
import os
import resource
import signal
import sys
import warnings
from contextlib import closing, nullcontext
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import VectorEnv
from PIL import Image

from tests.remote.without_network import describe_remotely, play_remotely
from tests.robots.odd_envs import Falls, FindsGoal, Plain
from vla_rl import UserError, make_env, make_vector_env
from vla_rl.config import schema
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.registry import find_suite
from vla_rl.sim.remote.client import ClientError

FILE = "gym:tests.robots.odd_envs"
NO_CAMERAS = View((), 8)
WAYS = ("single", "batched", "remote")
_numbers = itertools.count()


def suite_of(factory):
    """Return a name by which this process finds a class or a function."""
    module = sys.modules.setdefault("made_by_tests", ModuleType("made_by_tests"))
    name = f"Env{next(_numbers)}"
    setattr(module, name, factory)
    return f"gym:made_by_tests:{name}"


def variant(**attributes):
    return type("Variant", (Plain,), attributes)


def third_step(state=(0.0, 0.0), reward=0.0, terminated=False, truncated=False, info=None):
    """Return an environment whose third step gives these values."""

    def step(self, action):
        ordinary = Plain.step(self, action)
        stated = {"success": False} if info is None else info
        return (state, reward, terminated, truncated, stated) if self.steps == 3 else (*ordinary[:4], {})

    return variant(step=step)


class BatchOfOne(VectorEnv):
    """Unlike gymnasium's own batches, it converts nothing."""

    def __init__(self, env):
        self.env = env
        self.num_envs = 1
        self.metadata = {"autoreset_mode": "NextStep"}
        self.single_action_space = env.action_space
        self.max_steps = env.max_steps
        self.render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        return tuple(map(self.batched, self.env.reset(seed=seed)))

    def step(self, actions):
        return tuple(map(self.batched, self.env.step(actions[0])))

    def render(self):
        return [self.env.render()]

    def batched(self, value):
        if isinstance(value, dict):
            return {key: self.batched(item) for key, item in value.items()}
        return value[None] if isinstance(value, torch.Tensor) else np.array([value])


def play(way, factory, view=NO_CAMERAS, chunk=2, max_steps=None, **keys):
    """Play an episode of zero actions. Return its length, whether it succeeded, and its last images."""
    if way == "remote":
        result = play_remotely(factory, RobotOptions(**keys), view, chunk, max_steps)
        return result.steps, result.ending is Ending.SUCCESS, list(result.images)
    name = suite_of(factory if way == "single" else lambda: BatchOfOne(factory()))
    with make_env(name, cameras=view.cameras, image_size=view.size, max_steps=max_steps, **keys) as env:
        env.reset(seed=0)
        for steps in itertools.count(1):
            observation, _, terminated, truncated, info = env.step(np.zeros(2))
            if terminated or truncated:
                return steps, info["success"], list(observation["images"].values())


@pytest.mark.filterwarnings("ignore:An episode ended")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("key", ["success", "is_success"])
def test_plain_flags_are_read(way, key):
    for kind in (bool, int, float, np.bool_, np.float32, torch.tensor, lambda flag: np.array([flag])):
        assert play(way, third_step(info={key: kind(True)}))[:2] == (3, True)
        assert play(way, third_step(info={key: kind(False)}))[:2] == (5, False)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("values", "message"),
    [
        *(({"info": {"success": flag}}, r"info\['success'\]") for flag in (np.nan, "False", 0.5, -1, [True, False])),
        ({"info": {"is_success": torch.tensor(np.nan)}}, "is_success"),
        ({"terminated": np.nan}, "terminated"),
        ({"truncated": "no"}, "truncated"),
        *(({"reward": reward}, "reward") for reward in (np.nan, np.inf, "high", [1.0, 2.0])),
        *(({"state": state}, "state") for state in ([0, np.nan], [0, 1e39], [0.0], ["a", "b"])),
    ],
)
def test_senseless_values_are_refused_by_name(way, values, message):
    with pytest.raises(UserError, match=message) as refusal:
        play(way, third_step(**values), chunk=3)
    assert way == "remote" or "gym:made_by_tests:Env" in str(refusal.value)  # a pool names a robot by its address


@pytest.mark.parametrize("way", WAYS)
def test_success_is_never_guessed(way):
    with pytest.warns(UserWarning, match=r"env\.success_key.*env\.success_rule=terminal_reward"):
        assert play(way, Falls)[:2] == (3, False)
    with pytest.warns(UserWarning, match=r"no info\['success'\]"):
        assert play(way, third_step(info={"solved": True}))[:2] == (5, False)
    with pytest.warns(UserWarning, match="its only positive reward"):
        assert play(way, FindsGoal, chunk=2)[:2] == (3, True)
    with pytest.warns(UserWarning, match="its only positive reward"):
        assert play(way, Falls, chunk=3)[:2] == (3, False)

    with warnings.catch_warnings(action="error"):
        assert play(way, Falls, success_rule="terminal_reward")[:2] == (3, True)
        assert play(way, FindsGoal, success_rule="info")[:2] == (3, False)
        denied = third_step(reward=1.0, terminated=True)
        assert play(way, denied, success_rule="terminal_reward")[:2] == (3, False)
        assert play(way, third_step(info={"log": {"solved": True}}), success_key="log.solved")[:2] == (3, True)
        assert play(way, third_step(info={"is_success": {"task": True}}))[:2] == (3, True)
        assert play(way, third_step(info={"is_success": {"task": False, "grasp": True}}), chunk=3)[:2] == (5, False)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rule", ["sparse_reward", "terminal_reward", "info"])
def test_a_mistyped_success_key_is_named(way, rule):
    with pytest.warns(UserWarning, match=r"no info\['sucess'\].*env\.success_key"):
        play(way, third_step(info={"success": True}), success_key="sucess", success_rule=rule)


@pytest.mark.parametrize("way", WAYS)
def test_tensors_that_need_a_gradient_are_read(way):
    values = torch.ones(2, requires_grad=True) * 2
    assert play(way, third_step(state=values, reward=values.sum(), terminated=torch.tensor(True)))[:2] == (3, False)


@pytest.mark.parametrize("way", WAYS)
def test_render_may_give_any_plain_kind_of_image(way):
    orange = np.tile(np.uint8([255, 102, 0]), (12, 16, 1))
    frames = [
        orange / 255,
        orange.astype(np.float32),
        orange.astype(np.int64),
        orange.transpose(2, 0, 1),
        np.dstack([orange, orange[..., :1]]),
        torch.from_numpy(orange)[None],
        Image.fromarray(orange),
    ]
    for frame, colour in [*((frame, [255, 102, 0]) for frame in frames), (orange[..., 1], [102] * 3)]:
        _, _, (image,) = play(way, variant(render=lambda self, frame=frame: frame), View(("scene",), 8))
        np.testing.assert_array_equal(image, np.tile(colour, (8, 8, 1)))

    for frame in (orange / 255 - 0.5, orange * np.nan, "text", np.zeros((9000, 2, 3), np.uint8)):
        with pytest.raises(UserError, match=r"render\(\)"):
            play(way, variant(render=lambda self, frame=frame: frame), View(("scene",), 8))


@pytest.mark.parametrize("way", ["single", "remote"])
@pytest.mark.parametrize(
    ("factory", "steps"),
    [
        (lambda: gym.wrappers.TimeLimit(variant(max_steps=None)(), 500), 500),
        (lambda: gym.Wrapper(gym.wrappers.TimeLimit(Plain(), 9)), 9),
        (variant(max_steps=None), 200),
        (variant(max_steps=np.inf), 200),
        (variant(max_steps=7.0), 7),
        (variant(max_steps=None, _max_episode_steps=np.int64(300)), 300),
    ],
)
def test_the_step_limit_is_the_one_stated(way, factory, steps):
    assert play(way, factory)[0] == steps


class Slow(Plain):
    """It succeeds at its 30th step."""

    def step(self, action):
        return *super().step(action)[:4], {"success": self.steps >= 30}


class StopsItself(Plain):
    def step(self, action):
        return *super().step(action)[:3], self.steps >= self.max_steps, {"success": False}


def limited():
    return gym.Wrapper(gym.wrappers.TimeLimit(Slow(), 20))


@pytest.mark.filterwarnings("error:The step limit")
@pytest.mark.parametrize(
    ("way", "factory"),
    [
        ("single", limited),
        ("single", lambda: gym.wrappers.TimeLimit(limited(), 20)),
        ("single", lambda: gym.vector.SyncVectorEnv([limited] * 2)),
        ("remote", limited),
    ],
)
def test_the_episodes_limit_replaces_a_time_limit(way, factory):
    outcomes = [play(way, factory, max_steps=limit)[:2] for limit in (None, 10, 25, 100)]
    assert outcomes == [(20, False), (10, False), (25, False), (30, True)]


@pytest.mark.parametrize("way", ["single", "remote"])
def test_an_inner_time_limit_holds_until_another_limit_is_set(way):
    outcomes = [play(way, lambda: gym.wrappers.TimeLimit(limited(), 50), max_steps=limit)[:2] for limit in (None, 40)]
    assert outcomes == [(20, False), (30, True)]


@pytest.mark.parametrize(
    "factory",
    [limited, lambda: gym.vector.AsyncVectorEnv([limited], context="fork")],
)
def test_a_reused_environment_has_each_episodes_limit(factory):
    suite = find_suite(suite_of(factory))
    outcomes = []
    with closing(suite.open((), 8)) as simulator:
        for limit in (100, 20, 25):
            runner = EpisodeRunner(simulator, Episode(0, 0, limit), suite)
            runner.run_chunk(np.zeros((100, 2)))
            outcomes.append((runner.steps, runner.success))
            del runner
    assert outcomes == [(30, True), (20, False), (25, False)]


@pytest.mark.parametrize("way", WAYS)
def test_a_limit_that_cannot_be_raised_is_named(way):
    with pytest.warns(UserWarning, match="step limit is 100, .* after 5 steps"):
        assert play(way, StopsItself, max_steps=100)[0] == 5
    with warnings.catch_warnings(action="error"):
        assert [play(way, StopsItself, max_steps=limit)[0] for limit in (None, 3)] == [5, 3]


@pytest.mark.parametrize("limit", [0, -1, np.nan, "50", 10**9])
def test_an_attribute_that_is_no_step_limit_is_passed_over(limit, capsys):
    factory = variant(max_steps=None, max_episode_steps=limit)
    with pytest.warns(UserWarning, match="max_episode_steps is .* not read"):
        assert play("single", factory)[0] == 200
    assert play("remote", factory, chunk=200)[0] == 200
    assert "max_episode_steps is" in capsys.readouterr().err


def test_a_rate_may_be_a_text_and_a_senseless_one_is_passed_over():
    assert find_suite(suite_of(variant(metadata={"render_fps": "30"}))).robot.control_hz == 30
    for rate in (-1, "fast", np.inf):
        with pytest.warns(UserWarning, match="render_fps.*not read"):
            assert find_suite(suite_of(variant(metadata={"render_fps": rate}))).robot.control_hz is None


def saying(observed=None, first_info=None, later_info=None, **attributes):
    """Return an environment with these entries in every observation, in its reset's `info` and in its first step's."""

    def reset(self, *, seed=None, options=None):
        return {"state": Plain.reset(self, seed=seed)[0], **(observed or {})}, first_info or {}

    def step(self, action):
        state, *outcome, info = Plain.step(self, action)
        return {"state": state, **(observed or {})}, *outcome, info | ((self.steps == 1 and later_info) or {})

    return variant(reset=reset, step=step, observation_space=None, **attributes)


def last_instruction(way, factory, **keys):
    if way == "remote":
        return play_remotely(factory, RobotOptions(**keys), NO_CAMERAS).instruction
    with make_env(suite_of(factory if way == "single" else lambda: BatchOfOne(factory())), cameras=[], **keys) as env:
        env.reset(seed=0)
        return [env.step(np.zeros(2))[4]["instruction"] for _ in range(3)][-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("factory", "keys"),
    [
        (saying({"task": "go"}, later_info={"task": "go-v3"}), {}),
        (saying({"task": "go"}, {"task": 3}, {"task": 3}), {}),
        (saying({"task": "go"}, {"task": 3}, {"task": "go-v3"}), {"instruction_key": "task"}),
        (saying(later_info={"language_instruction": "go"}), {}),
        (saying(later_info={"prompt": b"go"}), {}),
        (saying(first_info={"task_description": "go", "task": "go-v3"}), {}),
        (saying(None, {"meta": {"lang": "wait"}}, {"meta": {"lang": "go"}}), {"instruction_key": "meta.lang"}),
    ],
)
def test_the_instruction_is_read_from_one_entry(way, factory, keys):
    assert last_instruction(way, factory, **keys) == "go"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("factory", "unread"),
    [
        (saying({"task": "pick", "instruction": "go"}), r"obs\['task'\] is not read"),
        (saying({"instruction": "go"}, {"prompt": "You are a robot."}), r"info\['prompt'\] is not read"),
        (saying({"task": "go"}, later_info={"instruction": "stop"}), r"info\['instruction'\] is not read"),
        (saying({"task": "go", "instruction": np.arange(4)}), r"obs\['instruction'\] is not text"),
        (saying(None, {"instruction": "go"}, {"instruction": 7, "prompt": "go"}), None),
        (saying(None, {"task": "pick"}, {"instruction": "go"}), r"does not read the texts info\['task'\]"),
    ],
)
def test_a_text_that_is_passed_over_is_named(way, factory, unread):
    # A robot sends only the texts of a chunk's earlier steps, so it hides the number.
    with pytest.warns(UserWarning, match=unread) if unread or way != "remote" else nullcontext():
        assert last_instruction(way, factory) == "go"


@pytest.mark.parametrize("way", ["single", "remote"])
def test_a_tasks_name_does_not_replace_its_instruction(way):
    factory = saying({"task": "a"}, tasks={"a": "go left"}, __init__=lambda self, task: None)
    assert last_instruction(way, factory) == "go left"


@pytest.mark.parametrize("way", ["single", "remote"])
def test_what_may_be_a_tasks_id_does_not_replace_its_instruction(way):
    factory = saying({"task": "reach-v2"}, tasks={"a": "go left"}, __init__=lambda self, task: None)
    with pytest.warns(UserWarning, match=r"does not read the texts obs\['task'\].*env\.instruction_key"):
        assert last_instruction(way, factory) == "go left"
    assert last_instruction(way, factory, instruction_key="task") == "reach-v2"


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_tasks_that_cannot_be_chosen_are_named(monkeypatch, capsys):
    with_tasks = variant(tasks={"a": "go left", "b": "go right"})
    monkeypatch.setitem(gym.registry, "Tasks-v0", gym.envs.registration.EnvSpec("Tasks-v0", with_tasks))
    with pytest.warns(UserWarning, match="`tasks` of its Variant are not read"):
        assert [task.name for task in find_suite("gym:Tasks-v0").tasks] == ["Tasks-v0"]
    with pytest.warns(UserWarning, match="`tasks` of its Variant are not read"):
        find_suite(suite_of(lambda: gym.vector.SyncVectorEnv([with_tasks])))
    play("remote", lambda: gym.make("Tasks-v0"))
    assert "`tasks` are not read" in capsys.readouterr().err


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_stack_of_grey_frames_is_not_taken_for_colours(size):
    def stacked():
        env = Plain()
        env.observation_space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
        env.reset = lambda seed=None, options=None: (np.zeros((8, 8, 3), np.uint8), {})
        return gym.wrappers.FrameStackObservation(gym.wrappers.GrayscaleObservation(env), size)

    for factory in (stacked, lambda: gym.vector.SyncVectorEnv([stacked] * 2)):
        with pytest.warns(UserWarning, match="not a stack of frames"):
            assert find_suite(suite_of(factory)).robot.cameras == ()
    with pytest.warns(UserWarning, match="not a stack of frames"):
        assert describe_remotely(stacked, RobotOptions())[1].robot.cameras == ()
    with pytest.raises(UserError, match="not a stack of frames"):
        make_env(suite_of(stacked), image_keys={"scene": "observation"})


def test_a_batch_has_its_environments_unregistered_time_limit():
    name = suite_of(lambda: gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Plain(), 500)]))
    assert find_suite(name).tasks[0].max_steps == 500


def test_a_limit_that_stands_for_none_can_be_replaced():
    name = suite_of(variant(max_steps=sys.maxsize))
    with pytest.raises(UserError, match=r"1,000,000.*env\.max_steps"):
        find_suite(name)
    assert find_suite(name, schema.Env(max_steps=50)).tasks
    make_env(name, max_steps=50).close()


class OldGym:
    action_space = Plain.action_space

    def step(self, action): ...


def observing(observation):
    return variant(reset=lambda self, seed=None: (observation, {}))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (OldGym, "not a gymnasium.Env.*shimmy"),
        (variant(reset=lambda self: np.zeros(2)), "should take a `seed`"),
        (variant(step=lambda self, action: (np.zeros(2), 0.0, False, {})), "terminated, truncated.*shimmy"),
        (variant(step=lambda self, action: None), "step should return"),
        (variant(step=lambda self, action: (np.zeros(2), 0.0, False, False, None)), "should be a dict"),
        (lambda: None, "Return the environment"),
        (Plain(), "Name a class or a function"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(0), "sys.exit"),
        (variant(action_space=None), "Box with one axis"),
        (variant(action_space=gym.spaces.Box(-1, 1, (5000,))), "4,096"),
        (variant(tasks="reach"), "`tasks`"),
        (variant(tasks={"reach": {"goal": 1}}), "`tasks`"),
        (variant(tasks=["reach"]), "called with a task's name"),
        (observing(np.broadcast_to(np.uint8(0), (10**5, 10**5, 3))), "8,192 pixels"),
        (observing(np.broadcast_to(0.0, 10**10)), "100,000"),
    ],
)
def test_environments_that_cannot_run_are_named(factory, message):
    with pytest.raises(UserError, match=f"(?s)gym:made_by_tests:Env.*{message}"):
        play("single", factory)


@pytest.mark.parametrize(
    "factory", [OldGym, variant(reset=lambda self: 0), variant(step=lambda self, action: (0,) * 4)]
)
def test_a_robots_client_refuses_the_old_api(factory):
    with pytest.raises(ClientError, match=r"gymnasium|terminated, truncated"):
        play("remote", factory)


@pytest.mark.parametrize(("tasks", "second"), [(["push", "pull"], "pull"), ({3: "push", 4: "pull"}, 4)])
def test_tasks_may_be_a_list_or_have_numbers_for_names(tasks, second):
    made = []
    name = suite_of(variant(tasks=tasks, __init__=lambda self, task: made.append(task)))
    with make_env(name, str(second)) as env:
        assert env.reset(seed=0)[1]["instruction"] == "pull"
    assert made[-1] == second


def test_a_task_that_differs_from_the_first_is_named():
    def create(task):
        return variant(
            **{"long": {"max_steps": 9}, "wide": {"action_space": gym.spaces.Box(-1, 1, (3,))}}.get(task, {})
        )()

    create.tasks = ["first", "long", "wide"]
    with pytest.warns(UserWarning, match="'long' states a step limit of 9"):
        make_env(suite_of(create), "long").reset()
    with pytest.raises(UserError, match="'wide' has the action space"):
        make_env(suite_of(create), "wide").reset()


def test_actions_are_scaled_to_each_tasks_own_bounds():
    received = []

    def initialise(self, task):
        low, high = {"narrow": (0, 1), "wide": (-2, 6)}[task]
        self.action_space = gym.spaces.Box(low, high, (2,))

    def step(self, action):
        received.append(action.tolist())
        return Plain.step(self, action)

    factory = variant(tasks=["narrow", "wide"], __init__=initialise, step=step, expert_action=lambda self: [0, 6])
    suite = find_suite(suite_of(factory))
    with closing(suite.open((), 8)) as simulator:
        with pytest.warns(UserWarning, match="'wide' has the action space.*scaled"):
            world = simulator.start(Episode(1, 0, 5))
        world.step(np.array([0.5, 0.0]))
        assert received == [[2, -2]]
        assert world.expert_action().tolist() == [0.25, 1]


def test_each_episode_has_its_own_instruction():
    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {"instruction": [f"go to {seed}", f"go to {seed}".encode()][seed % 2]}

    with make_env(suite_of(variant(reset=reset))) as env:
        assert [env.reset(seed=seed)[1]["instruction"] for seed in (1, 2)] == ["go to 1", "go to 2"]


def test_whole_number_actions_are_rounded():
    actions = []

    def step(self, action):
        actions.append(action.tolist())
        return Plain.step(self, action)

    with make_env(suite_of(variant(step=step, action_space=gym.spaces.Box(-10, 10, (2,), np.int64)))) as env:
        env.reset()
        env.step(np.array([0.39, -0.39]))
    assert actions == [[4, -4]]


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_a_registered_class_need_not_take_a_render_mode(monkeypatch):
    monkeypatch.setitem(gym.registry, "Plain-v0", gym.envs.registration.EnvSpec("Plain-v0", Plain))
    assert find_suite("gym:Plain-v0").tasks[0].max_steps == 5


def test_a_stack_of_frames_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="does not read the observation's frames"):
        find_suite(suite_of(observing({"state": np.zeros(2), "frames": np.zeros((4, 8, 8, 3), np.uint8)})))


def test_an_info_that_holds_itself_is_cut():
    info = {"success": True}
    info["self"] = info
    assert play("single", third_step(info=info))[:2] == (3, True)


def test_sys_exit_is_an_error_that_names_its_place(tmp_path):
    with pytest.raises(UserError, match=r"(?s)ExitsInReset called sys\.exit.*in reset"):
        find_suite(f"{FILE}:ExitsInReset")
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)")
    with pytest.raises(UserError, match=r"(?s)script\.py.*line 2.*SystemExit"):
        find_suite(f"gym:{tmp_path}/script.py:Env")
    with pytest.raises(UserError, match=r"(?s)env\.wrapper.*line 2.*SystemExit"):
        make_env(f"{FILE}:Plain", wrapper=f"{tmp_path}/script.py:wrap")
    with pytest.raises(UserError, match=r"(?s)called sys\.exit.*SystemExit"):
        play("batched", variant(step=lambda self, action: sys.exit(0)))


def run_chunk(pool, length=2):
    pool.submit([(0, np.zeros((length, 2)))])
    return pool.ready()[0]


def started_pool(name, **keys):
    pool = open_pool(find_suite(f"{FILE}:{name}", schema.Env(**keys)), NO_CAMERAS, PoolSettings())
    pool.submit([(0, Episode(0, 0, 5))])
    pool.ready()
    return pool


@pytest.mark.parametrize(("name", "message"), [("Exits", r" called sys\.exit"), ("Diverges", ": Its state.*nan")])
def test_a_worker_names_the_environment(name, message):
    with started_pool(name) as pool, pytest.raises(UserError, match=f"^{FILE}:{name}{message}"):
        run_chunk(pool)


def test_a_workers_warning_reaches_the_user():
    with started_pool("Falls") as pool, pytest.warns(UserWarning, match=r"env\.success_rule"):
        assert run_chunk(pool, 4).ending is Ending.LOST


@pytest.mark.parametrize("ends_early", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_episode_that_a_new_worker_cannot_repeat_is_a_fault(tmp_path, ends_early):
    with pytest.warns(UserWarning, match="two different starts for one seed"):
        pool = started_pool("Unseeded", arguments={"ends_early": str(tmp_path / "flag")})
    with pool:
        assert run_chunk(pool).ending is None
        if ends_early:
            (tmp_path / "flag").touch()
        os.kill(pool._workers[0].link._process.pid, signal.SIGKILL)
        with pytest.warns(UserWarning) as caught:
            assert run_chunk(pool).ending is Ending.FAULT
    assert "did not repeat an episode" in str(caught[-1].message)


def test_shared_memory_that_cannot_be_had_is_refused():
    suite = find_suite("tabletop")
    view = View(("scene",), 2048)
    with pytest.raises(UserError, match=r"shared memory.*env\.episodes_per_worker"):
        open_pool(suite, view, PoolSettings(episodes_per_worker=10**7))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(UserError, match=r"24\.0 MiB of shared memory"):
            open_pool(suite, view, PoolSettings(episodes_per_worker=2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("name", "cameras"), [("tabletop", []), (f"{FILE}:Plain", []), (f"{FILE}:Seen", "scene")])
def test_gymnasiums_checker_accepts_an_environment_without_cameras_or_state(name, cameras):
    with make_env(name, cameras=cameras, image_size=8) as env, warnings.catch_warnings(action="ignore"):
        check_env(env)
        assert list(env.reset()[0]["images"]) == ([cameras] if cameras else [])


@pytest.mark.parametrize("batched", [False, True])
def test_reset_mask_resets_only_some_environments(batched):
    stock = gym.vector.SyncVectorEnv([Plain] * 2)
    name = suite_of(lambda: gym.vector.SyncVectorEnv([Plain] * 2)) if batched else f"{FILE}:Plain"
    ours = make_vector_env(name, num_envs=2, workers=1, cameras=[])
    for env in (stock, ours):
        env.reset(seed=0)
        env.step(np.zeros((2, 2)))
    expected, _ = stock.reset(seed=7, options={"reset_mask": np.array([False, True])})
    observation, _ = ours.reset(seed=7, options={"reset_mask": np.array([False, True])})
    np.testing.assert_array_equal(observation["state"], expected)
    assert ours.observation_space.contains(observation)
    assert [ours.step(np.zeros((2, 2)))[3].tolist() for _ in range(4)][-1] == [True, False]
    ours.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Seen", "Rendered"])
def test_an_image_alone_and_a_fixed_joint_train(cli, tmp_path, name):
    keys = "env.tasks=all compact.cameras=scene compact.image_size=16 demos.episodes=2 sft.steps=2 sft.batch_size=4"
    keys += " run.iterations=1 rollout.episodes=4 eval.episodes=1 eval.videos=0 env.workers=1"
    cli("train", *keys.split(), env__suite=f"{FILE}:{name}", run__dir=tmp_path / "run")
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 1
