"""Draws a run: throughput, readiness, weight version and faults, on one time axis."""

from itertools import groupby, pairwise
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from loadtest.chaos.history import History
from loadtest.chaos.stack import GATEWAYS
from loadtest.chaos.watch import READY_KEY

_READINESS = {
    True: ("ready", "#7cc4a0"),
    False: ("not ready", "#d9622b"),
    None: ("no answer", "#333333"),
}
_FAMILIES = {"abort": "#777777", "pause": "#e0a020", "update": "#8a5cb8"}
_OUTAGE, _LINE = "#c23b3b", "#2b6ca3"


def draw(history: History, kinds: list[str], title: str, path: Path) -> None:
    end = max(probe.period.ended for probe in history.probes)
    figure = Figure(figsize=(14, 9), layout="constrained")
    throughput, readiness, version, faults = figure.subplots(
        4, sharex=True, height_ratios=(3, 1.3, 2, 5)
    )
    throughput.set_title(title, loc="left")
    _throughput(throughput, history, end)
    _readiness(readiness, history)
    _version(version, history, end)
    _faults(faults, history, kinds, end)
    faults.set(xlabel="seconds", xlim=(0, end))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _throughput(axes: Axes, history: History, end: float) -> None:
    tenths = range(0, int(end * 10), 5)
    rates = [2 * sum(history.arrivals[tenth + step] for step in range(5)) for tenth in tenths]
    axes.fill_between(
        [tenth / 10 for tenth in tenths], rates, step="post", color=_LINE, linewidth=0
    )
    for index, audit in enumerate(history.audits):
        axes.axvline(
            audit.began, color="black", linestyle=":", label=None if index else "audit, no clients"
        )
    if history.audits:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
    axes.set(ylabel="tokens/s at the clients", ylim=(0, None))


def _readiness(axes: Axes, history: History) -> None:
    sources = [READY_KEY, *GATEWAYS]
    for row, source in enumerate(sources):
        probes = [probe for probe in history.probes if probe.source == source]
        for ready, run in groupby(pairwise(probes), lambda pair: pair[0].ready):
            pairs = list(run)
            began, ended = pairs[0][0].period.began, pairs[-1][1].period.began
            axes.broken_barh(
                [(began, ended - began)], (row - 0.4, 0.8), facecolor=_READINESS[ready][1]
            )
    axes.set_yticks(range(len(sources)), [READY_KEY, *(f"{name} /ready" for name in GATEWAYS)])
    axes.invert_yaxis()
    handles = [Patch(color=colour, label=label) for label, colour in _READINESS.values()]
    axes.legend(
        handles=handles,
        ncols=3,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        frameon=False,
        borderpad=0,
    )


def _version(axes: Axes, history: History, end: float) -> None:
    labels = list(history.versions)
    numbers = [labels.index(label) for _, label in history.fleet_versions]
    if numbers:
        times = [at for at, _ in history.fleet_versions]
        axes.step([*times, end], [*numbers, numbers[-1]], where="post", color=_LINE)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(lambda number, _: f"v{number:.0f}" if number else "default")
    axes.set_ylabel("weight version")


def _faults(axes: Axes, history: History, kinds: list[str], end: float) -> None:
    for fault in history.faults:
        began = fault.period.began
        width = max(min(fault.period.ended, end) - began, end / 400)  # so that a kill is visible
        colour = _FAMILIES.get(fault.kind.partition("-")[0], _OUTAGE)
        axes.broken_barh([(began, width)], (kinds.index(fault.kind) - 0.4, 0.8), facecolor=colour)
    axes.set_yticks(range(len(kinds)), kinds)
    axes.set_ylim(len(kinds) - 0.4, -0.6)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
