"""Telling loops that something has changed, so that they need not poll."""

import asyncio
import time
from collections.abc import AsyncIterator

from upswell.runtime.retry import wait_at_most

_LEAST_REST = 0.02
_REST_RATIO = 9


class Changes:
    """A signal with any number of followers."""

    def __init__(self) -> None:
        self._events: set[asyncio.Event] = set()

    def notify(self) -> None:
        for event in self._events:
            event.set()

    def subscribe(self) -> asyncio.Event:
        """An event that every change sets, for a follower that must not rest and that lasts as long as this."""
        self._events.add(event := asyncio.Event())
        return event

    async def follow(self, resync_seconds: float) -> AsyncIterator[None]:
        """Yields at once, after each change, and otherwise every so many seconds.

        It rests nine times as long as each turn took, so a burst of changes takes a tenth of the CPU at most.
        """
        event = self.subscribe()
        try:
            while True:
                event.clear()
                began = time.thread_time()
                yield
                await asyncio.sleep(max(_LEAST_REST, _REST_RATIO * (time.thread_time() - began)))
                await wait_at_most(event, resync_seconds)
        finally:
            self._events.discard(event)
