"""Measuring the lag of our own event loop, so that it is not mistaken for a slow server."""

import asyncio
import math
import time

_TICK_SECONDS = 0.1
_TICKS_UNASKED = 100
_SHORTEST_LAG = 0.25


class LagMonitor:
    """Adds up the time for which the event loop was blocked. It counts nothing unless `run` is running."""

    def __init__(self) -> None:
        self._past = 0.0
        self._next_tick = math.inf
        self._is_asked = asyncio.Event()

    def seconds(self, *, now: float) -> float:
        """The total lag so far. It includes an overdue tick, since after a stall a reply may be handled first."""
        self._is_asked.set()
        return self._total(now)

    def tick(self, *, now: float) -> None:
        self._past, self._next_tick = self._total(now), now + _TICK_SECONDS

    def _total(self, now: float) -> float:
        overdue = now - self._next_tick
        return self._past + overdue if overdue > _SHORTEST_LAG else self._past

    async def run(self) -> None:
        """It ticks only while somebody asks, since each tick wakes a process that may have nothing else to do."""
        while True:
            self._is_asked.clear()
            for _ in range(_TICKS_UNASKED):
                self.tick(now=time.monotonic())
                await asyncio.sleep(_TICK_SECONDS)
            if not self._is_asked.is_set():
                self._next_tick = math.inf
                await self._is_asked.wait()
