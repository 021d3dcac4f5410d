"""Which of a page's metrics a selector means, and how that metric is read."""

import difflib
import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from upswell.api import engines
from upswell.api.metric import MetricSelector
from upswell.sources.exposition import Series, exported_names, find_lines

_DISTRIBUTIONS = ("histogram", "summary")
_PARTS = ("_bucket", "_count", "_sum")
_NAME_END = rb"(?:_total)?(?:_sum|_count)?(?:[{ \t]|\Z)"
_LONGEST_END = len("_total_count ")


class Kind(enum.StrEnum):
    GAUGE = "gauge"
    RATIO = "ratio"
    COUNTER = "counter"
    HISTOGRAM = "histogram"


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    """As the page spells it."""
    kind: Kind

    @property
    def suffixes(self) -> tuple[str, ...]:
        return ("_sum", "_count") if self.kind is Kind.HISTOGRAM else ("",)

    def series(self, page: bytes, selector: MetricSelector, suffix: str) -> list[Series]:
        found = find_lines(page, self.name + suffix, with_type=False).series
        return [series for series in found if selector.matches(series.labels)] if selector.matchers else found


class Search(NamedTuple):
    family: Family | None
    is_only_declared: bool = False
    """A metric with labels often has a TYPE line but no series until it is first used."""


def find_family(page: bytes, selector: MetricSelector) -> Search:
    tried = []
    for name in _candidates(page, selector):
        if kind := _kind(page, name, selector):
            return Search(Family(name, kind))
        tried.append(name)
    return Search(None, any(find_lines(page, name).type for name in tried))


def _candidates(page: bytes, selector: MetricSelector) -> Iterator[str]:
    for stem, names in engines.spellings(selector.name):
        if _ends_a_name(page, stem.encode()):
            yield from names


def _ends_a_name(page: bytes, stem: bytes) -> bool:
    """Each candidate costs several passes over the page, and for a metric that is absent, at every scrape."""
    if (first := page.find(stem)) < 0:
        return False
    end = page.rfind(stem) + len(stem) + _LONGEST_END
    return bool(re.compile(re.escape(stem) + _NAME_END).search(page, first, end))


def _kind(page: bytes, name: str, selector: MetricSelector) -> Kind | None:
    declared, series = find_lines(page, name)
    if declared == "summary" and any(matcher.label == "quantile" for matcher in selector.matchers):
        return Kind.RATIO
    if declared in _DISTRIBUTIONS:
        return Kind.HISTOGRAM
    if not series:
        has_parts = declared is None and all(find_lines(page, name + part).series for part in ("_sum", "_count"))
        return Kind.HISTOGRAM if has_parts else None
    if declared == "counter" or (declared != "gauge" and _is_cumulative(page, name)):
        return Kind.COUNTER
    return Kind.RATIO if engines.is_ratio(name) else Kind.GAUGE


def _is_cumulative(page: bytes, name: str) -> bool:
    if name.endswith(_PARTS):
        return find_lines(page, name.rpartition("_")[0]).type in _DISTRIBUTIONS
    return name.endswith("_total")


def suggestion(page: bytes, name: str) -> str:
    """The end of a sentence, naming up to three exported names that are like `name` in spelling or in words."""
    wanted = engines.unprefixed(name).lower()
    words = set(wanted.split("_"))

    def likeness(exported: str) -> float:
        bare = engines.unprefixed(exported).lower()
        shared_words = len(words & set(bare.split("_"))) / len(words)
        return max(difflib.SequenceMatcher(None, wanted, bare).ratio(), shared_words - 0.001 * len(bare))

    names = {exported.removesuffix("_bucket") for exported in exported_names(page) if not exported.endswith("_created")}
    ranked = sorted(((likeness(exported), exported) for exported in names), reverse=True)
    if alike := [exported for score, exported in ranked[:3] if score >= 0.45]:
        return f"; did you mean {' or '.join(alike)}?"
    if ranked:
        return f"; the page has {', '.join(exported for _, exported in ranked[:3])}{' and more' * (len(ranked) > 3)}"
    return "; the page has no metrics, so check the port and the path"
