"""The recipe `libero_cpu`: its gain on the official evaluation states, sampled and greedy, and its learning curve.

python -m benchmarks.libero_cpu [FOLDER]

Every step resumes. The curve is written to FOLDER/curve.svg.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.evaluation.statistics import describe, describe_change
from vla_rl.files import read_json
from vla_rl.reporting.html import render

GREEDY = ("libero_cpu", "eval.temperature=0", "eval.seeds=1", "eval.videos=0")


def vla_rl(*words: object) -> None:
    subprocess.run([Path(sys.executable).with_name("vla-rl"), *map(str, words)], check=True, stdout=sys.stderr)


def main(folder: Path) -> None:
    run = folder / "run"
    vla_rl("train", "libero_cpu", f"run.dir={run}")
    (folder / "curve.svg").write_text(render("curve.svg", metrics=read_metrics(run)) + "\n")
    for name, model in (("before", run / "base"), ("after", run / "latest" / "merged")):
        vla_rl("eval", model, *GREEDY, "--out", folder / "greedy" / name)

    rows = ["| Actions | Before | After | Paired change |", "|---|---|---|---|"]
    for name, evaluations in (("sampled", run / "eval"), ("greedy", folder / "greedy")):
        pair, out = [evaluations / "before", evaluations / "after"], folder / f"comparison-{name}"
        shutil.rmtree(out, ignore_errors=True)
        vla_rl("compare", *pair, "eval.videos=0", "--out", out)
        rates = " | ".join(describe(read_json(one / "results.json")) for one in pair)
        rows.append(f"| {name} | {rates} | {describe_change(read_json(out / 'comparison.json'))} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-libero-cpu"))
