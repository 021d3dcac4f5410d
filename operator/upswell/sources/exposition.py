"""Finding one metric's lines in a Prometheus text or OpenMetrics page, without parsing the rest.

All of this runs on the event loop, so each loop has a limit that keeps a call near a tenth of a second at worst.
"""

import functools
import itertools
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import NamedTuple

from upswell.api.metric import Matcher

MOST_SERIES = 10_000
MOST_METRIC_BYTES = 4 * 2**20
"""The limit on all the lines of one metric together."""
_MOST_METRIC_LINES = 3 * MOST_SERIES
_MOST_PAGE_LINES = 1_000_000
_MOST_MATCHED_BYTES = 2 * MOST_METRIC_BYTES
_LOOKUP_BYTES = 32
"""Looking up a label has a fixed cost too, which is about that of reading this many bytes."""
_FEW_MENTIONS = 100
_MOST_NAMES = 2000
_FEW_SERIES, _SHORT_SEARCHES, _LONGEST_SHORT_LINE = 100, 9, 4096
_QUOTED = rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_AFTER_NAME = re.compile(
    rb'(?:[ \t]*+\{([^"}]*+(?:%b[^"}]*+)*+)\}[ \t]*+|[ \t]++)(\S++)(?:[ \t]++([-+.\d]\S*+))?' % _QUOTED
)
_LABEL = re.compile(rb'([^\s,="]++|%b)\s*+=\s*+(%b)|[^\s,]++' % (_QUOTED, _QUOTED))
_TYPE_START = re.compile(rb"[ \t]*#[ \t]+TYPE[ \t]+")
_TYPE_END = re.compile(rb"[ \t]+([a-z]++)(?!\r[^\n])")
_NAME = re.compile(rb"^[ \t]*+([a-zA-Z_:][\w:]{0,200}+)[ \t{].*+", re.MULTILINE)
"""Matching the rest of the line is much quicker than looking for the next line's start at each of its bytes."""
_LONGEST_INDENT = 64
_NEWLINE = ord("\n")


class TooManySeriesError(ValueError):
    """A page, or one metric on it, passes a limit on what we are willing to read."""


class Series(NamedTuple):
    """One line of a metric: its labels, as the page writes them, and its value."""

    label_text: bytes
    value: float
    """NaN if the line could not be read."""

    @property
    def labels(self) -> dict[str, str]:
        """All of the labels. This is slow, so use it only for display, and use `label` or `matching` on a scrape."""
        pairs = _LABEL.findall(self.label_text)
        return {_text(name.strip(b'"')): _text(value[1:-1]) for name, value in pairs if name}

    def label(self, name: str) -> str:
        """One label's value. As in PromQL, a missing label is the empty string."""
        needle, pattern = _label_finder(name)
        found = needle in self.label_text and pattern.match(self.label_text)
        return _text(found[1][1:-1]) if found else ""


class Lines(NamedTuple):
    """What a page has under one exact name: its declared TYPE, and its series."""

    type: str | None
    series: list[Series]


class SeriesFinder:
    """Finds one metric's series in page after page of one server.

    The format keeps a metric's lines together, so most of a page need not be searched. Some exporters break that rule,
    so the whole page is searched whenever the number of series changes, and now and then besides.
    """

    __slots__ = ("_count", "_name", "_needle", "_short_searches")

    def __init__(self, name: str) -> None:
        self._name, self._needle = name, f"\n{name}".encode()
        self._count = self._short_searches = 0

    def find(self, page: bytes) -> list[Series]:
        if self._short_searches and len(series := self._first_run(page)) == self._count:
            self._short_searches -= 1
            return series
        series = find_lines(page, self._name, with_type=False).series
        self._count = len(series)
        self._short_searches = _SHORT_SEARCHES if 0 < len(series) <= _FEW_SERIES else 0
        return series

    def _first_run(self, page: bytes) -> list[Series]:
        """The first run of adjacent lines with this name. It is empty if they need the full parser."""
        series: list[Series] = []
        start = page.find(self._needle)
        while start >= 0 and len(series) <= self._count and page.startswith(self._needle, start):
            end = start + len(self._needle)
            if (start := page.find(b"\n", end, end + _LONGEST_SHORT_LINE)) < 0:
                return []
            if (line := _AFTER_NAME.match(page, end, start)) is None or line[3]:
                return series if line is None and page[end] not in b"{ \t" else []
            series.append(Series(line[1] or b"", _number(line[2])))
        return series


