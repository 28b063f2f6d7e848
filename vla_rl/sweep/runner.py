"""Runs a sweep's runs, several at a time if asked, and keeps `sweep.json`, which says how each one ended."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from vla_rl.checkpoint.run_folder import check_folder, lock_run
from vla_rl.cluster.launch import count_runs_that_fit
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.limits import check_count
from vla_rl.config.parsing import Section, validate
from vla_rl.config.recipes import is_run
from vla_rl.display import Display
from vla_rl.errors import UserError, WorkerError
from vla_rl.evaluation.results import RESULTS_FILE, read_results
from vla_rl.evaluation.statistics import describe
from vla_rl.files import check_format, read_json, write_json
from vla_rl.folders import HeldFolder, lock_folder, make_folder, require_new
from vla_rl.reporting.html import check_report
from vla_rl.runtime.devices import default_threads
from vla_rl.study.folder import write_study
from vla_rl.study.grouping import group_runs
from vla_rl.study.runs import StudiedRun
from vla_rl.sweep.plan import MAX_RUNS, PlannedRun
from vla_rl.sweep.process import RunProcess
from vla_rl.sweep.sharing import STAGE_NAMES, SharedStages

SWEEP_FILE = "sweep.json"
FORMAT = 1
_POLL_S = 0.5


class _RunStatus(Section):
    settings: str  # their checksum
    error: str | None = None


class _SweepState(Section):
    format: int = FORMAT
    runs: dict[str, _RunStatus] = {}  # noqa: RUF012


def run_sweep(
    runs: list[PlannedRun], out: Path, varied_keys: list[str], parallel: int | None, display: Display
) -> None:
    """Finish every run that can be finished, and write the report. Then raise `WorkerError` if any failed."""
    if parallel is not None:
        check_count("--parallel", parallel, MAX_RUNS)
    with lock_folder(out):
        statuses = _read_statuses(out)
        check_report(out)
        for run in runs:
            check_folder(run.folder, run.config.changed("run", remote=None))
        pending = [run for run in runs if not _is_finished(run, statuses)]
        slots = min(len(pending), parallel or _default_parallel(pending))
        display.say(f"{len(runs)} runs in {out}, of which {len(runs) - len(pending)} have finished.")

        scheduler = _Scheduler(runs, out, statuses, slots, display)
        scheduler.run(pending)
        failures = {run.name: statuses[run.name].error for run in runs if statuses[run.name].error}
        notes = [f"{name} failed: {error}" for name, error in failures.items()]
        studied = [StudiedRun.read(run.folder) for run in runs if is_run(run.folder)]
        if studied:
            write_study(group_runs(studied, varied_keys=varied_keys), out, display, notes=notes)
    if failures:
        raise WorkerError(
            f"{len(failures)} of {len(runs)} runs failed. The same command tries them again.\n" + "\n".join(notes)
        )


def _read_statuses(out: Path) -> dict[str, _RunStatus]:
    path = out / SWEEP_FILE
    if not path.exists():
        require_new(out)
        return {}
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    return dict(validate(_SweepState, content, str(path)).runs)


def _is_finished(run: PlannedRun, statuses: dict[str, _RunStatus]) -> bool:
    ended_well = statuses.get(run.name) == _RunStatus(settings=run.settings_checksum)
    return ended_well and (run.folder / "eval/after" / RESULTS_FILE).exists()


def _default_parallel(runs: Sequence[PlannedRun]) -> int:
    addresses = {run.config.cluster.address for run in runs}
    address = addresses.pop() if len(addresses) == 1 else None
    if address is None:
        return 1
    return count_runs_that_fit(address, [ClusterSettings.from_config(run.config) for run in runs])


def gpus_of_slot(slot: int, slots: int) -> list[str]:
    """Divide this machine's GPUs among the runs that go at once. If there are too few, they take turns."""
    count = torch.cuda.device_count()
    if slots == 1 or count == 0:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    share = count // slots
    return gpus[slot * share : (slot + 1) * share] if share else [gpus[slot % count]]


class _Scheduler:
    def __init__(
        self, runs: list[PlannedRun], out: Path, statuses: dict[str, _RunStatus], slots: int, display: Display
    ) -> None:
        """It keeps `statuses` up to date."""
        self._out = out
        self._held_folder = HeldFolder(out)
        self._statuses = statuses
        self._slots = slots
        self._display = display
        self._stages = SharedStages(runs)
        self._running: dict[int, RunProcess] = {}  # by slot

    def run(self, runs: list[PlannedRun]) -> None:
        for run in runs:
            self._statuses.pop(run.name, None)
        self._write_state()
        waiting = list(runs)
        total = sum(run.config.run.iterations for run in runs)
        try:
            while waiting or self._running:
                self._collect_ended()
                self._start_ready(waiting)
                self._display.progress("Sweeping", total - self._iterations_left(waiting), total)
                time.sleep(_POLL_S if self._running else 0)
        finally:
            for process in self._running.values():
                process.ask_to_stop()
            for process in self._running.values():
                process.close()

    def _iterations_left(self, waiting: list[PlannedRun]) -> int:
        left = sum(run.config.run.iterations for run in waiting)
        for process in self._running.values():
            left += max(1, process.run.config.run.iterations - process.iterations_done)  # it has yet to be evaluated
        return left

    def _start_ready(self, waiting: list[PlannedRun]) -> None:
        for run in list(waiting):
            free_slots = [slot for slot in range(self._slots) if slot not in self._running]
            if not free_slots:
                return
            if not self._stages.must_wait(run, [process.run for process in self._running.values()]):
                waiting.remove(run)
                try:
                    self._running[free_slots[0]] = self._start(run, free_slots[0])
                except UserError as error:
                    self._record_status(run, str(error))

    def _start(self, run: PlannedRun, slot: int) -> RunProcess:
        self._held_folder.check()
        config = run.config
        is_local = config.cluster.address is None
        if is_local and self._slots > 1 and config.run.threads is None:
            processes = self._slots * (config.learner.ranks + config.rollout.actors)
            config = config.changed("run", threads=default_threads(processes))
        with lock_run(run.folder, config):  # which writes its config.yaml
            shared = [STAGE_NAMES[stage] for stage in self._stages.copy_into(run)]

        log = self._out / "logs" / f"{run.name}.log"
        make_folder(log.parent)
        self._display.say(f"Starting {run.name}" + (f", which reuses {', '.join(shared)}" if shared else ""))
        return RunProcess(run, log, gpus_of_slot(slot, self._slots) if is_local else [])

    def _collect_ended(self) -> None:
        for slot, process in list(self._running.items()):
            if process.has_ended:
                del self._running[slot]
                process.close()
                failure = process.describe_failure()
                self._record_status(process.run, failure and f"{failure} Its output is in {process.log}.")

    def _record_status(self, run: PlannedRun, error: str | None) -> None:
        self._statuses[run.name] = _RunStatus(settings=run.settings_checksum, error=error)
        self._write_state()
        if error:
            self._display.say(f"Failed {run.name}: {error}")
        else:
            self._display.say(f"Finished {run.name}: {describe(read_results(run.folder / 'eval/after'))}")

    def _write_state(self) -> None:
        self._held_folder.check()
        write_json(self._out / SWEEP_FILE, _SweepState(runs=self._statuses).model_dump(mode="json"))
