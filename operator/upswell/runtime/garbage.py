"""When Python's collector of reference cycles runs, and the return of freed memory to the system."""

import asyncio
import ctypes
import gc
import time

from aiohttp import client_reqrep

_YOUNG_OBJECTS = 50_000
_NEVER = 2**31 - 1
_YOUNG_REST, _IDLE_REST, _LONGEST_YOUNG_REST = 0.25, 1.0, 4.0
_YOUNG_CPU_SHARE = 0.01
_FEW_OBJECTS = 200
_SHORTEST_REST = 20.0
_CPU_SHARE = 0.001
_C_LIBRARY = ctypes.CDLL(None)


async def keep_collecting_all() -> None:
    """Python counts allocations, which in a steady process all but cancel out. Left to that, it would keep the
    cycles of deleted autoscalers, dropped routes and closed connections for days.
    """
    gc.freeze()  # What start-up made need not be scanned again.
    rest = _SHORTEST_REST
    while True:
        await asyncio.sleep(rest)
        started = time.thread_time()
        collect_all()
        rest = max(_SHORTEST_REST, (time.thread_time() - started) / _CPU_SHARE)


async def keep_collecting() -> None:
    """For the operator, where the young generations are collected by the clock too."""
    # Decoding a burst of events makes many short-lived objects, and the default would collect far too often.
    gc.set_threshold(_YOUNG_OBJECTS, 10, _NEVER)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_keep_collecting_young())
        await keep_collecting_all()


async def _keep_collecting_young() -> None:
    rest = _YOUNG_REST
    while True:
        await asyncio.sleep(rest)
        is_idle, started = gc.get_count()[0] < _FEW_OBJECTS, time.thread_time()
        # Each of kopf's events leaves cycles, and Python rarely gives back the memory of a pile of them.
        gc.collect(1)
        # Among many autoscalers it mostly scans readings that the next second replaces anyway, so it comes less often.
        rest = max(_IDLE_REST if is_idle else _YOUNG_REST, (time.thread_time() - started) / _YOUNG_CPU_SHARE)
        rest = min(rest, _LONGEST_YOUNG_REST)


def collect_all() -> None:
    # aiohttp raises this one object for every response that is closed while being read. Each raise lengthens its
    # traceback, whose frames hold all that the reader had.
    if shared := getattr(client_reqrep, "_CONNECTION_CLOSED_EXCEPTION", None):
        shared.__traceback__ = shared.__context__ = None
    gc.collect()
    _return_free_pages()


def _return_free_pages() -> None:
    """glibc keeps those that lie below one in use. Other C libraries have no such call."""
    if trim := getattr(_C_LIBRARY, "malloc_trim", None):
        trim(0)
