"""Runs a reconciler for every RevisionSet in this replica's shards."""

import asyncio
import functools
from collections.abc import Callable

from upswell.cache.caches import Caches
from upswell.cache.revision_sets import RevisionSet
from upswell.control.installations import Installations
from upswell.control.interfaces import SplitView
from upswell.control.revisions.orphans import OrphanSweep
from upswell.control.revisions.reconciler import RevisionSetReconciler
from upswell.control.scalers import MultiScaler
from upswell.control.sharding.ownership import Ownership
from upswell.kube.client import KubeClient
from upswell.kube.fence import Fence, start_fenced
from upswell.runtime.events import EventRecorder
from upswell.runtime.retry import RepeatFilter

_RESYNC_SECONDS = 5.0
_SWEEP_EVERY = 15.0


class RevisionSetController:
    """Starts and stops the reconcilers. They act on a revision's count through its bounds, and never write replicas."""

    def __init__(
        self,
        *,
        client: KubeClient,
        caches: Caches,
        scalers: MultiScaler,
        events: EventRecorder,
        installations: Installations,
        ownership: Ownership,
        view_split: Callable[[RevisionSet], SplitView],
    ) -> None:
        self.reconcilers: dict[RevisionSet, RevisionSetReconciler] = {}
        self._caches, self._ownership = caches, ownership
        self._orphans = OrphanSweep(client, caches.revision_sets, installations.acts_in)
        self._new_reconciler = functools.partial(
            RevisionSetReconciler, client=client, caches=caches, scalers=scalers, events=events, view_split=view_split
        )
        ownership.subscribe(self._stop_others)

    async def run(self) -> None:
        """Runs for as long as this replica takes part."""
        try:
            async for _ in self._caches.changes.follow(_RESYNC_SECONDS):
                self._stop_others()
                for revision_set in self._caches.revision_sets:
                    if revision_set not in self.reconcilers and self._fence_of(revision_set):
                        find_fence = functools.partial(self._fence_of, revision_set)
                        start = functools.partial(self._new_reconciler, revision_set)
                        self.reconcilers[revision_set] = start_fenced(find_fence, start)
        finally:
            while self.reconcilers:
                self.reconcilers.popitem()[1].stop()

    async def sweep(self) -> None:
        """Runs on the leader, since what a deleted RevisionSet has left belongs to no shard."""
        failures = RepeatFilter()
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            try:
                await self._orphans.run()
            except Exception as error:
                await failures.back_off("deleting what a RevisionSet left behind", error)

    def _fence_of(self, revision_set: RevisionSet) -> Fence | None:
        namespace, name, _ = revision_set.identity
        is_living = self._caches.revision_sets.get(namespace, name) is revision_set and not revision_set.deleting
        return self._ownership.of_name(namespace, name) if is_living else None

    def _stop_others(self) -> None:
        for revision_set in [it for it in self.reconcilers if not self._fence_of(it)]:
            self.reconcilers.pop(revision_set).stop()
