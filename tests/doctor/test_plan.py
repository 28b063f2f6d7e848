"""`run.gpu_memory_gib`: planning for a card that is not here."""

import re
from types import SimpleNamespace

import pytest

from tests.support import words
from tests.support.training import quiz_config, quiz_spec
from vla_rl.config.recipes import load_config
from vla_rl.doctor.host_memory import host_memory
from vla_rl.doctor.memory_plan import Planner
from vla_rl.learner.memory_estimate import CUDA_OVERHEAD, MemoryModel, scenes_gpu_bytes
from vla_rl.sim.registry import suite_for_planning

GIB = 2**30


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("the plan needs a download")

    monkeypatch.setattr("vla_rl.model_files.hub.download", refuse)
    monkeypatch.setattr("vla_rl.sim.libero.backend.find_assets", refuse)


def needed_gib(printed):
    return [float(size) for size in re.search(r"([\d.]+) GiB a rank to update, and ([\d.]+) GiB", printed).groups()]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["libero_oft_grpo_24gb", "libero_pi0_ppo_24gb", "libero_pi05_ppo_24gb"])
def test_the_small_recipes_fit_with_their_renderer(cli, tmp_path, recipe):
    printed = cli("doctor", recipe, run__gpu_memory_gib=22, policy__path="some/model", run__dir=tmp_path / "run")
    assert "The recipe fits in 22 GiB as it is" in printed
    assert "scenes take" in printed
    assert 10 < max(needed_gib(printed)) <= 22
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_printed_settings_fit_and_too_small_a_card_is_refused(cli, tmp_path):
    recipe = ["doctor", "libero_pi0_ppo_24gb", f"run.dir={tmp_path}"]
    keys = re.search(r"To fit in 13 GiB, set: (.*)", cli(*recipe, run__gpu_memory_gib=13))[1].split()
    assert "learner.offload=true" in keys
    assert "fits in 13 GiB as it is" in cli(*recipe, *keys, run__gpu_memory_gib=13)
    assert "Nothing fits in 4 GiB" in cli(*recipe, run__gpu_memory_gib=4, status=2)


def test_a_hub_name_needs_its_family_named(cli, tmp_path):
    printed = cli("doctor", policy__path="some/model", run__gpu_memory_gib=22, run__dir=tmp_path, status=2)
    assert "Name the family of some/model in policy.family" in printed


def test_the_plan_has_the_largest_batches_that_fit(checkpoints):
    config = quiz_config(checkpoints, "compact", learner__micro_batch=4096, rollout__batch_size=64)
    model = MemoryModel(quiz_spec(config).build_agent(), prompt_tokens=4)
    room = model.updating(config.learner.model_copy(update={"micro_batch": 1500}), recomputed_share=1)
    fitted = Planner(model, (room + CUDA_OVERHEAD + GIB) / 0.95, scenes_bytes=GIB).fit(config)
    assert (fitted.learner.micro_batch, fitted.rollout.batch_size, fitted.learner.offload) == (1024, 64, False)
    equal = Planner(model, room / 0.95, scenes_bytes=None).fit(config.changed("rollout", batch_size=4096))
    assert equal.learner.micro_batch == equal.rollout.batch_size == 1024
    assert Planner(model, room + CUDA_OVERHEAD + GIB, scenes_bytes=GIB).fit(config) is None


def test_scenes_and_host_memory_are_summed():
    config = load_config("libero_pi0_ppo", words(learner__reuse_gib=10))
    suite = suite_for_planning(config.env)
    assert scenes_gpu_bytes(config, suite, task_count=10) == pytest.approx(16 * 0.45 * GIB)
    assert scenes_gpu_bytes(config, suite, task_count=1) == pytest.approx(8 * 0.45 * GIB)

    tracer = SimpleNamespace(row_bytes=2**20, prefix_row_bytes=10 * 2**20)
    model = SimpleNamespace(tracer=tracer, weights=7 * GIB, trainable=GIB)
    sizes = host_memory(config.changed("learner", offload=True), suite, list(range(10)), model, chunk=10)
    expected = {
        "processes": 8,
        "simulators": 8 * 16 * 1.1,
        "buffer": 512 * 53 / 1024,
        "stored prefixes": 8 * 10,
        "offloading": 7 + 3,
        "saving": 1,
    }
    assert {name: size / GIB for name, size in sizes.items()} == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "layers"), [("libero_smolvla_ppo", 16), ("libero_smolvla_ppo", 32), ("metaworld_smolvla_grpo", 16)]
)
def test_smolvlas_recipes_fit_a_small_card(cli, tmp_path, recipe, layers):
    printed = cli("doctor", recipe, run__gpu_memory_gib=11, policy__language_layers=layers, run__dir=tmp_path)
    assert "The recipe fits in 11 GiB as it is" in printed
