"""One page of Prometheus metrics from those of several workers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_USAGE = "vllm:kv_cache_usage_perc"
_POOL = "vllm:cache_config_info"
_SAMPLE_START = re.compile(rb"^(?P<name>[^#{ \n]+)(?P<brace>\{?)", re.MULTILINE)
_COUNTING_TYPES = ("counter", "histogram")
# A worker that was frozen or cut off comes back with its counts, which must not be added twice.
_ABSENT_WORKERS_KEPT = 256

_Series = tuple[str, frozenset[tuple[str, str]]]


def page_of(families: Iterable[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))


def with_fleet(fleet: str, page: bytes) -> bytes:
    """The page with one more label on each sample. A fleet's name needs no escapes."""

    def labelled(start: re.Match[bytes]) -> bytes:
        end = b"," if start["brace"] else b"}"
        return b'%b{fleet="%b"%b' % (start["name"], fleet.encode(), end)

    return _SAMPLE_START.sub(labelled, page)


def merge_pages(pages: Iterable[bytes]) -> bytes:
    """One page from several.

    The format allows one header per metric family, with all of the family's samples under it, so
    the pages can't simply be joined.
    """
    families: dict[bytes, list[bytes]] = {}
    for page in pages:
        _, *sections = (b"\n" + page).split(b"\n# HELP ")
        for section in sections:
            help_text, type_line, *samples = section.rstrip(b"\n").split(b"\n")
            if type_line not in families:
                families[type_line] = [b"# HELP " + help_text, type_line]
            families[type_line] += samples
    return b"".join(b"\n".join(lines) + b"\n" for lines in families.values())


class WorkerTotals:
    """The workers as if they were one, for a reader that takes a single series of each metric.

    Gauges are those of the present workers. Counters and histograms also have the last counts of
    the workers that have gone, since a reader takes any fall for a restart from zero.
    """

    def __init__(self) -> None:
        self._counted: dict[str, Metric] = {}  # each family of counts, summed so far
        self._last_counts: dict[str, dict[_Series, float]] = {}  # by worker, the latest seen last

    def page(self, pages: Mapping[str, bytes]) -> bytes:
        """`pages` are by worker."""
        gauges: dict[str, Metric] = {}
        for worker, page in pages.items():
            families = list(text_string_to_metric_families(page.decode()))
            self._count(worker, [each for each in families if each.type in _COUNTING_TYPES])
            for family in families:
                if family.type not in _COUNTING_TYPES:
                    _like(family, gauges).samples += family.samples
        while len(self._last_counts) > len(pages) + _ABSENT_WORKERS_KEPT:
            del self._last_counts[next(iter(self._last_counts))]
        for family in self._counted.values():
            family.samples = _summed(family.samples)
        _total_gauges(gauges)
        return page_of([*gauges.values(), *self._counted.values()])

    def _count(self, worker: str, families: list[Metric]) -> None:
        """Add what the worker has counted since it was last seen."""
        last = self._last_counts.pop(worker, {})
        for family in families:
            total = _like(family, self._counted)
            for sample in family.samples:
                series = _series(sample)
                total.samples.append(sample._replace(value=sample.value - last.get(series, 0)))
                last[series] = sample.value
        self._last_counts[worker] = last


def _like(family: Metric, families: dict[str, Metric]) -> Metric:
    """The one of the same name in `families`, to which an empty one is added if need be."""
    if family.name not in families:
        families[family.name] = Metric(family.name, family.documentation, family.type)
    return families[family.name]


def _total_gauges(families: dict[str, Metric]) -> None:
    pools = families[_POOL].samples if _POOL in families else []
    for name, family in families.items():
        if name == _POOL:
            family.samples = _as_one_pool(pools)
        elif name == _USAGE:
            family.samples = _summed(_weighted_by_pool(family.samples, pools))
        else:
            family.samples = _summed(family.samples)


def _summed(samples: Iterable[Sample]) -> list[Sample]:
    sums: dict[_Series, float] = defaultdict(float)
    for sample in samples:
        sums[_series(sample)] += sample.value
    return [Sample(name, dict(labels), value) for (name, labels), value in sums.items()]


def _series(sample: Sample) -> _Series:
    return sample.name, frozenset(_without_engine(sample).items())


def _weighted_by_pool(shares: list[Sample], pools: list[Sample]) -> list[Sample]:
    blocks = {pool.labels["engine"]: int(pool.labels["num_gpu_blocks"]) for pool in pools}
    total = sum(blocks.values())
    return [
        share._replace(value=share.value * blocks[share.labels["engine"]] / total)
        for share in shares
    ]


def _as_one_pool(pools: list[Sample]) -> list[Sample]:
    """This metric has its numbers in its labels."""
    labels = _without_engine(pools[0])
    for name in ("num_gpu_blocks", "kv_cache_size_tokens"):
        labels[name] = str(sum(int(pool.labels[name]) for pool in pools))
    return [Sample(_POOL, labels, 1)]


def _without_engine(sample: Sample) -> dict[str, str]:
    return {name: value for name, value in sample.labels.items() if name != "engine"}
