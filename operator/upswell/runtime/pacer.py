"""When each autoscaler takes its sample, and what happens when there is no time for all of them.

Samples that are due start a few at a time, oldest first. Past its capacity the operator therefore samples everything
less often, while its event loop stays quick enough for time-outs, watches, wake-ups and the Lease.
"""

import asyncio
import heapq
import itertools
import logging
import math
import time
import zlib
from collections import Counter

from upswell.runtime import metrics

log = logging.getLogger(__name__)

_SLOTS = 20
"""Moments in a second. Autoscalers that share one run the same code back to back, which is much cheaper."""
_LEAST_GAP = 0.5
"""Between two samples. A rate over less time than this would be mostly noise."""
_PAGES_AT_ONCE = 100
_JUDGE_EVERY = 10.0
_BEHIND, _CAUGHT_UP = 1.1, 1.02
_IGNORED_SECONDS = 3
"""The worst seconds of each stretch do not count. After a freeze all autoscalers are late
together just once, whereas a shortage of CPU goes on."""


class SampleClock:
    """The moment in each second at which one autoscaler takes its sample."""

    def __init__(self, uid: str, *, now: float) -> None:
        self._phase = (zlib.crc32(uid.encode()) % _SLOTS + 0.5) / _SLOTS
        self._due = math.ceil(now - self._phase)
        self.second = self._due - 1
        """That of the latest sample."""

    @property
    def due(self) -> float:
        return self._due + self._phase

    @property
    def moment(self) -> float:
        return self.second + self._phase

    def begin(self, *, now: float) -> int:
        """Returns how many seconds went without a sample. A late sample counts for the present, not for those."""
        previous, self.second = self.second, max(self._due, math.floor(now - self._phase))
        self._due = max(self.second + 1, math.ceil(now + _LEAST_GAP - self._phase))
        return self.second - previous - 1


class Overload:
    """Whether the operator as a whole keeps up."""

    def __init__(self) -> None:
        self.interval: float | None = None
        """While it does not: the mean time between an autoscaler's samples."""
        self._since: float | None = None
        # Both by the second in which a sample began.
        self._taken: Counter[int] = Counter()
        self._missed: Counter[int] = Counter()

    def count(self, missed: int, *, now: float) -> None:
        metrics.SAMPLES.inc()
        self._taken[int(now)] += 1
        if missed:
            metrics.MISSED_SAMPLES.inc(missed)
            self._missed[int(now)] += missed
        if self._since is None:
            self._since = now
        elif now - self._since >= _JUDGE_EVERY:
            for second, _ in self._missed.most_common(_IGNORED_SECONDS):
                del self._taken[second], self._missed[second]
            if self._taken:
                self._judge(1 + self._missed.total() / self._taken.total())
            self._since, self._taken, self._missed = now, Counter(), Counter()

    @property
    def remark(self) -> str | None:
        return (
            None if self.interval is None else f"the operator is short of CPU and samples every {self.interval:.1f} s"
        )

    def _judge(self, interval: float) -> None:
        was_behind = self.interval is not None
        self.interval = interval if interval > (_CAUGHT_UP if was_behind else _BEHIND) else None
        if self.interval is not None and not was_behind:
            advice = "give it a whole core, or raise the chart's replicas"
            log.warning("%s; %s", self.remark, advice, extra={"fields": {"event": "overloaded"}})
        elif was_behind and self.interval is None:
            log.info("the operator samples every second again", extra={"fields": {"event": "caught_up"}})


class Pacer:
    """Starts the samples that are due, a few at a time."""

    def __init__(self) -> None:
        self.overload = Overload()
        self._waiting: list[tuple[float, int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, clock: SampleClock, *, pages: int) -> None:
        """Returns when the next sample, of about so many pages, may begin."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (clock.due, next(self._arrivals), max(1, pages), turn))
        if self._waiting[0][-1] is turn:
            self._set_timer()
        await turn
        now = time.monotonic()
        self.overload.count(clock.begin(now=now), now=now)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self._waiting:
            wait = self._waiting[0][0] - time.monotonic()
            # uvloop rounds to milliseconds, and would otherwise call early, again and again.
            self._timer = asyncio.get_running_loop().call_later(wait + 0.001 if wait > 0 else 0, self._release)

    def _release(self) -> None:
        now, room = time.monotonic(), _PAGES_AT_ONCE
        while self._waiting and room > 0 and self._waiting[0][0] <= now:
            _, _, pages, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                turn.set_result(None)
                room -= pages
        self._set_timer()
