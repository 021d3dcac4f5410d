"""The scheduler as the rest of the operator sees it."""

import asyncio
from collections.abc import Iterable

from upswell.control.interfaces import Creation
from upswell.control.scheduler.binder import Binder
from upswell.control.scheduler.cache import SchedulerCache
from upswell.control.scheduler.creator import PodCreator
from upswell.control.scheduler.preemption import Preemptor
from upswell.control.scheduler.queue import SchedulingQueue
from upswell.control.sharding.lock import Lock
from upswell.kube.client import Json, KubeClient
from upswell.kube.fence import Fence
from upswell.kube.watches import Watches
from upswell.placement import SCHEDULER_NAME, selection, twin
from upswell.placement.cluster import Cluster
from upswell.placement.pods import PodRecord
from upswell.runtime.events import EventRecorder

PENDING_PODS = f"spec.schedulerName={SCHEDULER_NAME},spec.nodeName="
"""The field selector for the pods that wait for this scheduler."""
_RESYNC_SECONDS = 1.0


class Scheduler:
    """Binds the pending pods that name it, and creates the first pods of waking targets.

    Only the leader binds, while any replica that takes part creates the first pods of its own targets. They take turns
    at the nodes' room through `lock`. It writes only in `namespaces`, if any are given.
    """

    def __init__(
        self,
        client: KubeClient,
        watches: Watches,
        events: EventRecorder,
        namespaces: tuple[str, ...],
        *,
        fence: Fence,
        leadership: Fence,
        lock: Lock,
        twin_lock: Lock,
    ) -> None:
        self.twin_lock = twin_lock
        self._fence, self._leadership, self._lock = fence, leadership, lock
        self._queue = SchedulingQueue()
        cluster = Cluster(on_change=self._queue.cluster_changed, on_pod=self._pod_changed)
        self.cache = SchedulerCache(client, watches, cluster, namespaces, on_expired=self._queue.activate)
        self._preemptor = Preemptor(client, events, self.cache)
        self._binder = Binder(client, events, self.cache, self._queue, self._preemptor, lock)
        self._creator = PodCreator(client, self.cache, fence, lock)

    async def run(self) -> None:
        """Run until cancelled."""
        await self.cache.wait_for_first_list()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cache.expire_reservations())
            tasks.create_task(self._lock.run(self.cache))
            tasks.create_task(self.twin_lock.run(self.cache))
            tasks.create_task(self._fence.run_while_open(self._take_part))
            await self._leadership.run_while_open(self._lead)

    def is_new(self, pod: Json) -> bool:
        """Whether a pending pod is worth a call to `enqueue`. Calling a handler is half of kopf's cost for an event."""
        is_gated = pod["spec"].get("schedulingGates")
        return self._leadership.held and not is_gated and pod["metadata"]["uid"] not in self._queue

    def enqueue(self, uid: str) -> None:
        """Start to place a pending pod, whether or not the cache has seen it yet."""
        if self._leadership.held:
            self._queue.add(uid)

    async def create_pod(self, namespace: str, manifest: Json, *, preferred_node: str | None = None) -> Creation:
        """Create a pod on the preferred node, or else on another where it fits. Nothing is evicted for it.

        If it fits nowhere, or its twin could do harm, no pod is left and the caller should scale in the ordinary way.
        A refusal by the API server, such as a full quota, raises KubeError.
        """
        return await self._creator.create(namespace, manifest, preferred_node)

    @property
    def cluster(self) -> Cluster:
        return self.cache.cluster

    @property
    def synced(self) -> bool:
        return self.cache.synced

    def twin_hazard(self, pod: Json) -> str | None:
        """Why the ReplicaSet's twin of this first pod could harm anyone now, or None if it could not."""
        return twin.hazard(self.cache.cluster, pod) if self.cache.synced else "our view of the cluster is not current"

    def rate_nodes(self, namespace: str, template: Json, nodes: Iterable[str]) -> dict[str, int]:
        """Give 2 to each node where the template's pod fits, or 3 if it also has the images. Leave out the rest."""
        return selection.rate_nodes(self.cache.cluster, namespace, template, nodes)

    async def _take_part(self) -> None:
        try:
            await self.cache.take_over()
            await asyncio.Future()
        finally:
            self.cache.taken_over.clear()

    async def _lead(self) -> None:
        try:
            await self.cache.taken_over.wait()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._binder.run())
                while True:
                    # kopf misses the pods that came before this term, and can be silent after a broken connection.
                    self._queue.resync()
                    await asyncio.sleep(_RESYNC_SECONDS)
        finally:
            self._queue.clear()

    def _pod_changed(self, old: PodRecord | None, new: PodRecord | None) -> None:
        if new and new.pending and self.cache.manages(new.namespace):
            self._queue.update(new)
        elif old:
            self._queue.delete(old.uid)
            if (new is None or new.terminating) and self._preemptor.forget(old.uid):
                self._queue.cluster_changed(None)  # The plans for every node had charged this victim to its budget.
