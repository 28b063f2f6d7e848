"""The checks that a run can start: its packages, devices, folder, suite, settings, checkpoint and renderer."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, metadata, requires, version
from pathlib import Path

import numpy as np
import psutil
from packaging.requirements import Requirement
from PIL import Image

from vla_rl.checkpoint.fork import Fork
from vla_rl.checkpoint.inputs import check_inputs
from vla_rl.checkpoint.lease import require_free
from vla_rl.checkpoint.run_folder import check_folder
from vla_rl.checkpoint.saves import find_damaged_saves, saved_iteration
from vla_rl.cluster.hardware import Devices
from vla_rl.cluster.launch import Cluster
from vla_rl.cluster.resources import check_resources
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.preflight import check_outputs, check_policy, check_recipe, check_robot_processes
from vla_rl.doctor.units import format_bytes
from vla_rl.errors import UserError
from vla_rl.evaluation.multi_suite import plan_evaluations
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.files import cache_dir
from vla_rl.folders import has_content, require_unlocked
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.registry import make_algorithm
from vla_rl.policies.family import TrainingData
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation
from vla_rl.policies.registry import from_scratch_family, published_model
from vla_rl.reporting.hardware import (
    count_parameters,
    describe_devices,
    describe_renderers,
    warn_of_cpu,
    warn_of_renderers,
)
from vla_rl.run_inputs import find_inputs, find_start, first_checksums
from vla_rl.run_spec import RunSpec
from vla_rl.sim.mixture import members_of
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Episode, Suite, View
from vla_rl.sim.registry import configured_suite, evaluation_suite, split_suites
from vla_rl.sim.rendering.info import RendererInfo
from vla_rl.sim.task_selection import select_tasks
from vla_rl.sim.units import scaling_bounds

_REPORTED_PACKAGES = ("vla-rl", "torch", "transformers", "peft", "mujoco")
_DEFAULT_IMAGE_SIZE = 256  # of the test frame, when there is no policy to ask


def check_versions(context: CheckContext) -> str:
    offered_extras = metadata("vla-rl").get_all("Provides-Extra", [])
    suites = split_suites(context.config.env.suite)
    suite_extras = [extra for extra in offered_extras if any(suite.startswith(extra) for suite in suites)]
    for line in requires("vla-rl") or []:
        _check_requirement(Requirement(line), ["libero", *suite_extras])
    versions = [f"{package} {version(package)}" for package in _REPORTED_PACKAGES]
    return ", ".join([f"Python {platform.python_version()}", *versions])


def _check_requirement(requirement: Requirement, extras: list[str]) -> None:
    """Refuse a package that is installed in a version that does not fit. One that is absent is not an error here."""
    if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
        return
    try:
        installed = version(requirement.name)
    except PackageNotFoundError:
        return
    if not requirement.specifier.contains(installed, prereleases=True):
        name = requirement.name
        raise UserError(f"{name} is {installed}. Run: pip install '{name}{requirement.specifier}'")


def check_devices(context: CheckContext) -> str:
    settings = ClusterSettings.from_config(context.config)
    check_resources(settings)
    if settings.cluster.address:
        with Cluster(settings) as cluster:
            devices = cluster.devices()
        capacity = f"the cluster at {settings.cluster.address} has room"
    else:
        devices = Devices.of_this_machine(settings.device, settings.threads, settings.ranks + settings.actors)
        capacity = f"{psutil.cpu_count()} cores, {format_bytes(psutil.virtual_memory().total)}"
    if devices.fallback_cause:
        warn_of_cpu(devices, _model_parameters(context.config))
    return f"{describe_devices(devices)}; {capacity}"


def _model_parameters(config: Config) -> int:
    """Return the size of the checkpoint or else its family's published one. It is 0 if neither is known."""
    with suppress(UserError, OSError):  # the `checkpoint` check reports these
        if config.policy.path:
            return count_parameters(Checkpoint.to_train(config.policy))
    with suppress(UserError):
        return sum(parameter.numel() for parameter in published_model(config.policy).parameters())
    return 0


def check_run_folder(context: CheckContext) -> str:
    run = context.run
    remote = check_folder(run, context.config)
    check_outputs(context.config, run)
    require_unlocked(run)
    if remote is not None:
        require_free(remote.storage)
    damaged = find_damaged_saves(run, has_remote_copy=remote is not None and remote.iteration > 0)
    if damaged:
        return "\n".join([*damaged.values(), f"{run} would resume from an earlier save, or its remote copy"])
    iterations_done = saved_iteration(run)
    if iterations_done:
        return f"{run} would resume after iteration {iterations_done}"
    return f"{run} would begin a run"


def check_suite(context: CheckContext) -> str:
    check_robot_processes(context.config, context.config.env.suite)
    suite = configured_suite(context.config.env)
    context.suite = suite
    context.tasks = select_tasks(suite, context.config.env.tasks)

    finding = f"{len(context.tasks)} of {suite.name}'s {len(suite.tasks)} tasks"
    asset_folder = suite.asset_folder()
    if asset_folder:
        finding += f", with assets in {asset_folder}"
    return finding


