"""Runs the tests that are marked `gpu`, and records each outcome as it comes."""

import os
import re
from pathlib import Path

import pytest

from benchmarks.gpu_check.process import ROOT
from benchmarks.gpu_check.record import Failed, Record

_MESSAGE_CHARACTERS = 2000
_MISSING_PACKAGE = re.compile(r"ModuleNotFoundError: (No module named '(?!vla_rl|tests|benchmarks)[\w.]+')")


class _Outcomes:
    """A pytest plug-in. A file that needs a package that is not installed counts as one skipped test."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.passed: list[str] = []
        self.skipped: list[dict[str, str]] = []
        self.failed: list[dict[str, str]] = []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record.update(stage=nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        missing = _MISSING_PACKAGE.search(report.longreprtext)
        if report.failed and missing:
            self.skipped.append({"test": report.nodeid, "message": missing[1]})
            self._save()
        elif not report.passed:
            self._add_problem(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._add_problem(report)
        elif report.when == "call":
            self.passed.append(report.nodeid)
            self._save()

    def _add_problem(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            self.failed.append({"test": report.nodeid, "message": report.longreprtext[-_MESSAGE_CHARACTERS:]})
        else:
            reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "expected to fail"
            self.skipped.append({"test": report.nodeid, "message": reason.removeprefix("Skipped: ")})
        self._save()

    def _save(self) -> None:
        outcomes = {"passed": self.passed, "skipped": self.skipped, "failed": self.failed}
        self._record.update(counts={name: len(tests) for name, tests in outcomes.items()}, **outcomes)


def run(record: Record, toy: bool, root: str = str(ROOT)) -> None:
    """At toy size there is no GPU, so the tests are collected and then skip."""
    record.update(stage="collecting tests")
    os.chdir(root)
    # Only these files are imported. The others take long to, and may need simulators that are not installed.
    files = [str(path) for path in sorted(Path("tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    options = ["-m", "gpu and not slow", "--continue-on-collection-errors", "--tb=short", "-p", "no:cacheprovider"]
    outcomes = _Outcomes(record)
    exit_code = pytest.main([*options, f"--basetemp={record.scratch_dir / 'pytest'}", *files], plugins=[outcomes])

    if outcomes.failed:
        raise Failed(", ".join(failure["test"] for failure in outcomes.failed))
    if exit_code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise Failed(f"pytest could not run the tests, and ended with status {int(exit_code)}.")
    if not toy and not outcomes.passed:
        raise Failed("Every test was skipped.")
