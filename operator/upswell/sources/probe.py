"""One look at a page, by the same rules as the operator's."""

import asyncio
import time
from dataclasses import dataclass

from upswell.api.metric import MetricSelector
from upswell.http.address import Url
from upswell.http.client import HttpClient
from upswell.sources.family import Family, Kind, suggestion
from upswell.sources.reader import NOT_FOUND, MetricReader, NoReadingError, Problem

_CR_ALONE = "its lines end in CR alone, so the page reads as one line; end them with LF"


@dataclass(frozen=True, slots=True)
class Probe:
    family: Family
    value: float
    series: list[tuple[str, dict[str, str], float]]
    """The name, labels and value of each line that was read."""
    lifetime: bool = False
    """One page cannot show a rate or a recent mean, so the value covers the server's whole life."""


def probe_page(page: bytes, selector: MetricSelector) -> Probe:
    """Raises NoReadingError where the operator would have no reading."""
    reader = MetricReader(selector)
    try:
        family, parts = reader.find(page)
    except NoReadingError as error:
        if b"\r" in (text := page.strip()) and b"\n" not in text:
            raise NoReadingError(error.problem.reason, _CR_ALONE) from None
        hint = suggestion(page, selector.name) if error.problem.reason == NOT_FOUND else ""
        raise NoReadingError(error.problem.reason, error.problem.message + hint) from None
    lines = [
        (family.name + suffix, series.labels, series.value)
        for suffix, part in zip(family.suffixes, parts, strict=True)
        for series in part
    ]
    value = reader.read(page, now=0)
    if not isinstance(value, Problem):
        return Probe(family, value, lines)
    total, *counts = (sum(series.value for series in part) for part in parts)
    if family.kind is Kind.HISTOGRAM:
        total = total / counts[0] if counts[0] else 0.0
    return Probe(family, total, lines, lifetime=True)


async def probe_url(url: Url, selector: MetricSelector) -> Probe:
    """A counter or a histogram is read twice, a second apart."""
    client, reader = HttpClient(), MetricReader(selector)
    try:
        page = await client.get(url)
        reader.read(page, now=time.monotonic())
        if not (first := probe_page(page, selector)).lifetime:
            return first
        await asyncio.sleep(1)
        page = await client.get(url)
    finally:
        client.close()
    value, second = reader.read(page, now=time.monotonic()), probe_page(page, selector)
    if isinstance(value, Problem):
        raise NoReadingError(value.reason, f"the series of {second.family.name} changed between two readings")
    return Probe(second.family, value, second.series)
