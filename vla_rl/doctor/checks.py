"""The examination. Each check returns what it found, or raises an error that names the fix."""

import math
import platform
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

import numpy as np
import psutil
import torch
from packaging.requirements import Requirement
from PIL import Image

from vla_rl.checkpoint.run_folder import check_folder
from vla_rl.checkpoint.saves import saved_iteration
from vla_rl.cluster.launch import Cluster, check_resources
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.display import Display, Silent
from vla_rl.doctor.footprint import PROMPT_TOKENS, estimate_memory, published_agent
from vla_rl.doctor.preflight import check_disk, check_policy, check_recipe, existing_parent, save_bytes
from vla_rl.doctor.trial import RESULT_FILE, run_trial
from vla_rl.errors import OutOfMemory, UserError, WorkerError
from vla_rl.files import cache_dir, read_json
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import from_scratch_family, published_families
from vla_rl.run_spec import RunSpec, make_schedule
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.profiling import GIB
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Episode, View
from vla_rl.sim.registry import configured_suite, select_tasks
from vla_rl.sim.rendering.opengl import choose_backend

_RATIO_LIMIT = 0.02  # rounding stays far below this, and the clip far above


def run_checks(config: Config, run: Path, display: Display) -> list[str]:
    """Returns the names of the checks that failed. Nothing is written to `run`."""
    with tempfile.TemporaryDirectory(prefix=".doctor.", dir=_scratch_parent(run)) as scratch:
        it, passed, failed = _Examination(config, run, Path(scratch).resolve()), set[str](), []
        checks: list[tuple[str, Callable[[], str], set[str]]] = [  # with those that each builds on
            ("versions", check_versions, set()),
            ("devices", it.devices, set()),
            ("folder", it.folder, set()),
            ("suite", it.suite, set()),
            ("settings", it.settings, {"suite"}),
            ("checkpoint", it.checkpoint, {"suite"}),
            ("frame", it.frame, {"suite"}),
            ("memory", it.memory, set()),
            ("batches", it.batches, {"suite", "memory"}),
            ("disk", it.disk, {"batches"}),
            ("trial", it.trial, {"devices", "settings", "checkpoint", "frame", "batches"}),
            ("time", it.time, {"trial"}),
        ]
        for name, check, needs in checks:
            verdict, text = "skip", f"needs {', '.join(sorted(needs - passed))}"
            try:
                if needs <= passed:
                    verdict, text = "ok", check()
                    passed.add(name)
            except (UserError, WorkerError, OSError) as error:
                verdict, text = "FAIL", str(error)
                failed.append(name)
            display.say(f"{verdict:<5}{name:<11}" + text.replace("\n", "\n" + " " * 16))
    return failed


def _scratch_parent(run: Path) -> Path | None:
    """Beside the run, which every node of a cluster has to see too."""
    with suppress(UserError):
        check_disk(run, 0)
        return existing_parent(run.parent)
    return None


def check_versions() -> str:
    for needed in map(Requirement, requires("vla-rl") or ()):
        with suppress(PackageNotFoundError):
            applies = not needed.marker or needed.marker.evaluate({"extra": "libero"})
            if applies and not needed.specifier.contains(found := version(needed.name), prereleases=True):
                raise UserError(f"{needed.name} is {found}. Run: pip install '{needed.name}{needed.specifier}'")
    names = ("vla-rl", "torch", "transformers", "peft", "mujoco")
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in names)])


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.0f} MiB"


def _duration(seconds: float) -> str:
    units = [(name, unit) for name, unit in (("days", 86400), ("hours", 3600), ("minutes", 60)) if seconds >= 2 * unit]
    name, unit = units[0] if units else ("seconds", 1)
    return f"{seconds / unit:.0f} {name}"


