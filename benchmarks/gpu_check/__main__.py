"""Runs the `gpu` tests and a short iteration of each single-GPU recipe, and writes what it measured to one file.

This process only keeps time and writes the file. It imports no torch, so it holds no GPU memory, and a broken
installation is recorded like any other failure.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from benchmarks.gpu_check.process import Budget, run_part
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.table import format_report

TOTAL_SECONDS = 520  # leaves 20 of the 9 minutes for starting, and for ending a part that hangs
# The most that the other parts may take, as shares of the total. The recipes get whatever is left.
_MACHINE_SHARE = 0.12
_TESTS_SHARE = 0.28
_RENDERER_SHARE = 0.04


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", help="names or files, run on one rank; default: all single-GPU recipes")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the time limit; default: %(default)s")
    parser.add_argument("--toy", action="store_true", help="run tiny networks on the CPU, to test the check itself")
    return parser.parse_args()


def run_parts(report: Report, recipes: list[str], total_seconds: float, toy: bool) -> None:
    budget = Budget(total_seconds)
    machine = run_part("benchmarks.gpu_check.machine:describe", {"toy": toy}, _MACHINE_SHARE * total_seconds)
    report.add("machine", machine)
    if machine["status"] != "passed":
        return

    tests = run_part("benchmarks.gpu_check.gpu_tests:run", {"toy": toy}, _TESTS_SHARE * total_seconds)
    report.add("tests", tests)

    recipes = recipes or machine["single_gpu_recipes"]
    renderer_seconds = _RENDERER_SHARE * total_seconds
    for index, recipe in enumerate(recipes):
        arguments = {"recipe": recipe, "toy": toy, "peak_tflops": machine["peak_tflops"]}
        seconds = budget.share(parts_left=len(recipes) - index, reserved=renderer_seconds)
        report.add_recipe(Path(recipe).stem, run_part("benchmarks.gpu_check.iteration:measure", arguments, seconds))

    renderer = run_part("benchmarks.gpu_check.renderer:probe", {}, min(renderer_seconds, budget.remaining()))
    report.add("renderer", renderer)


def main() -> int:
    arguments = parse_arguments()
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if arguments.toy else first_gpu
    os.environ["HF_HUB_OFFLINE"] = "1"
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the running part is ended too
        signal.signal(ending, signal.default_int_handler)

    try:
        report = Report(arguments.out, arguments.toy)
    except OSError as error:
        sys.exit(f"{arguments.out} cannot be written: {error.strerror}. Name another file with --out.")
    try:
        run_parts(report, arguments.recipes, arguments.seconds, arguments.toy)
        report.finish()
    except KeyboardInterrupt:
        report.write()
        print("Interrupted.", file=sys.stderr)
    print(format_report(report.content))
    print(f"\nWrote {arguments.out}.")
    return 0 if report.content["status"] == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
