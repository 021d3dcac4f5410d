"""Keeps the model of the cluster in step with the API server."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from upswell.kube import resources
from upswell.kube.client import ApiError, Json, KubeClient, KubeError, Unreachable
from upswell.kube.resources import PODS, Resource
from upswell.kube.watches import Subscription, Watches
from upswell.placement import SCHEDULER_NAME
from upswell.placement.cluster import RESERVATION_SECONDS, Cluster
from upswell.placement.node_info import PodState
from upswell.placement.pods import PodRecord, read_pod
from upswell.placement.records import Table

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 3.0


class SchedulerCache:
    """The cluster as the watches show it, together with reservations for the placements that they have yet to show.

    A reservation expires only once the API server says that its pod was not placed, and `on_expired` then gets the
    pod's UID. If time alone ended it, a stalled watch would let us give the same room away twice.
    """

    def __init__(
        self,
        client: KubeClient,
        watches: Watches,
        cluster: Cluster,
        namespaces: tuple[str, ...],
        on_expired: Callable[[str], None],
    ) -> None:
        self.cluster = cluster
        self.taken_over = asyncio.Event()
        """Set once this replica has reserved what was bound before it took part. Nothing may be placed before that."""
        self.version = 0
        """That of the latest pod that the API server has shown us, in the watch or in an answer."""
        self._client = client
        self._namespaces = namespaces
        self._on_expired = on_expired
        self._pod_watch = watches.subscribe(resources.PODS, self._note_version, lambda _: None)
        self._subscriptions = [
            _subscribe(watches, resources.NODES, cluster.nodes),
            _subscribe(watches, resources.PODS, cluster.pods),
            _subscribe(watches, resources.NAMESPACES, cluster.namespaces),
            _subscribe(watches, resources.RESOURCE_SLICES, cluster.resource_slices, optional=True),
            _subscribe(watches, resources.RESOURCE_CLAIMS, cluster.resource_claims, optional=True),
            _subscribe(watches, resources.VOLUMES, cluster.volumes),
            _subscribe(watches, resources.VOLUME_CLAIMS, cluster.volume_claims),
            _subscribe(watches, resources.CSI_NODES, cluster.attach_limits),
            _subscribe(watches, resources.VOLUME_ATTACHMENTS, cluster.attachments),
            _subscribe(watches, resources.BUDGETS, cluster.budgets),
        ]

    @property
    def synced(self) -> bool:
        """False while any watch is broken or half way through a list, when the model could show room that is taken."""
        return self.cluster.complete and all(subscription.synced for subscription in self._subscriptions)

    @property
    def awaits_own_pods(self) -> bool:
        return any(it.state is PodState.RESERVED for it in self.cluster.overdue(now=math.inf))

    def has_reached(self, version: int) -> bool:
        return all(watch.has_reached(version) for watch in self._pod_watch.watches)

    def _note_version(self, body: Json) -> None:
        self.version = max(self.version, int(body["metadata"].get("resourceVersion", 0)))

    def manages(self, namespace: str) -> bool:
        """Whether we may place and evict pods in this namespace. The pods of every namespace take room."""
        return not self._namespaces or namespace in self._namespaces

    async def wait_for_first_list(self) -> None:
        for subscription in self._subscriptions:
            await subscription.completed()
        for table in self.cluster.tables:
            table.listed = True

    @contextlib.contextmanager
    def reserving(self, pod: PodRecord, node_name: str) -> Iterator[None]:
        """Reserve room around the call that places a pod. It is freed at once only if the call surely failed."""
        self.cluster.reserve(pod, node_name, now=time.monotonic(), seconds=math.inf)
        seconds = _RECHECK_SECONDS
        try:
            yield
            seconds = RESERVATION_SECONDS
        except KubeError as error:
            if not (isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status >= 500)):
                self.cluster.release(pod.uid)
            raise
        finally:
            self._renew(pod.uid, seconds)

    def reserve_if_bound(self, body: Json) -> None:
        """Hold room for a pod that the API server has shown us on a node, until the watch does too."""
        pod = read_pod(body)
        self._note_version(body)
        if pod.node and not pod.finished:
            self.cluster.reserve(pod, pod.node, now=time.monotonic())

    async def take_over(self) -> None:
        while not self.taken_over.is_set():
            try:
                await self.reserve_bound_pods()
                self.taken_over.set()
            except KubeError as error:
                log.warning("cannot list the pods bound so far, trying again: %s", error)
                await asyncio.sleep(2)

    async def reserve_bound_pods(self) -> None:
        """Reserve room for the pods that another replica has bound, since our watch may not show the latest yet."""
        for namespace in self._namespaces or (None,):
            await self._reserve_bound_pods(namespace)

    async def expire_reservations(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for reservation in self.cluster.overdue(now=now):
                if reservation.state is PodState.RESERVED and self.cluster.reservation(reservation.pod.uid):
                    await self._renew_if_placed(reservation.pod)
            for reservation in self.cluster.expire(now=now):
                self._on_expired(reservation.pod.uid)

    async def _reserve_bound_pods(self, namespace: str | None) -> None:
        params = {"fieldSelector": f"spec.schedulerName={SCHEDULER_NAME},spec.nodeName!=", "limit": "500"}
        while True:
            page = await self._client.get(PODS.path(namespace), params, timeout=30)
            for body in page.get("items") or ():
                self.reserve_if_bound(body)
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    async def _renew_if_placed(self, pod: PodRecord) -> None:
        try:
            body = await self._client.get(PODS.path(pod.namespace, pod.name), retry=False)
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.status == 404):
                log.debug("cannot tell whether %s was placed: %s", pod, error)
                self._renew(pod.uid, _RECHECK_SECONDS)
            return
        # If the UID differs, as a dry run's does, the old reservation expires and the pod gets one of its own.
        if self.cluster.reservation(pod.uid):
            self.reserve_if_bound(body)

    def _renew(self, uid: str, seconds: float) -> None:
        if reservation := self.cluster.reservation(uid):
            self.cluster.reserve(reservation.pod, reservation.node_name, now=time.monotonic(), seconds=seconds)


def _subscribe(watches: Watches, resource: Resource, table: Table[Any], *, optional: bool = False) -> Subscription:
    return watches.subscribe(
        resource, table.put, lambda gone: table.remove((gone.namespace, gone.name), gone.uid), optional=optional
    )
