"""The names, keys, commands and exit codes of release 0.1.0 still work. Additions are fine."""

import inspect
import json
import math
import pkgutil
import runpy
import sys
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import vla_rl
from tests.release import plugins
from tests.release.support import FIXTURES, REACH, describe_parameters, read_json, read_json_lines
from vla_rl import api
from vla_rl.cli import main
from vla_rl.config.schema import Algo, Config
from vla_rl.display import Display, Silent, Terminal
from vla_rl.learner.objective import Elements
from vla_rl.learner.targets import Rewards
from vla_rl.policies.base import PAD, Decision, Inputs, Part, Policy, Query, set_parameter
from vla_rl.policies.distributions import Gaussian, Laplace, Tokens, Truncation, standard_normal
from vla_rl.policies.images import Resize, bilinear_weights, resample, to_bytes
from vla_rl.policies.source import STATISTICS_FILE, TOKENIZER_FILE, Source, find_folder, leave_unread, refuse_options
from vla_rl.rewards.function import Rollout
from vla_rl.sim.protocol import Ending, View
from vla_rl.train import train

RELEASED = read_json(FIXTURES / "names.json")
PLUGINS = "tests.release.plugins"
FAMILY = f"{PLUGINS}:load"
IMAGE = np.zeros((20, 20, 3), np.uint8)
CPU = torch.device("cpu")


@pytest.fixture
def calls():
    plugins.CALLS.clear()
    return plugins.CALLS


@pytest.fixture
def checkpoint(tmp_path):
    return plugins.write_checkpoint(tmp_path / "recording")


def generators(count):
    return [np.random.default_rng(seed) for seed in range(count)]


def as_json(value):
    return json.loads(json.dumps(value))


def assert_still_accepted(function, released):
    """Check that every call that fitted the released parameters fits today's, and has the same plain defaults."""
    signature = inspect.signature(function)
    positional, _, keyword_only = f", {released}".partition(", *, ")
    positional = [parameter for parameter in positional.split(", ") if parameter]
    keyword_only = [parameter for parameter in keyword_only.split(", ") if parameter]
    if positional and positional[-1].startswith("**"):
        positional.pop()
        signature.bind_partial(any_other_keyword=None)
    if positional and positional[-1].startswith("*"):
        signature.bind(*positional, "any other argument")
        positional.pop()

    names = [parameter.partition("=")[0] for parameter in positional]
    bound = signature.bind_partial(*names).arguments
    assert list(bound) == names

    everything = positional + keyword_only
    required = [parameter for parameter in everything if "=" not in parameter]
    signature.bind(**dict.fromkeys(required))
    signature.bind(**{parameter.partition("=")[0]: None for parameter in everything})
    plain_defaults = {parameter for parameter in everything if "=" in parameter and not parameter.endswith("=...")}
    assert plain_defaults <= set(describe_parameters(function))


def test_every_name_exists_and_takes_its_released_arguments():
    problems = []
    for name, parameters in RELEASED["signatures"].items():
        try:
            value = pkgutil.resolve_name(name)
            if parameters is not None:
                assert_still_accepted(value, parameters)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            problems.append(f"{name}({parameters}): {error}")
    assert problems == []


def test_constants_keep_their_values():
    assert PAD == -1
    assert set(get_args(Part)) >= {"vision", "language", "head"}
    assert TOKENIZER_FILE == "paligemma_tokenizer.model"
    assert STATISTICS_FILE == "norm_stats.json"
    assert issubclass(vla_rl.UserError, ValueError)
    assert Ending("success") is Ending.SUCCESS
    assert Ending("lost") is Ending.LOST
    assert Ending("time limit") is Ending.TIME_LIMIT
    assert Ending("fault") is Ending.FAULT
    assert {ending for ending in Ending if ending.terminal} == {Ending.SUCCESS, Ending.LOST}


