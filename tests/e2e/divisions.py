"""Releases that divide the cluster, so that a test can disturb one while other tests use the others."""

import asyncio
import contextlib
from typing import NamedTuple

from e2e.release import USUAL, Release
from support.cluster import create_namespace, empty_namespace


class Turn(NamedTuple):
    release: Release
    namespace: str


class Division:
    """Its tests take turns, in their order, and each gets a namespace that no other has used."""

    def __init__(self, release, kube, audit):
        self.release = release
        self._kube, self._audit = kube, audit
        self._unused = []
        self._lock = asyncio.Lock()

    async def install(self, turns, **values):
        self._unused = [await create_namespace(self._kube) for _ in range(turns)]
        await self.release.apply(watchNamespaces=self._unused, **USUAL, **values)

    @contextlib.asynccontextmanager
    async def turn(self, *, may_be_refused=False):
        async with self._lock:
            namespace = self._unused.pop()
            try:
                async with self.release.in_good_order(self._audit, may_be_refused=may_be_refused):
                    yield Turn(self.release, namespace)
            finally:
                await empty_namespace(self._kube, namespace)
