"""Creates a pod with `spec.nodeName` already set, so that it waits for no controller and no scheduler."""

import logging
import time
from dataclasses import replace

from upswell.control.interfaces import Creation
from upswell.control.scheduler.cache import SchedulerCache
from upswell.control.sharding.lock import Lock
from upswell.kube.client import Json, KubeClient, KubeError
from upswell.kube.fence import Fence
from upswell.kube.resources import PODS
from upswell.placement import twin
from upswell.placement.filters import Filter
from upswell.placement.selection import select_node
from upswell.placement.verdicts import FITS, cannot_tell, does_not_fit
from upswell.runtime.metrics import PLACEMENT_SECONDS, PLACEMENTS
from upswell.runtime.retry import wait_at_most

log = logging.getLogger(__name__)

_TAKE_OVER_SECONDS, _LOCK_SECONDS = 2.0, 0.3
"""A request is waiting, so after this long the pod is better left to kube-scheduler."""


class PodCreator:
    """Creates the first pod of a waking target. It judges a dry run, since admission can change what a pod needs."""

    def __init__(self, client: KubeClient, cache: SchedulerCache, fence: Fence, lock: Lock) -> None:
        self._client = client
        self._cache = cache
        self._fence, self._lock = fence, lock

    async def create(self, namespace: str, manifest: Json, preferred_node: str | None) -> Creation:
        started = time.monotonic()
        try:
            with self._lock.wanted():  # It is taken while the dry run is under way.
                creation = await self._create(namespace, manifest, preferred_node)
        except KubeError:
            PLACEMENTS.labels("error").inc()
            raise
        if creation.pod:
            PLACEMENT_SECONDS.observe(time.monotonic() - started)
        PLACEMENTS.labels("created" if creation.pod else creation.verdict.fit.name.lower()).inc()
        return creation

    async def _create(self, namespace: str, manifest: Json, preferred_node: str | None) -> Creation:
        if reason := self._why_not_now(namespace):
            return Creation(cannot_tell(reason))
        await wait_at_most(self._cache.taken_over, _TAKE_OVER_SECONDS)
        admitted = await self._client.create(PODS.path(namespace), manifest, {"dryRun": "All"})
        if not await self._lock.wait(_LOCK_SECONDS):
            return Creation(cannot_tell("another replica is placing pods"))
        if reason := self._why_not_now(namespace):
            return Creation(cannot_tell(reason))
        if not self._cache.taken_over.is_set():
            return Creation(cannot_tell("the pods that were bound before this replica began have not been listed yet"))
        dry_run = Filter.for_body(self._cache.cluster, admitted)
        result = select_node(dry_run, preferred=preferred_node)
        if result.node_name is None:
            return Creation(result.verdict)
        # Another node would not help: if the pod fits on a second one, then so does its twin.
        if hazard := twin.hazard(self._cache.cluster, admitted, result.node_name):
            return Creation(does_not_fit(hazard))

        # We send the manifest again, because admission might add to the dry run's result a second time.
        # The name is fixed, so that we can look for the pod if the answer is lost.
        metadata = manifest["metadata"] | {"name": dry_run.pod.name}
        body = manifest | {"metadata": metadata, "spec": manifest["spec"] | {"nodeName": result.node_name}}
        with self._cache.reserving(replace(dry_run.pod, node=None), result.node_name):
            created = await self._client.create(PODS.path(namespace), body)
        # The dry run had a UID of its own, so the reservation moves to the real one.
        self._cache.reserve_if_bound(created)
        self._cache.cluster.release(dry_run.pod.uid)
        return await self._keep_if_it_fits(created, dry_run)

    async def _keep_if_it_fits(self, created: Json, dry_run: Filter) -> Creation:
        """Judge the stored pod again if it differs, since admission may treat a pod that has a node differently."""
        stored = Filter.for_body(self._cache.cluster, created)
        pod, constraints = stored.pod, replace(stored.constraints, only_nodes=dry_run.constraints.only_nodes)
        is_same = (pod.usage, pod.labels, constraints) == (dry_run.pod.usage, dry_run.pod.labels, dry_run.constraints)
        verdict = FITS if is_same else select_node(stored).verdict
        if verdict.fits:
            log.info("created %s on %s", pod, pod.node)
            return Creation(FITS, created)
        await self._client.delete(PODS.path(pod.namespace, pod.name), {"preconditions": {"uid": pod.uid}})
        return Creation(replace(verdict, reason=f"admission changed the pod after its dry run: {verdict.reason}"))

    def _why_not_now(self, namespace: str) -> str | None:
        if not self._cache.manages(namespace):
            return f"this operator does not place pods in the namespace {namespace}"
        if not self._fence.held:
            return "this replica does not hold its Lease"
        return None if self._cache.synced else "our view of the cluster is not current"