@pytest.mark.parametrize("section", RELEASED["config"])
def test_every_config_key_is_an_attribute_with_its_default_and_is_dumped(section):
    config = Config()
    for key, default in RELEASED["config"][section].items():
        assert as_json(getattr(getattr(config, section), key)) == default, key
        assert as_json(config.model_dump()[section][key]) == default, key
        assert as_json(getattr(config, section).model_dump()[key]) == default, key


def test_every_config_key_is_accepted_on_the_command_line(cli):
    settings = []
    for section, defaults in RELEASED["config"].items():
        for key, default in defaults.items():
            text = default if isinstance(default, str) else json.dumps(default)
            settings.append(f"{section}.{key}={text}")

    printed = yaml.safe_load(cli("config", *settings))

    for section, defaults in RELEASED["config"].items():
        assert {key: printed[section][key] for key in defaults} == defaults


def test_a_config_is_built_from_dicts_and_checked():
    config = Config(policy={"flow_steps": "3"}, env={"stepping": "stock"}, algo=Algo(name="prime", group_size=4))
    assert config.policy.flow_steps == 3
    assert config.env.stepping == "stock"
    assert config.algo.grouped
    assert not Algo().grouped
    assert config.prime_weight == 1
    assert config.changed(section="policy", flow_steps=5).policy.flow_steps == 5
    assert Config.model_validate(config.model_dump()).model_dump() == config.model_dump()
    with pytest.raises(ValueError, match="flow_steps"):
        Config(policy={"flow_steps": 0})
    with pytest.raises(ValueError, match="clip_low"):
        Algo(clip_low=2)
    with pytest.raises(ValueError, match="frozen"):
        config.algo.gamma = 0.5


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_lists_its_flags(capsys, command):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    assert set(capsys.readouterr().out.split()) >= set(RELEASED["flags"][command])


def test_serve_takes_values_for_its_flags(cli, tmp_path):
    address = ["--host", "127.0.0.1", "--port", "0"]
    limits = ["--max-batch", "2", "--max-message-mib", "0.5"]
    printed = cli("serve", tmp_path / "absent", *address, *limits, "--prompt", "go", "--simulator-actions", status=2)
    assert "absent" in printed


def test_the_scripts_are_installed_and_give_the_version(capsys, monkeypatch):
    scripts = entry_points(group="console_scripts")
    monkeypatch.setattr(sys, "argv", ["script", "--version"])
    with pytest.raises(SystemExit):
        scripts["vla-rl"].load()()
    assert capsys.readouterr().out == f"vla-rl {vla_rl.__version__}\n"
    assert "train-vla" in scripts.names


def test_recipes_suites_and_tasks_keep_their_names(cli):
    suites = ["tabletop", "robosuite", "libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"]
    listed = cli("list").replace(",", " ").split()
    assert set(listed) >= {*RELEASED["recipes"], *suites}
    assert "lift_red_block" in cli("list", "tabletop")
    for recipe in RELEASED["recipes"]:
        assert yaml.safe_load(cli("config", recipe)).keys() >= RELEASED["config"].keys()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("policy.flow_step=3", "flow_steps"),
        ("policy.flow_steps=0", "flow_steps"),
        ("policy.noise_level=-1", "noise_level"),
        ("policy.head=diffusion", "head"),
        ("libero_pi0_ppo policy.flow=ode", "flow"),
        ("env.steping=stock", "stepping"),
        ("env.stepping=fast", "stepping"),
        ("env.workers=0", "workers"),
        ("algo.name=grpo rollout.episodes=12", "group_size"),
        ("algo.name=grpo critic.separate=true", "critic.separate"),
        ("algo.name=gpro", "grpo"),
        ("algo.refills=1", "refills"),
        ("prime.beta=0.1", "prime"),
        ("quickstrat", "quickstart"),
    ],
)
def test_a_bad_setting_exits_with_2_and_is_named(cli, arguments, named):
    assert named in cli("config", *arguments.split(), status=2)


@pytest.mark.parametrize("arguments", [[], ["trian"], ["eval", "checkpoint"], ["merge", "--fast"]])
def test_bad_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == 2


