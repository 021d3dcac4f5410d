"""Recognising the engines on a page, and reading their running, waiting and finished requests."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from upswell.api import metric_names
from upswell.api.engines import ENGINES, IN_FLIGHT, Engine, Metrics, OwnScrape, Role, engine_with_prefix
from upswell.api.metric import Matcher, MetricSelector
from upswell.api.source import REQUESTS
from upswell.scaling.scaler import is_load
from upswell.sources.exposition import MOST_METRIC_BYTES, Series, TooManySeriesError, exported_names
from upswell.sources.family import Family, Kind
from upswell.sources.reader import (
    INVALID,
    NEEDS_BASELINE,
    NO_SERIES,
    OLDEST_BASELINE,
    OPERATOR_LAGGED,
    MetricReader,
    NoReadingError,
    Problem,
)

NO_ENGINE = Problem("NoEngine", "the page shows no engine that Upswell knows")
_NOT_COUNTED = Problem("NotCounted", "the engine has no counter of requests")
_DECLARED = re.compile(rb"# TYPE ([a-zA-Z_:][\w:]{0,200}) (\w{1,16})[ \t\r]*+\n")
_MOST_DECLARED = 10_000
_MOST_GUESSES = 8
_LOOK_EVERY = 15.0
_SCRAPE = re.compile(rb'="/(?:(?:prometheus/)?metrics|(?:actuator/|stats/)?prometheus)/?"')
_PROBE = re.compile(rb'="/(?:(?:health|healthz|readyz|livez)/?|actuator(?:/[^"]*)?)"')
_LONGEST_SCRAPE = 1.0
_SERIES_BYTES = 200
"""Reading a series has a fixed cost too, which is about that of this many bytes of labels."""


def find_engines(page: bytes) -> list[Engine]:
    """The engines on the page, best first. Each lists only the metrics that the page has, as the page names them."""
    types = {it[1].decode(): it[2] for it in itertools.islice(_DECLARED.finditer(page), _MOST_DECLARED)}
    names = {*exported_names(page), *types}
    found = [it for engine in ENGINES for prefix in engine.prefixes if (it := _as_shown(engine, prefix, names, page))]
    guesses = sorted(
        (name for name in names if metric_names.shows_running_work(name) and not metric_names.is_engines_gauge(name)),
        key=lambda name: ("http" not in name, "request" not in name, len(name), name),
    )
    gauges = [MetricSelector(name) for name in guesses if not _is_part_of_another(name, names)][:_MOST_GUESSES]
    counted = (name for name in names if metric_names.is_request_counter(name) and types.get(name) != b"gauge")
    counters = tuple(map(MetricSelector, sorted(counted)[:_MOST_GUESSES]))
    in_flight = [
        replace(IN_FLIGHT, running=(gauge,), finished=counters)
        for gauge in gauges
        if types.get(gauge.name, b"untyped") in (b"gauge", b"untyped", b"unknown")
    ]
    return sorted([*found, *in_flight], key=rank)


def rank(engine: Engine) -> int:
    """An engine's precedence. Of several on a page or in a pod, the one with the lowest rank does the real work."""
    return [it.name for it in ENGINES].index(engine.name)


def serving_engine(engines: Iterable[Engine]) -> Engine | None:
    """The engine to scale on. A gauge like jobs_in_progress keeps a target awake, but does not count its requests."""
    return next(
        (it for it in engines if it.name != IN_FLIGHT.name or re.search("http|req|in_?flight", it.running[0].name)),
        None,
    )


def may_show_an_engine_later(page: bytes) -> bool:
    """TGI's page is empty, and TensorRT-LLM's and SGLang's can lack their gauges, until a request has come."""
    return not page.strip() or any(map(engine_with_prefix, exported_names(page)))


def _as_shown(engine: Engine, prefix: str, names: set[str], page: bytes) -> Engine | None:
    def shown(metrics: Iterable[MetricSelector]) -> Metrics:
        named = (metric._replace(name=prefix + metric.name) for metric in metrics)
        return tuple(it for it in named if it.name in names and (not it.matchers or _has_series(page, it)))

    running, waiting = shown(engine.running)[:1], shown(engine.waiting)
    if not (running or waiting):
        return None
    return replace(
        engine,
        running=running,
        waiting=waiting,
        finished=shown(engine.finished),
        progress=shown(engine.progress),
        running_seconds=shown(engine.running_seconds)[:1],
        busy_microseconds=next(iter(shown(filter(None, [engine.busy_microseconds]))), None),
    )


