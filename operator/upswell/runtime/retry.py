"""What loops that keep trying have in common: how they wait, and how they log a failure that repeats."""

import asyncio
import contextlib
import logging

from upswell.kube.errors import FencedError, KubeError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    """Before Python 3.12, `asyncio.wait_for` can swallow a cancellation that comes together with the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class RepeatFilter:
    """Lets a loop log each failure once."""

    def __init__(self) -> None:
        self._last: str | None = None

    def is_new(self, error: Exception | None) -> bool:
        """Pass None after a success."""
        last, self._last = self._last, None if error is None else str(error)
        return last != self._last

    async def back_off(self, subject: str, error: Exception) -> None:
        """Log the failure if it is new, with a traceback if it is a bug, and pause before the next try."""
        if self.is_new(error) and not isinstance(error, FencedError):
            log.warning("%s: %s; trying again", subject, error, exc_info=not isinstance(error, KubeError))
        await asyncio.sleep(_RETRY_SECONDS)