@pytest.mark.parametrize(("loader", "status"), [("load_from_a_failing_disk", 1), ("load_interrupted", 130)])
def test_a_failure_exits_with_1_and_an_interruption_with_130(cli, checkpoint, tmp_path, loader, status):
    printed = cli("eval", checkpoint, f"policy.family={PLUGINS}:{loader}", "--out", tmp_path / "out", status=status)
    assert "Traceback" not in printed


def test_the_api_raises_user_error(tmp_path):
    with pytest.raises(vla_rl.UserError, match="seed"):
        api.train(recipe="quickstart", settings={"run.sed": 1}, display=Silent())
    with pytest.raises(vla_rl.UserError, match=r"metrics\.jsonl"):
        api.metrics(tmp_path)


def test_the_terminal_prints_and_silent_does_not(capsys):
    displays: list[Display] = [Silent(), Terminal()]
    for display in displays:
        display.say(text=type(display).__name__)
        display.progress(label="Working", done=0, total=1)
        display.progress(label="Working", done=1, total=1)
    assert capsys.readouterr().out == "Terminal\n"


def test_make_env_keeps_the_units_of_a_gymnasium_environment(stored):
    env = vla_rl.make_env(suite=REACH, task="blue", image_size=16, cameras=["scene"], max_steps=1)
    with closing(env):
        _, info = env.reset(seed=0, options={"init_state": 1, "settle_steps": 0, "reset_index": 0})
        observation, reward, terminated, truncated, _ = env.step(np.array([1.0, -0.5]))

    assert info["instruction"] == "go to the blue dot"
    assert env.action_space.high.tolist() == [1, 1]
    assert observation["state"] == pytest.approx([0.1, -0.05])
    assert observation["images"]["scene"].shape == (16, 16, 3)
    assert (reward, terminated, truncated) == (0, False, True)


def test_an_environment_restores_a_snapshot_and_equals_a_vector_environment():
    shared = {"suite": "tabletop", "cameras": [], "max_steps": 5, "assets": None, "stepping": "compiled"}
    action = np.array([1.0, 0, 0, 0, 0, 0, -1])
    with closing(vla_rl.make_env(task=1, render_mode=None, **shared)) as env:
        start, _ = env.reset(seed=1)
        snapshot = env.snapshot()
        moved, *_, info = env.step(action)
        restored = env.restore(snapshot)
    with closing(vla_rl.make_vector_env(task=[0, 1], num_envs=2, workers=1, image_size=16, **shared)) as envs:
        envs.reset(seed=0)
        batch, *_ = envs.step(np.tile(action, (2, 1, 1)))

    assert info.keys() >= {"instruction", "success", "fault"}
    assert moved["state"][0] > start["state"][0]
    np.testing.assert_array_equal(restored["state"], start["state"])
    np.testing.assert_allclose(batch["state"][1], moved["state"], atol=1e-6)


def test_image_transforms_and_views():
    resize = Resize(size=8, method=Image.Resampling.BOX)
    view = View(cameras=("scene", "wrist"), size=20, transform=resize)
    view.check()
    assert (view.cameras, view.size, view.transform) == (("scene", "wrist"), 20, Resize(8, resize.method))
    assert view.shape() == (2, 8, 8, 3)
    assert view.apply(image=IMAGE).shape == resize(image=IMAGE).shape == (resize.size, resize.size, 3)
    with pytest.raises(vla_rl.UserError, match="size"):
        View(("scene",), 4).check()

    weights = bilinear_weights(positions=np.array([0.25]), inputs=2)
    image = np.array([[[0] * 3, [40] * 3], [[80] * 3, [120] * 3]], np.uint8)
    assert weights.tolist() == [[0.75, 0.25]]
    assert resample(image=image, rows=weights, columns=weights).tolist() == [[[30, 30, 30]]]
    assert to_bytes(image=np.array([-3, 1.6, 300])).tolist() == [0, 2, 255]