def _is_part_of_another(name: str, names: set[str]) -> bool:
    stem, _, suffix = name.rpartition("_")
    return suffix in ("sum", "gsum", "bucket") or (suffix in ("count", "gcount") and f"{stem}_sum" in names)


def _has_series(page: bytes, metric: MetricSelector) -> bool:
    return any(Family(metric.name, Kind.GAUGE).parts(page, metric.matchers))


class EnginePage:
    """The engines on one server's page, with methods to read their requests.

    It looks for the engines again whenever the page gains or loses a line.
    """

    def __init__(self, matchers: Iterable[Matcher] = (), uncounted: set[str] | None = None) -> None:
        """`uncounted` has the gauges that are known not to count our scrape. A workload's pods can share it."""
        self.engines: list[Engine] = []
        self._matchers = tuple(matchers)
        self._uncounted = set() if uncounted is None else uncounted
        self._families: dict[str, Family] = {}
        self._lines = -1
        self._bytes_read = 0

    def begin(self, page: bytes, *, look: bool = True) -> None:
        """Start on a new page. Call this before the other methods."""
        self._bytes_read = 0
        if look and (lines := _count_lines(page)) != self._lines:
            self.engines = find_engines(page)
            self._lines, self._families = lines, {}

    def running(self, page: bytes, engine: Engine) -> float | None:
        """The running requests, less our own scrape. None if there is no such gauge with the source's labels."""
        series = self._valid(page, engine.running, Kind.GAUGE)
        if not series:
            return None
        if engine.own_scrape is OwnScrape.NEVER:
            return sum([it.value for it in series])
        running = sum(it.value for it in series if not _is_ours(it))
        if not running:
            self._uncounted.add(engine.running[0].name)
        is_labelled = any(_SCRAPE.search(it.label_text) for it in series)
        return max(0, running - 1) if running and not is_labelled and self._counts_scrape(page, engine) else running

    def waiting(self, page: bytes, engine: Engine) -> float:
        return sum([it.value for it in self._valid(page, engine.waiting, Kind.GAUGE)], 0.0)

    def counted(self, page: bytes, counters: Metrics) -> float:
        """The sum of these counters, without the series whose labels show scrapes or health probes."""
        return sum(it.value for it in self._valid(page, counters, Kind.COUNTER) if not _is_ours(it))

    def _counts_scrape(self, page: bytes, engine: Engine) -> bool:
        """Whether the gauge counts our scrape. If unsure, say no: a request that is mistaken for it may be cut off."""
        if engine.own_scrape is OwnScrape.ALWAYS:
            return True
        if engine.running[0].name in self._uncounted:
            return False
        if engine.running_seconds and sum(it.value for it in self._series(page, engine.running[0])) == 1:
            return sum(it.value for it in self._series(page, engine.running_seconds[0])) < _LONGEST_SCRAPE
        # Names that begin alike come from one middleware, so if the counter has our path, the gauge sees us too.
        namespace = engine.running[0].name.partition("_")[0] + "_"
        siblings = (counter for counter in engine.finished if counter.name.startswith(namespace))
        counted = (it for counter in siblings for it in self._series(page, counter, Kind.COUNTER))
        return any(_SCRAPE.search(it.label_text) for it in counted)

    def _valid(self, page: bytes, metrics: Metrics, kind: Kind) -> list[Series]:
        found = []
        for metric in metrics:
            narrowed = metric._replace(matchers=metric.matchers + self._matchers) if self._matchers else metric
            for series in self._series(page, narrowed, kind):
                if not is_load(series.value):
                    raise NoReadingError(INVALID, f"{metric.name} is negative or not a finite number")
                found.append(series)
        return found

    def _series(self, page: bytes, metric: MetricSelector, kind: Kind = Kind.GAUGE) -> list[Series]:
        """A metric's series. A page may have many request metrics, so one size limit covers all of them together."""
        if self._bytes_read > MOST_METRIC_BYTES:
            raise TooManySeriesError("the page's request metrics have too many series")
        family = self._families.get(metric.name) or self._families.setdefault(metric.name, Family(metric.name, kind))
        series = family.distinct(*family.parts(page, metric.matchers))
        self._bytes_read += sum([len(it.label_text) + _SERIES_BYTES for it in series])
        return series