class _Examination:
    """A check leaves in attributes what later ones need."""

    def __init__(self, config: Config, run: Path, scratch: Path) -> None:
        self._config, self._run, self._scratch = config, run, scratch
        self._plan: RunSpec | None = None

    def devices(self) -> str:
        config = self._config
        check_resources(ClusterSettings.from_config(config))
        if config.cluster.address:
            with Cluster(ClusterSettings.from_config(config)):
                return f"the cluster at {config.cluster.address} has room"
        cuda = choose_device(config.run.device).type == "cuda"
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if cuda else "no GPU in use"
        return f"{gpus}; {psutil.cpu_count()} cores, {_size(psutil.virtual_memory().total)}"

    def folder(self) -> str:
        check_folder(self._run, self._config)
        done = saved_iteration(self._run)
        return f"{self._run} would resume after iteration {done}" if done else f"{self._run} would begin a run"

    def suite(self) -> str:
        self._suite = suite = configured_suite(self._config.env)
        self._tasks = select_tasks(suite, self._config.env.tasks)
        assets = f", with assets in {folder}" if (folder := suite.asset_folder()) else ""
        return f"{len(self._tasks)} of {suite.name}'s {len(suite.tasks)} tasks{assets}"

    def settings(self) -> str:
        check_recipe(self._config, self._suite)
        return f"{self._config.algo.name}, with the {self._config.algo.loss} loss"

    def checkpoint(self) -> str:
        config = self._config
        check_policy(config, self._suite, self._tasks, self._run)
        base = Checkpoint.trainable(config.policy.path or self._write_stand_in())
        self._plan = RunSpec(config, base, self._suite, self._tasks)
        if config.policy.path is None:
            return "none, so the run imitates the expert first. A random compact policy stands in here"
        policy = self._plan.load_policy()
        return f"{policy.family} in {base.name}" + (f", statistics '{policy.stats_key}'" if policy.stats_key else "")

    def _write_stand_in(self) -> str:
        suite, folder = self._suite, self._scratch / "base"
        family = from_scratch_family(self._config.policy)
        assert family
        instructions = [task.instruction for task in suite.tasks]
        folder.mkdir()
        family.save(family.create(self._config.compact, suite.robot, instructions, None), folder)
        return str(folder)

    def frame(self) -> str:
        view = self._plan.load_policy().view if self._plan else View(self._suite.robot.cameras[:1], 256)
        with open_pool(self._suite, view, PoolSettings(faults=self._config.faults)) as pool:
            images = pool.first_images(Episode(self._tasks[0], 0, 1, settle_steps=self._suite.settle_steps))
        if any((image == image[0, 0]).all() for image in images):
            raise UserError(f"A camera's image is blank under {choose_backend()}. Set MUJOCO_GL to osmesa or egl.")
        Image.fromarray(np.hstack(list(images))).save(path := cache_dir() / "doctor.png")
        return f"rendered by {choose_backend()}. Check that it is upright: {path}"

    def _agent(self) -> tuple[Agent, int]:
        """With the length of its prompts."""
        config, plan = self._config, self._plan
        if plan:
            agent = plan.build_agent()
            return agent, agent.policy.prompts(plan.instructions).shape[1]
        if config.policy.family not in published_families():
            raise UserError(
                "It cannot be estimated until the checkpoint is right, or policy.family names a published one."
            )
        return published_agent(config), PROMPT_TOKENS

    def memory(self) -> str:
        config, (agent, tokens) = self._config, self._agent()
        self._chunk, self._save = agent.policy.chunk, save_bytes(agent)
        self._footprint = needs = estimate_memory(agent, config, tokens)
        text = f"about {_size(needs.updating)} a rank to update, and {_size(needs.acting)} to act"
        if not self._plan or config.cluster.address:  # it is meant for another machine
            return text + ("" if self._plan else f", for {config.policy.family} at its published size")
        cuda = config.run.device != "cpu" and torch.cuda.is_available()
        host = psutil.virtual_memory().total / config.learner.ranks
        room = torch.cuda.get_device_properties(0).total_memory if cuda else host
        if needs.updating > room:
            fix = "Lower learner.micro_batch, or try learner.activation_checkpointing, policy.dtype or learner.ranks"
        elif needs.acting > room:
            fix = "Lower rollout.batch_size, or set policy.dtype=bfloat16 or rollout.actors"
        else:
            return text
        raise UserError(f"It needs {text}, and a rank has {_size(room)}. {fix}.")

    def batches(self) -> str:
        config, settings = self._config, self._config.learner
        limit = make_schedule(config, self._suite, self._tasks).longest_episode
        self._rows = config.rollout.episodes * math.ceil(limit / self._chunk)
        if settings.minibatches > self._rows * config.rollout.keep_iterations:
            raise UserError(f"An iteration has at most {self._rows} chunks. Lower learner.minibatches to that or less.")
        step = math.ceil(self._rows * config.rollout.keep_iterations / settings.minibatches)
        passes = math.ceil(step / settings.micro_batch / (settings.ranks // settings.tensor_parallel))
        text = (
            f"{config.rollout.episodes} episodes give up to {self._rows} chunks; "
            f"{settings.epochs * settings.minibatches} steps take up to {step} each, in {passes} passes a rank"
        )
        share = math.ceil(config.rollout.episodes / (config.rollout.actors or settings.ranks))
        if (running := min(share, config.env.workers * config.env.episodes_per_worker)) < config.rollout.batch_size:
            text += f"\nOnly {running} episodes run at once, so rollout.batch_size={running} would save padding"
        return text

    def disk(self) -> str:
        config, (merged, state) = self._config, self._save
        buffer = self._rows * config.rollout.keep_iterations * self._footprint.row
        spilled = buffer * (buffer > config.rollout.spill_gib * GIB * config.learner.ranks)
        needed = 2 * merged + (config.run.keep_saves + config.run.keep_best + 1) * state + spilled
        text = f"up to {_size(needed)}; the buffer takes up to {_size(buffer)} of {'that' if spilled else 'memory'}"
        check_disk(self._run, needed if self._plan else 0)
        return f"{text}; {_size(shutil.disk_usage(existing_parent(self._run)).free)} are free"

    def trial(self) -> str:
        assert self._plan
        try:
            with Cluster(ClusterSettings.from_config(self._config), self._scratch) as cluster:
                cluster.run(partial(run_trial, self._plan, self._scratch), Silent())
        except OutOfMemory:
            raise UserError("The update ran out of memory. Lower learner.micro_batch.") from None
        except torch.OutOfMemoryError:
            raise UserError("Acting ran out of memory. Lower rollout.batch_size, or free the GPU.") from None
        first, self._timed = read_json(self._scratch / RESULT_FILE)["rounds"]
        if not (first["optimizer_steps"] and first["grad_norm"]):
            raise UserError("The gradient is zero or not finite. Check the tune.* keys, algo.loss and the checkpoint.")
        first.setdefault("first_ratio_error", 0.0)
        if first["first_ratio_error"] > _RATIO_LIMIT:
            raise UserError(
                f"Before any step, a ratio is {first['first_ratio_error']:.2g} away from 1, so acting and scoring "
                "disagree. Try policy.attention=eager or algo.ratio=token. In your own family, look for dropout."
            )
        if (fitted := self._timed["micro_batch"]) < self._config.learner.micro_batch:
            raise UserError(f"The update ran out of memory. Set learner.micro_batch={fitted}.")
        return (
            f"{self._timed['rows']} chunks collected and trained on; the first ratios are within "
            f"{first['first_ratio_error']:.0e} of 1; peak memory {_size(self._timed['update_gib'] * GIB)}"
        )

    def time(self) -> str:
        config, scale = self._config, self._rows / self._timed["rows"]
        collect, update = (scale * self._timed[f"{name}_seconds"] for name in ("collect", "update"))
        update *= config.learner.epochs * config.rollout.keep_iterations
        whole = config.run.iterations * (max(collect, update) if config.rollout.staleness else collect + update)
        return (
            f"if no episode ends early, about {_duration(collect)} to collect and {_duration(update)} to update; "
            f"{_duration(whole)} for {config.run.iterations} iterations"
        )