def test_token_distributions():
    logits = torch.tensor([[[0.5, 0.3, 0.2]]]).log()
    truncation = Truncation(top_k=2, top_p=None)
    last = torch.tensor([[2]])
    truncated = Tokens(logits=logits, temperature=1.0, truncation=truncation)
    scored = Tokens(logits=logits, temperature=1.0, truncation=truncation, scored=last)

    assert truncation.support(logits=logits).tolist() == [[[True, True, False]]]
    assert truncated.log_probs.exp().flatten().tolist() == pytest.approx([0.625, 0.375, 0])
    assert truncated.sample(rngs=generators(1)).tolist() == [[1]]
    assert scored.log_prob(choice=last).item() == pytest.approx(math.log(0.2))
    assert scored.entropy().item() == pytest.approx(1.029653)
    assert Tokens(logits, 0.0).sample(generators(1)).tolist() == [[0]]


@pytest.mark.parametrize(
    ("ours", "reference", "first_draw"),
    [(Gaussian, torch.distributions.Normal, 1.117622), (Laplace, torch.distributions.Laplace, 0.320100)],
)
def test_continuous_distributions(ours, reference, first_draw):
    mean = torch.tensor([[1.0, 2.0]])
    deviation = torch.tensor([[0.5, 0.1]])
    distribution = ours(mean=mean, deviation=deviation)
    choice = distribution.sample(rngs=generators(1))
    decision = Decision.of(distribution=distribution, choice=choice, features=mean)

    assert choice[0, 0].item() == pytest.approx(1 + 0.5 * first_draw, abs=1e-5)
    expected = reference(distribution.mean, distribution.deviation)
    torch.testing.assert_close(decision, Decision(choice, expected.log_prob(choice), expected.entropy(), mean))


def test_standard_normal_draws_each_row_from_its_own_generator():
    drawn = standard_normal(rngs=generators(2), shape=(3,), device=CPU)
    assert drawn[1].tolist() == np.random.default_rng(1).standard_normal(3, np.float32).tolist()


def test_queries_are_padded_into_inputs():
    short = Query(images=IMAGE[None], state=np.ones(2), prompt=torch.tensor([5]), noise=np.zeros(0))
    long = short._replace(prompt=torch.tensor([6, 7]))
    images, state, prompt = Inputs.of(queries=[short, long]).to(device=CPU)
    assert images.shape == (2, 1, 20, 20, 3)
    assert state.dtype == torch.float32
    assert prompt.tolist() == [[5, PAD], [6, 7]]


def test_a_family_is_given_its_source_with_every_policy_key(calls, checkpoint):
    policy = vla_rl.load_policy(path=checkpoint, family=FAMILY, device="cpu", noise_level=0.25, flow_steps=3)

    source = calls["load"][-1]
    assert isinstance(source, Source)
    assert (source.folder, source.suite, source.device, source.adapter_folder) == (checkpoint, None, CPU, None)
    assert source.config == {"robot": "dot"}
    assert source.find(name="absent.txt") is None
    assert source.weights is policy.weights
    assert policy.noise == 0.25
    assert policy.stats_key == "dot"
    given = {"family": FAMILY, "noise_level": 0.25, "flow_steps": 3}
    for key, value in (RELEASED["config"]["policy"] | given).items():
        assert getattr(source.options, key) == value, key

    with pytest.raises(vla_rl.UserError, match=r"policy\.horizon does not apply to a recording policy"):
        vla_rl.load_policy(checkpoint, family=FAMILY, horizon=5)
    with pytest.raises(vla_rl.UserError, match="dot, arm"):
        vla_rl.load_policy(checkpoint, family=FAMILY, stats_key="leg")
    refuse_options(source.options, "mine", "noise_level", "flow_steps")
    with pytest.raises(vla_rl.UserError, match="flow_steps"):
        refuse_options(source.options, "mine", "noise_level")