def find_lines(page: bytes, name: str, *, with_type: bool = True) -> Lines:
    """The TYPE and the series of exactly this name. Of a series' points with timestamps, only the newest is given."""
    series: list[Series] = []
    newest: dict[bytes, tuple[float, int]] = {}
    needle, kind, size, next_line = name.encode(), None, 0, None
    start = page.find(needle)
    for mentions in range(_MOST_METRIC_LINES):
        if start < 0:
            return Lines(kind, series)
        end = start + len(needle)
        if (line_end := page.find(b"\n", end)) < 0:
            line_end = len(page)
        if page[end : end + 1] in b"{ \t":
            before = b"" if page[start - 1] == _NEWLINE and start else _before(page, start)
            if not before or before.isspace():
                if (size := size + line_end - start) > MOST_METRIC_BYTES:
                    raise TooManySeriesError(f"the series of {name} take more than {MOST_METRIC_BYTES // 2**20} MB")
                _add_point(series, newest, _AFTER_NAME.match(page, end, line_end))
                if len(series) > MOST_SERIES:
                    raise TooManySeriesError(f"{name} has more than {MOST_SERIES:,} series")
            elif with_type and _TYPE_START.fullmatch(before) and (declared := _TYPE_END.match(page, end)):
                kind = declared[1].decode()
        if mentions - len(series) < _FEW_MENTIONS:
            start = page.find(needle, line_end)
        else:
            next_line = next_line or _line_finder(page, needle)
            start = found.end() - len(needle) if (found := next_line.search(page, line_end)) else -1
    raise TooManySeriesError(f"{name} has more than {_MOST_METRIC_LINES:,} lines")


def matching(series: list[Series], matchers: Iterable[Matcher]) -> list[Series]:
    """The series that `MetricSelector.matches` would accept. With no matchers, that is the list itself."""
    size = 0
    for label, sign, value in matchers:
        size += sum([len(it.label_text) for it in series]) + _LOOKUP_BYTES * len(series)
        if size > _MOST_MATCHED_BYTES:
            limit = f"{_MOST_MATCHED_BYTES // 2**20} MB"
            raise TooManySeriesError(f"the label matchers have more than {limit} of labels to go through; use fewer")
        is_equality = sign == "="
        series = [it for it in series if (it.label(label) == value) is is_equality]
    return series


def exported_names(page: bytes) -> set[str]:
    """The metric names on a page. A huge page gives only its first names."""
    names = dict.fromkeys(_NAME.findall(page, 0, 1024 * 1024))
    return {name.decode() for name in itertools.islice(names, _MOST_NAMES)}


def _before(page: bytes, start: int) -> bytes:
    """What precedes a mention on its line."""
    reach = max(0, start - _LONGEST_INDENT)
    return page[page.rfind(b"\n", reach, start) + 1 or reach : start].removeprefix(BOM_UTF8)


def _line_finder(page: bytes, needle: bytes) -> re.Pattern[bytes]:
    """A pattern for a name that occurs inside many other lines. It is slower for each byte, but skips those lines."""
    if page.count(b"\n") > _MOST_PAGE_LINES:
        raise TooManySeriesError(f"the page has more than {_MOST_PAGE_LINES:,} lines")
    return re.compile(rb"\n[ \t]*+(?:#[ \t]++TYPE[ \t]++)?%b(?=[{ \t])" % re.escape(needle))


def _add_point(series: list[Series], newest: dict[bytes, tuple[float, int]], line: re.Match[bytes] | None) -> None:
    """`newest` has the timestamp, and the index in `series`, of each series that came with a timestamp."""
    if line is None:
        series.append(Series(b"", math.nan))
        return
    label_text, value, timestamp = line.groups(b"")
    point = Series(label_text, _number(value))
    if timestamp:
        written = _number(timestamp)
        latest, index = newest.setdefault(label_text, (written, len(series)))
        if index < len(series):
            if written >= latest:
                newest[label_text], series[index] = (written, index), point
            return
    series.append(point)


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


@functools.lru_cache(maxsize=1024)
def _label_finder(name: str) -> tuple[bytes, re.Pattern[bytes]]:
    """The pattern steps over whole quoted strings, so that it never takes part of a value for a label."""
    needle = name.encode()
    wanted = rb'[\s,]*+(?:%b|"%b")\s*+=\s*+' % (re.escape(needle), re.escape(needle))
    return needle, re.compile(rb'(?:(?!%b)[^"]*+%b)*+%b(%b)' % (wanted, _QUOTED, wanted, _QUOTED))


def _text(raw: bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, so that different labels never become equal."""
    text = raw.decode(errors="surrogateescape")
    if "\\" not in text:
        return text
    # A regular expression would cost a call for each escape. Decoding never gives U+D800, so it can mark backslashes.
    return text.replace("\\\\", "\ud800").replace('\\"', '"').replace("\\n", "\n").replace("\ud800", "\\")
