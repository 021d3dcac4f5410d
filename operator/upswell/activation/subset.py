"""The size of the subset of activators that a Service's traffic is spread over."""

import math

from upswell.scaling.delays import RollingMax

LEAST, MOST = 3, 100
REQUESTS_PER_SECOND_EACH, CONCURRENCY_EACH = 500, 500
"""A small part of what one can carry, since it carries other Services too."""
_SHRINK_AFTER = 600.0
"""Each change rewrites the EndpointSlice, which every node's proxy must follow."""


class SubsetSize:
    """The count rises with the traffic at once, and falls once that has stayed low."""

    def __init__(self, found: int, *, now: float) -> None:
        self._peak = RollingMax[int](bucket=30)
        self._peak.record(found, seconds=_SHRINK_AFTER, now=now)

    def count(self, *, rps: float, concurrency: float, now: float) -> int:
        needed = math.ceil(max(rps / REQUESTS_PER_SECOND_EACH, concurrency / CONCURRENCY_EACH))
        return min(max(LEAST, self._peak.record(needed, seconds=_SHRINK_AFTER, now=now)), MOST)
