"""A benchmark's results: taken in turns, printed and plotted."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    load: str
    unit: str
    values: dict[
        str, float
    ]  # the first is the subject, and the others are what it is compared with

    def __str__(self) -> str:
        (subject, own), *others = self.values.items()
        ratios = "".join(
            f"; {name} {value:.1f} (ratio {own / value:.2f})" for name, value in others if value
        )
        return f"{self.load}, {self.unit}: {subject} {own:.1f}{ratios}"


def in_turns(
    subjects: Mapping[str, T], rounds: int, measure: Callable[[T], float]
) -> dict[str, float]:
    """Medians. Taking turns spreads the machine's drift over all of the subjects."""
    runs = [{name: measure(subject) for name, subject in subjects.items()} for _ in range(rounds)]
    return {name: statistics.median(run[name] for run in runs) for name in subjects}


def plot(figures: list[Figure], path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    rows = -(-len(figures) // 2)
    picture = Picture(figsize=(10, 1.45 * rows), layout="constrained")
    for index, figure in enumerate(figures, 1):
        axes = picture.add_subplot(rows, 2, index)
        colours = ["#1b7f9e"] + ["#a9b1b7"] * (len(figure.values) - 1)
        axes.bar_label(
            axes.barh(list(figure.values), list(figure.values.values()), color=colours),
            fmt="%.1f",
            padding=3,
        )
        axes.set_title(f"{figure.load}: {figure.unit}", fontsize=9, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=110)
