import asyncio
import gc
import weakref

from upswell.control import garbage


async def test_a_cycle_that_lived_long_is_freed_though_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(garbage, "_SHORTEST_REST", 0)
    thresholds, collecting = gc.get_threshold(), asyncio.create_task(garbage.keep_collecting())
    try:
        await asyncio.sleep(0)
        freed, cycle = asyncio.Event(), asyncio.Event()
        cycle.itself = cycle
        weakref.finalize(cycle, freed.set)
        gc.collect()  # It is now in the oldest generation.
        del cycle
        assert not freed.is_set()
        await asyncio.wait_for(freed.wait(), 10)
    finally:
        collecting.cancel()
        gc.unfreeze()
        gc.set_threshold(*thresholds)