def _is_ours(series: Series) -> bool:
    return b'="/' in series.label_text and bool(_SCRAPE.search(series.label_text) or _PROBE.search(series.label_text))


class EngineMetric(NamedTuple):
    """A request to read the running, waiting or finished requests of whichever engine a page shows."""

    role: Role
    matchers: frozenset[Matcher] = frozenset()


@dataclass(slots=True)
class _Count:
    value: float
    at: float


class EngineReader:
    """Reads an EngineMetric from one server's pages."""

    selector = REQUESTS

    def __init__(self, metric: EngineMetric) -> None:
        self.engine: Engine | None = None
        self._role, self._matchers = metric.role, tuple(sorted(metric.matchers))
        self._page = EnginePage(self._matchers)
        self._looked_at = -math.inf
        self._finished: _Count | None = None
        self._busy: MetricReader | None = None

    @property
    def shows_queue(self) -> bool:
        return self.engine is not None and self.engine.has_queue

    def read(self, page: bytes, *, now: float, quiet_after: float = 60, lagged: bool = False) -> float | Problem:
        try:
            look = now - self._looked_at >= _LOOK_EVERY or self._is_another_page(page)
            self._page.begin(page, look=look)
            if look:
                self._looked_at, self.engine = now, serving_engine(self._page.engines)
            if self._role is Role.WAITING:
                return self._page.waiting(page, self.engine) if self.engine and self.engine.waiting else 0.0
            if self.engine is None:
                self._looked_at = -math.inf
                return NO_ENGINE
            if self._role is Role.RUNNING:
                return self._running(page, self.engine, now, lagged)
            return OPERATOR_LAGGED if lagged else self._finished_per_second(page, self.engine, now)
        except NoReadingError as error:
            return error.problem
        except TooManySeriesError as error:
            return Problem(INVALID, str(error))

    def _is_another_page(self, page: bytes) -> bool:
        """The search may have moved on from a proxy's page to that of the model server behind it."""
        engine = self.engine
        return engine is not None and not engine.has_queue and engine.running[0].name.encode() not in page

    def _running(self, page: bytes, engine: Engine, now: float, lagged: bool) -> float | Problem:
        if (running := self._page.running(page, engine)) is not None:
            return running
        if engine.running:
            # Either the gauge has not been used yet, or the page is no longer this engine's.
            self._looked_at, gauge = -math.inf, engine.running[0].name
            is_unused = gauge.encode() in page and not self._matchers
            return 0.0 if is_unused else Problem(NO_SERIES, f"{gauge} has no series to read")
        if engine.busy_microseconds is None:
            return 0.0
        self._busy = self._busy or MetricReader(engine.busy_microseconds._replace(matchers=self._matchers))
        busy = self._busy.read(page, now=now, lagged=lagged)
        return busy if isinstance(busy, Problem) else busy / 1e6

    def _finished_per_second(self, page: bytes, engine: Engine, now: float) -> float | Problem:
        if not engine.finished:
            return _NOT_COUNTED
        # The guessed counters may be several views of the same requests.
        counters = engine.finished[:1] if engine.name == IN_FLIGHT.name else engine.finished
        before, self._finished = self._finished, _Count(self._page.counted(page, counters), now)
        if before is None or not 0 < now - before.at < OLDEST_BASELINE or self._finished.value < before.value:
            return NEEDS_BASELINE
        return max(0, self._finished.value - before.value - own_scrapes(engine)) / (now - before.at)


def own_scrapes(engine: Engine) -> int:
    """How much each of our scrapes adds to the engine's counter, where no label tells it apart."""
    return int(engine.own_scrape is OwnScrape.ALWAYS)


def _count_lines(page: bytes) -> int:
    """bytes.count takes five times as long."""
    return int(np.count_nonzero(np.frombuffer(page, np.uint8) == ord("\n")))
