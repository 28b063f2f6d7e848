"""The check's results in a few lines, for the console."""

from typing import Any

from benchmarks.gpu_check.report import list_parts

_TITLES = ("Recipe", "Rows", "Collect s", "of peak", "Update s", "of peak", "GiB", "Estimated GiB", "Whole, est. s")


def format_report(content: dict[str, Any]) -> str:
    lines = [""]
    machine = content.get("machine", {})
    if "peak_tflops" in machine:
        peaks = [f"{tflops:.3g} ({source})" for source, tflops in machine["peak_tflops"].items() if tflops]
        lines.append(f"{machine['gpu'] or 'CPU, at toy size'}. Peak TFLOP/s: {', '.join(peaks)}.")
    counts = content.get("tests", {}).get("counts")
    if counts:
        lines.append("Tests: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + ".")
    for skip in content.get("tests", {}).get("skipped", []):
        if skip["test"].endswith(".py"):  # it counts once, however many tests it has
            lines.append(f"All of {skip['test']} was skipped: {skip['message']}")
    renderer = content.get("renderer", {})
    if "ms_per_frame" in renderer:
        lines.append(f"Renderer: {renderer['name']}, {renderer['ms_per_frame']:.1f} ms a frame.")

    rows = [_row(name, result) for name, result in content.get("recipes", {}).items() if "seconds" in result]
    if rows:
        lines += ["", *_align([_TITLES, *rows]), ""]
    for name, result in list_parts(content).items():
        if result["status"] != "passed":
            first_line = result["message"].partition("\n")[0]
            lines.append(f"{name} {result['status']}: {first_line}")
    lines.append(f"Result: {content['status']}, after {content['wall_seconds']:.0f} s.")
    return "\n".join(lines)


def _row(name: str, result: dict[str, Any]) -> tuple[str, ...]:
    memory = [result["memory_gib"][phase] for phase in ("collect", "update")]
    return (
        name,
        str(result["size"]["measured"]["rows"]),
        f"{result['seconds']['collect']:.1f}",
        _share_of_peak(result, "collect"),
        f"{result['seconds']['update']:.1f}",
        _share_of_peak(result, "update"),
        f"{max(phase['allocated'] for phase in memory):.1f}",
        f"{max(phase['estimate'] for phase in memory):.1f}",
        f"{result['estimated_whole_iteration_seconds']['total']:.0f}",
    )


def _share_of_peak(result: dict[str, Any], phase: str) -> str:
    if "flops" not in result:
        return "-"
    shares = result["flops"][phase]["share_of_peak"]
    return f"{shares.get('data_sheet', shares['matmul']):.0%}"


def _align(rows: list[tuple[str, ...]]) -> list[str]:
    name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        numbers = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *numbers]))
    return lines
