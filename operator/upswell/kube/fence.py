"""What a replica may write, and until when.

Each task works behind a fence, such as that of its autoscaler's shard, and the tasks that it starts inherit the fence.
The client asks it before every write, so no controller can forget to.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import TypeVar

Result = TypeVar("Result")


class Fence:
    """One right to write, such as a shard's. While it is open, `allowance` says for how many more seconds it holds."""

    def __init__(self, allowance: Callable[[], float] = lambda: math.inf, *, is_open: bool = False) -> None:
        self.is_open = False
        self._allowance, self._is_draining = allowance, False
        self._opened, self._closed = asyncio.Event(), asyncio.Event()
        self._writes, self._no_writes = 0, asyncio.Event()
        if is_open:
            self.open()

    @property
    def held(self) -> bool:
        return self.remaining() > 0

    def remaining(self) -> float:
        return self._allowance() if self.is_open and not self._is_draining else 0

    def open(self) -> None:
        if not self.is_open:
            self.is_open, self._closed = True, asyncio.Event()
            self._opened.set()

    def close(self) -> None:
        self.is_open = False
        self._opened.clear()
        self._closed.set()

    async def drain(self) -> None:
        """Allow no more writes, and wait for those that are under way. It stays open, so the work goes on."""
        self._is_draining = True
        while self._writes:
            self._no_writes.clear()
            await self._no_writes.wait()

    async def run_while_open(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Start `work` behind this fence whenever it opens, and cancel it when it closes."""
        while True:
            await self._opened.wait()
            closed = self._closed
            async with asyncio.TaskGroup() as tasks:
                task = start_fenced(lambda: self, lambda: tasks.create_task(work()))
                await closed.wait()
                task.cancel()

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Around one write, which ends with TimeoutError when the allowance does. Renewals put that off."""
        loop, timer = asyncio.get_running_loop(), None

        def check() -> None:
            nonlocal timer
            if (left := self._allowance()) <= 0:
                deadline.reschedule(loop.time())
            elif math.isfinite(left):
                timer = loop.call_later(left, check)

        self._writes += 1
        try:
            async with asyncio.timeout(None) as deadline:
                check()
                yield
        finally:
            if timer:
                timer.cancel()
            self._writes -= 1
            self._no_writes.set()


_find_fence = contextvars.ContextVar[Callable[[], Fence | None]]("fence")


def start_fenced(find: Callable[[], Fence | None], start: Callable[[], Result]) -> Result:
    """Call `start`. The tasks that it creates may write only while `find` returns a fence that is held."""
    context = contextvars.copy_context()
    context.run(_find_fence.set, find)
    return context.run(start)


async def run_fenced(find: Callable[[], Fence | None], work: Callable[[], Awaitable[Result]]) -> Result:
    token = _find_fence.set(find)
    try:
        return await work()
    finally:
        _find_fence.reset(token)


def current_fence() -> Fence | None:
    """That of the running task."""
    return _find_fence.get(lambda: None)()
