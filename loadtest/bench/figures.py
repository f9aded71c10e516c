"""A benchmark's results: taken in turns, printed and plotted."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

Subject = TypeVar("Subject")
Result = TypeVar("Result")

_FIRST_COLOUR = "#1b7f9e"
_OTHER_COLOUR = "#a9b1b7"


@dataclass(frozen=True)
class Figure:
    load: str
    unit: str
    # By subject. The first is compared with each of the others.
    values: dict[str, float]

    def __str__(self) -> str:
        first_name, *other_names = self.values
        first_value = self.values[first_name]
        text = f"{self.load}, {self.unit}: {first_name} {first_value:.1f}"
        for name in other_names:
            value = self.values[name]
            if value:
                text += f"; {name} {value:.1f} (ratio {first_value / value:.2f})"
        return text


def in_turns(
    subjects: Mapping[str, Subject], rounds: int, measure: Callable[[Subject], Result]
) -> dict[str, list[Result]]:
    """Each subject's results. A machine's speed drifts, and taking turns spreads that over all."""
    results: dict[str, list[Result]] = {name: [] for name in subjects}
    for _ in range(rounds):
        for name, subject in subjects.items():
            results[name].append(measure(subject))
    return results


def medians_in_turns(
    subjects: Mapping[str, Subject], rounds: int, measure: Callable[[Subject], float]
) -> dict[str, float]:
    results = in_turns(subjects, rounds, measure)
    return {name: statistics.median(values) for name, values in results.items()}


def median_of(runs: Sequence[Figure]) -> Figure:
    """One figure from several runs of it."""
    names = runs[0].values
    values = {name: statistics.median(run.values[name] for run in runs) for name in names}
    return replace(runs[0], values=values)


def plot(figures: list[Figure], path: Path) -> None:
    """Draw one bar chart for each figure, two to a row."""
    from matplotlib.figure import Figure as Picture

    rows = math.ceil(len(figures) / 2)
    picture = Picture(figsize=(10, 1.45 * rows), layout="constrained")
    for position, figure in enumerate(figures, start=1):
        names = list(figure.values)
        values = list(figure.values.values())
        colours = [_FIRST_COLOUR] + [_OTHER_COLOUR] * (len(names) - 1)
        axes = picture.add_subplot(rows, 2, position)
        bars = axes.barh(names, values, color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_title(f"{figure.load}: {figure.unit}", fontsize=9, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=110)
