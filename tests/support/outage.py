"""Stopping a process for tests that run side by side."""

import asyncio
import contextlib

from support.cluster import eventually


class Outage:
    """One stop and one start for all the tests of a crowd. Each does its part in `async with outage():`."""

    def __init__(self, stop, start):
        self._stop, self._start = stop, start
        self._preparing, self._inside = set(), set()
        self._stopping = self._starting = None

    @contextlib.asynccontextmanager
    async def place(self):
        """The fixture. A test that fails holds nobody up."""
        self._preparing.add(test := asyncio.current_task())
        try:
            yield self._during
        finally:
            self._preparing.discard(test)
            self._inside.discard(test)

    @contextlib.asynccontextmanager
    async def _during(self):
        self._inside.add(test := asyncio.current_task())
        self._preparing.remove(test)
        await eventually(lambda: not self._preparing, 180)
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await self._stopping
        yield
        self._inside.remove(test)
        await eventually(lambda: not self._inside, 180)
        self._starting = self._starting or asyncio.create_task(self._start())
        await self._starting
