"""`commutator simulate --plot`."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from commutator.protocol.errors import SetupError
from commutator.simulation.results import GOOD_SHARE
from commutator.simulation.study import Finding, Study

_POINTS = 400


def check_format(path: Path) -> None:
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix.lower().lstrip(".") not in formats or not path.parent.is_dir():
        raise SetupError(
            f"Cannot write a plot to {path}. Name a file in a folder that exists, such as plot.png or plot.svg."
        )


def plot(study: Study, findings: dict[str, Finding], path: Path) -> None:
    figure = Figure(figsize=(4.2 * (2 + study.search_capacity), 3.6), layout="constrained")
    ttft, itl, *others = figure.subplots(1, 2 + study.search_capacity)
    for mode, finding in findings.items():
        width = 2.4 if mode == "kv" else 1.2
        for axes, values in ((ttft, finding.latencies.ttft_ms), (itl, finding.latencies.itl_ms)):
            places = range(0, len(values), max(1, len(values) // _POINTS))
            axes.plot([values[n] for n in places], [(n + 1) / len(values) for n in places], label=mode, linewidth=width)
        for axes in others:
            axes.plot(*zip(*sorted(finding.good_by_speedup.items()), strict=True), marker=".", linewidth=width)
    for axes, name, goal in (
        (ttft, "time to first token", study.goals.ttft_ms),
        (itl, "inter-token latency", study.goals.itl_ms),
    ):
        axes.set(xscale="log", xlabel=f"{name} (ms), at speed-up {study.speedup:g}", ylabel="requests at or below")
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.axvline(goal, color="grey", linestyle=":")
    for axes in others:
        axes.set(xlabel="speed-up", ylabel="good requests", ylim=(0.5, 1.01))
        axes.axhline(GOOD_SHARE, color="grey", linestyle=":")
    for axes in figure.axes:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.2)
    ttft.legend()
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error