def test_a_family_can_be_loaded_by_hand(calls, checkpoint):
    loaded = vla_rl.load_policy(checkpoint, family=FAMILY)
    options = Config(policy={"dtype": "bfloat16"}).policy
    folder = find_folder(name=str(checkpoint))

    policy = plugins.load(Source(folder=folder, weights=loaded.weights, options=options, suite="arm", device=CPU))

    assert policy.stats_key == "arm"
    assert policy.dtype == policy.head.weight.dtype == torch.bfloat16
    assert policy.tower.weight.dtype == torch.float32
    policy.exploration = nn.Module()  # the checkpoint does not hold its weights
    leave_unread(policy=policy, dtype="float32")
    assert policy.head.weight.is_meta
    set_parameter(root=policy, name="head.bias", values=torch.ones(6), trainable=True)
    policy.read_weights(device=CPU)
    assert torch.equal(policy.head.weight, loaded.head.weight)
    assert policy.head.bias.requires_grad
    assert policy.head.bias.tolist() == [1] * 6


def test_a_subclass_needs_only_the_released_abstract_methods():
    assert Policy.__abstractmethods__ <= {"tokenize", "act", "score", "decode", "imitation_loss", "part"}
    assert (Policy.discrete, Policy.perceives, Policy.split_layers, Policy.state_size) == (False, False, None, 0)


def test_predicting_calls_a_familys_overrides(calls, checkpoint):
    policy = vla_rl.load_policy(checkpoint, family=FAMILY)
    assert calls.keys() >= {"stored_name", "keeps_float32", "read_weights", "read_weight"}
    calls.clear()

    actions = policy.predict(images=[IMAGE], instruction="go left", state=np.zeros(2), noise=None)

    assert actions.shape == (policy.horizon, policy.action_size)
    assert calls.keys() >= {"query", "prompts", "tokenize", "starting_noise"}
    assert calls.keys() >= {"predict_batch", "greedy", "act", "decode"}
    assert "to_simulator" not in calls
    assert policy.observe(images=[IMAGE], instruction="go left", state=np.zeros(2)).prompt.tolist() == [[2, 4]]
    assert policy.device == CPU
    assert policy.truncation == Truncation()
    with pytest.raises(vla_rl.UserError, match="top_k"):
        policy.truncate(top_k=2, top_p=None)
    with pytest.raises(vla_rl.UserError, match="another robot"):
        policy.check_fits(name="an arm", action_size=7, state_size=8)


def test_supervised_training_calls_a_familys_overrides(cli, calls, checkpoint, stored):
    settings = [f"policy.path={checkpoint}", f"policy.family={FAMILY}", f"env.suite={REACH}", "lora.rank=2"]
    settings += ["sft.steps=2", "sft.batch_size=4", "run.threads=1", "run.device=cpu"]

    cli("sft", "reach/demos", *settings, "--out", "imitated")
    cli("train-reward", "rollouts", *settings, "--out", "new_reward_model")

    demonstrated = np.concatenate(calls["imitation_loss"])
    assert demonstrated.shape == (8, 3, 2)
    assert np.abs(demonstrated).max() == pytest.approx(1)  # the expert's full speed, which is 0.1 in its own units
    assert calls["features"]


def test_tensor_parallelism_is_refused_if_it_cannot_divide_a_familys_units(cli, calls, checkpoint, stored):
    settings = [f"policy.path={checkpoint}", f"policy.family={FAMILY}", f"env.suite={REACH}", "env.tasks=all"]
    printed = cli("train", *settings, "run.device=cpu", "learner.ranks=2", "learner.tensor_parallel=2", status=2)
    assert "tensor_parallel" in printed
    assert calls["split_units"]


class Transcript:
    """A user's own display."""

    def __init__(self):
        self.lines = []
        self.bars = {}

    def say(self, text):
        self.lines.append(text)

    def progress(self, label, done, total):
        self.bars[label] = (done, total)