def check_settings(context: CheckContext) -> str:
    check_recipe(context.config, context.suite)
    algorithm = make_algorithm(AlgorithmSettings.from_config(context.config))
    return algorithm.describe()


def check_checkpoint(context: CheckContext) -> str:
    config = context.config
    check_policy(config, context.suite, context.tasks, context.run)
    own_base = context.run / "base"
    start = find_start(config, context.suite, context.tasks)
    fork = Fork.find(config, context.run, start.policy)
    given_base = fork.base if fork else start.policy
    if given_base is None and not has_content(own_base):
        if start.checkpoint:
            _use_untrained_head(context, start.checkpoint)
            return "a bare model, so the run imitates the expert first. A random head stands in here"
        family_name = _use_random_policy(context)
        return f"none, so the run imitates the expert first. A random {family_name} policy stands in here"

    base = given_base or Checkpoint.trainable(str(own_base))
    if saved_iteration(context.run):
        inputs = find_inputs(config, context.suite, context.tasks, base)
        check_inputs(context.run, first_checksums(inputs), saved_iteration(context.run))
    spec = _use_base(context, base)
    policy = spec.load_policy()
    finding = f"{policy.family} in {base.name}"
    if policy.stats_key:
        keys = dict.fromkeys(spec.statistics.keys(policy).values())
        finding += f", statistics {', '.join(map(repr, keys))}"
    return finding


def _use_random_policy(context: CheckContext) -> str:
    """Give the later checks an untrained checkpoint in place of the one that a run would make. Return its family."""
    config = context.config
    family = from_scratch_family(config.policy)
    assert family  # `check_policy` has refused the recipe otherwise
    instructions = context.suite.instructions(context.tasks)
    options = config.policy.parse_options(family.options, "policy.*")
    policy = family.create(config.compact, options, context.suite.robot, instructions, None)

    folder = context.scratch / "base"
    folder.mkdir()
    family.save(policy, folder)
    _use_base(context, Checkpoint.trainable(str(folder)))
    return family.name


def _use_untrained_head(context: CheckContext, bare_model: Checkpoint) -> None:
    """Do the same for a bare model, with the statistics of two made-up steps."""
    config = context.config
    robot = context.suite.robot
    data = TrainingData(robot, [np.zeros((2, robot.state_size))], [np.array(scaling_bounds(robot))])
    preparation = Preparation(bare_model, config.policy, context.suite.name, "dataset", robot)
    _use_base(context, preparation.write(context.scratch / "base", data, config.run.seed))


def _use_base(context: CheckContext, base: Checkpoint) -> RunSpec:
    settings = EvalSettings.from_config(context.config)
    plan_evaluations(settings, members_of(context.suite), base)  # which checks the `eval.*` keys
    context.spec = RunSpec(context.config, base, context.suite, context.tasks)
    return context.spec


def check_frame(context: CheckContext) -> str:
    """Render the first observation of an episode, and save it for the user to look at."""
    finding = _check_frame_of(context.suite, context, cache_dir() / "doctor.png")
    eval_suite = evaluation_suite(context.config, context.suite)
    if eval_suite is not context.suite:
        finding += "\nIn evaluations, " + _check_frame_of(eval_suite, context, cache_dir() / "doctor-evaluation.png")
    return finding


def _check_frame_of(suite: Suite, context: CheckContext, path: Path) -> str:
    view = context.spec.load_policy().view if context.spec else View(suite.robot.cameras[:1], _DEFAULT_IMAGE_SIZE)
    owner, _ = suite.locate(context.tasks[0])
    episode = Episode(context.tasks[0], 0, max_steps=1, settle_steps=owner.settle_steps)
    with open_pool(suite, view, PoolSettings(faults=context.config.faults)) as pool:
        images = pool.first_images(episode)
    if not view.cameras:
        return "an episode starts, and no camera is read"
    own_renderer = suite.renderer_probe()()
    if any(_is_blank(image) for image in images):
        advice = "Set MUJOCO_GL to osmesa or egl." if suite.uses_opengl else "Check the simulator's cameras."
        raise UserError(f"A camera's image is blank under {own_renderer.description}. {advice}")

    side_by_side = np.hstack(list(images))
    Image.fromarray(side_by_side).save(path)
    finding = f"rendered by {own_renderer.description}. Check that it is upright: {path}"

    renderers = [own_renderer]
    if context.config.cluster.address:
        renderers = _cluster_renderers(suite, context)
        on_cluster = describe_renderers(renderers) or "not known"
        finding += f"\nThat was on this machine. The cluster's renderer: {on_cluster}"
    cpu_was_chosen = context.config.run.device == "cpu"
    warn_of_renderers(renderers, _model_parameters(context.config), cpu_was_chosen)
    return finding


def _cluster_renderers(suite: Suite, context: CheckContext) -> list[RendererInfo]:
    try:
        with Cluster(ClusterSettings.from_config(context.config)) as cluster:
            return cluster.renderers(suite.renderer_probe())
    except UserError:  # the `devices` check has said why the cluster cannot be used
        return []


def _is_blank(image: np.ndarray) -> bool:
    return bool((image == image[0, 0]).all())
