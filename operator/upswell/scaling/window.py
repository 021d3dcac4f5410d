"""A sliding window of time buckets, with Knative's arithmetic."""

import math

import numpy as np
from numpy.typing import NDArray

AVERAGE_DIGITS = 6
"""Knative rounds an average to this many decimals, so a smaller load counts as none."""


def round_half_away(value: float, digits: int) -> float:
    scale = 10.0**digits
    return math.copysign(math.floor(abs(value) * scale + 0.5), value) / scale


class Window:
    """The samples of the last so many seconds, in buckets.

    Samples in one bucket add up. A gap between two samples counts as zeros, but the time after the last does not.
    """

    def __init__(self, seconds: float, *, bucket: float = 1) -> None:
        self._bucket = bucket
        self._ring = np.zeros(math.ceil(seconds / bucket))
        self._first = 0
        self._last: int | None = None
        # A decision and its status ask for the same average several times, and each call into numpy is dear.
        self._average: tuple[int, float] | None = None
        self._weighted: tuple[int, float] | None = None

    def __len__(self) -> int:
        return len(self._ring)

    @property
    def alpha(self) -> float:
        """The newest bucket's weight in the weighted average."""
        return max(0.2, 1 - math.pow(0.0001, 1 / len(self)))

    def record(self, value: float, *, now: float) -> None:
        index, size = self._index(now), len(self._ring)
        self._average = self._weighted = None
        if self._last is None or index - self._last >= size:
            self._ring.fill(0)
            self._first = self._last = index
        elif self._last - index >= size:
            return
        for skipped in range(self._last + 1, index):
            self._ring[skipped % size] = 0
        self._ring[index % size] = value if index > self._last else self._ring[index % size] + value
        if index > self._last:
            self._last = index
        elif index < self._first:
            self._first = index

    def resize(self, seconds: float, *, now: float) -> None:
        """Keep the newest samples that fit. Time that was never seen does not count as zeros."""
        ring = np.zeros(math.ceil(seconds / self._bucket))
        if len(ring) == len(self):
            return
        if self._last is None or self.is_empty(now=now):
            self._last = None
        else:
            self._first = max(self._first, self._last - min(len(ring), len(self)) + 1)
            kept = np.arange(self._first, self._last + 1)
            ring[kept % len(ring)] = self._ring[kept % len(self)]
        self._ring = ring
        self._average = self._weighted = None

    def shift(self, seconds: int) -> None:
        buckets = math.ceil(seconds / self._bucket)
        self._ring, self._first = np.roll(self._ring, buckets), self._first + buckets
        self._last = None if self._last is None else self._last + buckets
        self._average = self._weighted = None

    def is_empty(self, *, now: float) -> bool:
        return self._last is None or self._index(now) - self._last > len(self)

    def values(self, *, now: float) -> NDArray[np.float64]:
        """The buckets still inside the window, oldest first, up to the last one written."""
        return self._span(self._index(now)).copy()

    def average(self, *, now: float) -> float:
        index = self._index(now)
        if self._average is None or self._average[0] != index:
            values = self._span(index)
            mean = float(np.add.reduce(values)) / len(values) if len(values) else 0.0
            self._average = index, round_half_away(mean, AVERAGE_DIGITS)
        return self._average[1]

    def weighted_average(self, *, now: float) -> float:
        if self._last is None:
            return 0.0
        index = self._index(now)
        if self._weighted is None or self._weighted[0] != index:
            values, silence = self.values(now=now), max(0, index - self._last)
            ages = np.arange(len(values))[::-1] + silence
            self._weighted = index, float((values * self.alpha * (1 - self.alpha) ** ages).sum())
        return self._weighted[1]

    def _span(self, index: int) -> NDArray[np.float64]:
        """A view if the buckets do not wrap around."""
        ring, last = self._ring, self._last
        if last is None:
            return ring[:0]
        size = len(ring)
        oldest = max(self._first, index - size + 1, last - size + 1)
        if oldest > last:
            return ring[:0]
        start, end = oldest % size, last % size + 1
        return ring[start:end] if start < end else np.concatenate((ring[start:], ring[:end]))

    def _index(self, now: float) -> int:
        return math.floor(now / self._bucket)
