"""When Python's collector of reference cycles runs."""

import asyncio
import gc
import time

_YOUNG_OBJECTS = 50_000
_SHORTEST_REST = 20.0
_CPU_SHARE = 0.001


async def keep_collecting() -> None:
    """Python counts allocations, which in a steady operator all but cancel out. Left to that, it would keep the
    cycles of deleted autoscalers and closed connections for days.
    """
    # Decoding a burst of events makes many short-lived objects, and the default would collect far too often.
    gc.set_threshold(_YOUNG_OBJECTS, 10, 10)
    gc.freeze()  # What the imports made need not be scanned again.
    cost = 0.0
    while True:
        await asyncio.sleep(max(_SHORTEST_REST, cost / _CPU_SHARE))
        started = time.thread_time()
        gc.collect()
        cost = time.thread_time() - started
