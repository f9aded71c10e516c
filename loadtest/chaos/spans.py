"""Between a choice's spans, as a reply lists them, and one label for each of its tokens."""

from itertools import groupby
from typing import NamedTuple

from loadtest.chaos.history import Json


class Label(NamedTuple):
    base: str
    adapter: str | None = None

    @property
    def version(self) -> str:
        """What a chunk's system_fingerprint says."""
        return self.adapter or self.base


def label_of(span: Json) -> Label:
    if "base_version" in span:
        return Label(span["base_version"], span["version"])
    return Label(span["version"])


def spans_of(labels: list[Label]) -> list[Json]:
    spans = []
    start = 0
    for label, run in groupby(labels):
        end = start + len(list(run))
        span = {"version": label.version, "start": start, "end": end}
        spans.append(span | {"base_version": label.base} if label.adapter else span)
        start = end
    return spans


def labels_of(spans: list[Json]) -> list[Label]:
    labels = []
    for span in spans:
        labels += [label_of(span)] * (span["end"] - span["start"])
    return labels
