"""The load of bench-scale, and how long status takes to show that it has moved."""

import asyncio
import contextlib
import math
import random
import time
from collections import defaultdict

from benchmarks.page_pods import NAMESPACE
from support.cluster import eventually
from upswell.kube.informer import Informer
from upswell.kube.resources import AUTOSCALERS

LEVELS = 6, 9
"""A pod's mean load. Each reading is off by up to 1, and both levels call for two pods."""
MOVES_EVERY = 300
"""Seconds between two moves of one workload."""
SHOWN_WITHIN = 0.1


class MovingLoad:
    def __init__(self, kube):
        self._kube = kube
        self._levels = defaultdict(lambda: random.choice(LEVELS))
        self._moved_at, self._ages = {}, {}

    def reading(self, name):
        return self._levels[name] + random.randint(-1, 1)

    @contextlib.asynccontextmanager
    async def moving(self, names):
        """The workloads take turns, in a random order, at changing from one level to the other."""

        async def move():
            began = time.monotonic()
            for number, name in enumerate(random.sample(names, len(names))):
                await asyncio.sleep(began + MOVES_EVERY * number / len(names) - time.monotonic())
                self._levels[name] = sum(LEVELS) - self._levels[name]
                self._moved_at[name] = time.monotonic()

        self._moved_at, self._ages = {}, {}
        watch = Informer(self._kube, AUTOSCALERS, namespace=NAMESPACE)
        watch.subscribe(self._status_changed, lambda _: None)
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(move()), tasks.create_task(watch.run())
            yield
            for task in running:
                task.cancel()

    async def status_ages(self):
        """For each move so far, the seconds until `kubectl get` showed a load within a tenth of the new one."""
        moved = list(self._moved_at)
        with contextlib.suppress(AssertionError):
            await eventually(lambda: self._ages.keys() >= set(moved), MOVES_EVERY - 60, interval=1)
        return [self._ages.get(name, time.monotonic() - self._moved_at[name]) for name in moved]

    def _status_changed(self, body):
        name, shown = body["metadata"]["name"], body["status"]["metrics"][0].get("perPod", math.inf)
        if name in self._moved_at and abs(shown - self._levels[name]) <= SHOWN_WITHIN * self._levels[name]:
            self._ages.setdefault(name, time.monotonic() - self._moved_at[name])
