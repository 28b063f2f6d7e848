"""How the GPU check records parts that fail, keeps to its time, and what it leaves out of its file."""

import getpass
import json
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import process
from benchmarks.gpu_check.process import ROOT, run_part
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.table import format_report


def run(name, seconds=30):
    return run_part(f"tests.gpu_check.parts:{name}", {}, seconds)


def has_ended(pid):
    """A killed process takes a moment to end, and an orphan may never be reaped."""
    with suppress(psutil.NoSuchProcess):
        part = psutil.Process(pid)
        psutil.wait_procs([part], timeout=2)
        return part.status() == psutil.STATUS_ZOMBIE
    return True


def test_an_exception_is_recorded_with_what_came_before_it():
    result = run("raises")
    assert (result["status"], result["message"]) == ("failed", "MemoryError: CUDA out of memory")
    assert (result["stage"], result["build_seconds"]) == ("warming up", 3)
    assert "in raises" in result["traceback"]


def test_a_skip_is_recorded_with_its_reason():
    result = run("skips")
    assert (result["status"], result["message"]) == ("skipped", "It needs a larger card.")


def test_a_crash_is_recorded_with_its_place():
    result = run("crashes")
    assert result["status"] == "failed"
    assert "Segmentation fault" in result["message"]
    assert "timing" in result["message"]
    assert "in crashes" in result["output"]


def test_a_part_is_stopped_at_its_deadline():
    result = run("hangs", seconds=0.05)
    assert result["status"] == "failed"
    assert "deadline" in result["message"]
    assert result["wall_seconds"] < 5


@pytest.mark.slow
def test_a_hang_is_located_and_leaves_no_process():
    result = run("hangs", seconds=3)
    assert "in hangs" in result["output"]
    assert has_ended(result["child"])
    assert has_ended(run("hangs_deaf", seconds=3)["pid"])


def test_the_check_ends_within_nine_minutes_even_if_every_part_hangs(tmp_path, monkeypatch):
    now = [0.0]
    deadlines = []
    machine = {"status": "passed", "single_gpu_recipes": list("abcde"), "peak_tflops": {}}

    def hang(function, arguments, seconds):
        deadlines.append(seconds)
        now[0] += seconds + 2 * process._GRACE_SECONDS
        result = machine if function.endswith(":describe") else {"status": "failed", "message": "Too slow."}
        return result | {"wall_seconds": seconds}

    monkeypatch.setattr(process.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(command, "run_part", hang)
    report = Report(tmp_path / "check.json", toy=False)
    command.run_parts(report, [], command.TOTAL_SECONDS, toy=False)
    assert list(report.content["recipes"]) == list("abcde")
    assert min(deadlines) > 10
    assert now[0] < 9 * 60 - 10


@pytest.mark.parametrize(("part", "whole"), [("skipped", "passed"), ("failed", "failed")])
def test_the_file_is_rewritten_after_each_part(tmp_path, part, whole):
    path = tmp_path / "check.json"
    report = Report(path, toy=False)
    report.add_recipe("large", {"status": part, "message": "No room.", "wall_seconds": 1.0})
    assert json.loads(path.read_text())["status"] == "incomplete"
    assert json.loads(path.read_text())["recipes"]["large"]["message"] == "No room."
    report.finish()
    assert json.loads(path.read_text())["status"] == whole
    assert f"large {part}: No room." in format_report(report.content)


def test_the_file_names_no_user_host_or_home(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    monkeypatch.setenv("HOME", "/scratch/lovelace")
    text = f"{ROOT}/a.py {Path.home()}/b /home/babbage/c /tmp/pytest-of-ada/d node7:12 node7.lab.example adapter"
    path = tmp_path / "check.json"
    Report(path, toy=False).add("tests", {"status": "failed", "failed": [text, float("nan")], "wall_seconds": 1.0})
    expected = "<repository>/a.py <home>/b <home>/c /tmp/pytest-of-<user>/d <host>:12 <host> adapter"
    assert json.loads(path.read_text())["tests"]["failed"] == [expected, "nan"]


@pytest.mark.slow
def test_test_files_that_cannot_be_imported_do_not_stop_the_others(tmp_path):
    marker = "@pytest.mark." + "gpu"  # in two parts, or the check would collect this file
    marked = f"import pytest\n{marker}\ndef test_good(): pass\n{marker}\ndef test_bad(): assert 1 == 2\n"
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_unrelated.py").write_text("raise RuntimeError")
    (tmp_path / "tests/test_absent.py").write_text(f"import absent_simulator\n{marked}")
    (tmp_path / "tests/test_marked.py").write_text(marked)
    result = run_part("benchmarks.gpu_check.gpu_tests:run", {"toy": False, "root": str(tmp_path)}, 60)
    assert result["status"] == "failed"
    assert result["passed"] == ["tests/test_marked.py::test_good"]
    assert result["skipped"] == [{"test": "tests/test_absent.py", "message": "No module named 'absent_simulator'"}]
    (failure,) = result["failed"]
    assert "assert 1 == 2" in failure["message"]
    console = format_report({"status": "failed", "wall_seconds": 1, "tests": result})
    assert "All of tests/test_absent.py was skipped" in console
