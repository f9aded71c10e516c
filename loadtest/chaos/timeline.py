"""Draws a run: throughput, readiness, weight version and faults, on one time axis."""

from itertools import groupby, pairwise
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from loadtest.chaos.history import History, Probe
from loadtest.chaos.stack import GATEWAYS
from loadtest.chaos.watch import READY_KEY

_READINESS_LABELS = {True: "ready", False: "not ready", None: "no answer"}
_READINESS_COLOURS = {True: "#7cc4a0", False: "#d9622b", None: "#333333"}
# By the first word of a fault's kind. Any other fault is an outage.
_CONTROL_COLOURS = {
    "abort": "#777777",
    "pause": "#e0a020",
    "update": "#8a5cb8",
    "rollout": "#8a5cb8",
    "adapter": "#8a5cb8",
}
_OUTAGE_COLOUR = "#c23b3b"
_LINE_COLOUR = "#2b6ca3"


def draw(history: History, kinds: list[str], title: str, path: Path) -> None:
    end = history.duration()
    figure = Figure(figsize=(14, 9), layout="constrained")
    panels = figure.subplots(4, sharex=True, height_ratios=(3, 1.3, 2, 5))
    throughput, readiness, version, faults = panels
    throughput.set_title(title, loc="left")
    _draw_throughput(throughput, history, end)
    _draw_readiness(readiness, history)
    _draw_version(version, history, end)
    _draw_faults(faults, history, kinds, end)
    faults.set(xlabel="seconds", xlim=(0, end))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_throughput(axes: Axes, history: History, end: float) -> None:
    times = []
    rates = []
    # Arrivals are counted by the tenth of a second, and drawn by the half.
    for first in range(0, int(end * 10), 5):
        tokens = sum(history.arrivals[tenth] for tenth in range(first, first + 5))
        times.append(first / 10)
        rates.append(2 * tokens)
    axes.fill_between(times, rates, step="post", color=_LINE_COLOUR, linewidth=0)

    for index, audit in enumerate(history.audits):
        label = "audit, no clients" if index == 0 else None
        axes.axvline(audit.began, color="black", linestyle=":", label=label)
    if history.audits:
        _legend_above(axes)
    axes.set(ylabel="tokens/s at the clients", ylim=(0, None))


def _draw_readiness(axes: Axes, history: History) -> None:
    sources = [READY_KEY, *GATEWAYS]
    for row, source in enumerate(sources):
        probes = [probe for probe in history.probes if probe.source == source]
        for first, following in pairwise(_changes(probes)):
            began = first.period.began
            width = following.period.began - began
            _draw_bar(axes, row, began, width, colour=_READINESS_COLOURS[first.ready])
    row_labels = [READY_KEY] + [f"{name} /ready" for name in GATEWAYS]
    axes.set_yticks(range(len(sources)), row_labels)
    axes.invert_yaxis()

    handles = []
    for ready, label in _READINESS_LABELS.items():
        handles.append(Patch(color=_READINESS_COLOURS[ready], label=label))
    _legend_above(axes, handles=handles, ncols=3)


def _changes(probes: list[Probe]) -> list[Probe]:
    """The first probe of each run of equal answers, and then the very last probe."""
    runs = groupby(probes[:-1], key=lambda probe: probe.ready)
    return [next(run) for _, run in runs] + probes[-1:]


def _draw_version(axes: Axes, history: History, end: float) -> None:
    labels = list(history.versions)
    times = [began for began, _ in history.fleet_versions]
    numbers = [labels.index(label) for _, label in history.fleet_versions]
    if numbers:
        axes.step([*times, end], [*numbers, numbers[-1]], where="post", color=_LINE_COLOUR)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(_version_label)
    axes.set_ylabel("weight version")


def _version_label(number: float, tick_index: float) -> str:
    return f"v{number:.0f}" if number else "default"


def _draw_faults(axes: Axes, history: History, kinds: list[str], end: float) -> None:
    # A kill takes no time, so without a least width its bar would not show.
    least_width = end / 400
    for fault in history.faults:
        began = fault.period.began
        ended = min(fault.period.ended, end)
        width = max(ended - began, least_width)
        first_word = fault.kind.split("-")[0]
        colour = _CONTROL_COLOURS.get(first_word, _OUTAGE_COLOUR)
        _draw_bar(axes, kinds.index(fault.kind), began, width, colour)
    axes.set_yticks(range(len(kinds)), kinds)
    axes.set_ylim(len(kinds) - 0.4, -0.6)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)


def _draw_bar(axes: Axes, row: int, began: float, width: float, colour: str) -> None:
    axes.broken_barh([(began, width)], (row - 0.4, 0.8), facecolor=colour)


def _legend_above(axes: Axes, handles: list[Patch] | None = None, ncols: int = 1) -> None:
    axes.legend(
        handles=handles,
        ncols=ncols,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        frameon=False,
        borderpad=0,
    )
