"""Between a choice's spans, as a reply lists them, and one label for each of its tokens."""

from itertools import groupby

from loadtest.chaos.history import Json


def spans_of(labels: list[str]) -> list[Json]:
    spans = []
    start = 0
    for label, run in groupby(labels):
        end = start + len(list(run))
        spans.append({"version": label, "start": start, "end": end})
        start = end
    return spans


def labels_of(spans: list[Json]) -> list[str]:
    labels = []
    for span in spans:
        labels += [span["version"]] * (span["end"] - span["start"])
    return labels