def test_a_run_calls_every_kind_of_plugin(calls, checkpoint, stored):
    config = Config(
        run={"iterations": 1, "device": "cpu", "threads": 1},
        policy={"path": str(checkpoint), "family": FAMILY, "noise_level": 0.25},
        tune={"vision": "frozen"},
        lora={"rank": 2},
        env={"suite": REACH, "tasks": "red", "workers": 1, "max_steps": 3},
        rollout={"episodes": 4},
        algo={"name": f"{PLUGINS}:estimator", "loss": f"{PLUGINS}:loss", "group_size": 2},
        reward={"function": f"{PLUGINS}:reward", "arguments": {"scale": "2", "label": "7"}},
        learner={"epochs": 1, "minibatches": 1, "reuse_vision": True, "activation_checkpointing": True},
        log={"tensorboard": False},
        eval={"episodes": 1, "videos": 0},
    )
    display = Transcript()

    train(config=config, run=Path("run"), display=display, reward=lambda episode: 3.0 + episode.success)

    assert calls.keys() >= {"act", "score", "decode", "part", "perceive", "truncate", "to_simulator", "blocks"}
    assert calls.keys() >= {"prompts", "read_weights", "read_weight", "keeps_float32"}
    assert set(calls["check_fits"]) == {(2, 2)}
    assert calls["score"][-1].images.is_floating_point()
    assert {source.options.noise_level for source in calls["load"]} == {0.25}
    assert display.lines
    assert display.bars

    rollout, image_shape, scale, label = calls["reward"][0]
    assert isinstance(rollout, Rollout)
    assert (scale, label) == (2, "7")
    assert (rollout.task, rollout.instruction) == ("red", "go to the red dot")
    assert (rollout.ending, rollout.success) == (Ending.TIME_LIMIT, False)
    assert rollout.actions[:, 0].tolist() == [plugins.SIMULATOR_ACTION] * 3
    assert rollout.states[:, 0] == pytest.approx([0, 0.1, 0.15])
    assert image_shape == (3, 1, 16, 16, 3)

    rewards, algo = calls["estimator"][0]
    assert isinstance(rewards, Rewards)
    assert isinstance(algo, Algo)
    assert rewards.outcome.tolist() == [3, 3, 3, 3]
    assert rewards.process.shape == rewards.mask.shape == (4, 2)
    torch.testing.assert_close(rewards.totals, rewards.outcome + rewards.process.sum(1))

    elements, algo = calls["loss"][0]
    assert isinstance(elements, Elements)
    assert isinstance(algo, Algo)
    assert elements.logp.shape == elements.log_ratio.shape == (8, 2, 2)
    assert len(elements.advantages) == len(elements.chosen) == 8

    (metrics,) = read_json_lines("run/metrics.jsonl")
    assert metrics["reward/function/chunks"] == 2
    before = load_file(checkpoint / "model.safetensors")
    after = load_file("run/latest/merged/model.safetensors")
    assert torch.equal(after["stored.tower.weight"], before["stored.tower.weight"])
    assert not torch.equal(after["stored.head.weight"], before["stored.head.weight"])
    assert Path("run/latest/adapter/exploration.safetensors").is_file()
    assert Path("run/latest/adapter/borrowed.txt").is_file()


@pytest.mark.slow
def test_the_examples_of_the_release_train(cli, stored, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["family.py", "mlp"])
    runpy.run_path("examples/family.py", run_name="__main__")
    family = ["policy.path=mlp", "policy.family=examples/family.py:load"]
    algo = ["algo.name=examples/estimator.py:by_rank", "algo.loss=examples/loss.py:cispo", "algo.group_size=2"]
    reward = ["reward.function=examples/reward.py:smoothness", "reward.arguments.cost=0.2"]
    small = ["run.iterations=1", "run.threads=1", "env.tasks=0", "env.workers=1", "env.max_steps=2"]
    small += ["rollout.episodes=4", "eval.episodes=1", "eval.videos=0", "log.tensorboard=false"]

    cli("train", "quickstart", "run.dir=run", *family, *algo, *reward, *small)

    (metrics,) = api.metrics("run")
    assert metrics["grad_norm"] > 0
    assert metrics["reward/function"] == pytest.approx(-0.2 * metrics["reward/function/jerk"])
