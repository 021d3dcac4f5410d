"""Binds each pending pod to a node, or tells its owner why it cannot."""

import asyncio
import logging
import time

from upswell.api.clock import timestamp
from upswell.api.text import printable
from upswell.control.scheduler.cache import SchedulerCache
from upswell.control.scheduler.preemption import Preemptor, event_subject
from upswell.control.scheduler.queue import SchedulingQueue
from upswell.control.sharding.lock import Lock
from upswell.kube.client import STRATEGIC_PATCH, ApiError, FencedError, KubeClient, KubeError
from upswell.kube.resources import PODS
from upswell.placement.filters import Filter
from upswell.placement.node_info import PodState
from upswell.placement.pods import NotScheduled, PodRecord
from upswell.placement.selection import ScheduleResult, select_node
from upswell.placement.verdicts import Fit
from upswell.runtime.events import EventRecorder
from upswell.runtime.metrics import PLACEMENT_SECONDS, PLACEMENTS

log = logging.getLogger(__name__)

_CONCURRENT_WRITES = 32
_MAX_BATCH_SECONDS = 0.02
_LOCK_SECONDS = 0.25
_MAX_RETRY_AFTER = 60.0
_MAX_MESSAGE_LENGTH = 1024


class Binder:
    """Takes pods from the queue and places them.

    A pod's node is selected and reserved in one step with no await, so the writes can safely run side by side.
    """

    def __init__(
        self,
        client: KubeClient,
        events: EventRecorder,
        cache: SchedulerCache,
        queue: SchedulingQueue,
        preemptor: Preemptor,
        lock: Lock,
    ) -> None:
        self._lock = lock
        self._client = client
        self._events = events
        self._cache = cache
        self._queue = queue
        self._preemptor = preemptor
        self._throttled_until = 0.0
        self._batch_seconds = 0.0

    async def run(self) -> None:
        """Start attempts in batches. With one for each turn of the event loop, we would go at kopf's pace."""
        slots = asyncio.Semaphore(_CONCURRENT_WRITES)
        async with asyncio.TaskGroup() as attempts:
            while True:
                async with slots:
                    active = await self._queue.wait()
                while not self._cache.synced or time.monotonic() < self._throttled_until:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                with self._lock.wanted():
                    if not await self._lock.wait(_LOCK_SECONDS):
                        continue
                    self._batch_seconds = 0.0
                    while active and not slots.locked():
                        await slots.acquire()
                        attempts.create_task(self._attempt_next()).add_done_callback(lambda _: slots.release())
                        active -= 1
                    await asyncio.sleep(0)  # The attempts take their pods, and reserve their room, before we go on.

    async def _attempt_next(self) -> None:
        # Slow decisions end a batch early, so that the rest of the operator gets its turn.
        if self._batch_seconds > _MAX_BATCH_SECONDS or (pod := self._queue.pop()) is None:
            return
        try:
            reservation = self._cache.cluster.reservation(pod.uid)
            # Any other reservation means a binding that may have been made. The pod comes back if that expires.
            if reservation is None or reservation.state is PodState.NOMINATED:
                await self._schedule(pod)
            self._queue.done(pod.uid)
        except KubeError as error:
            status = error.status if isinstance(error, ApiError) else 0
            result = {404: "conflict", 409: "conflict", 429: "throttled"}.get(status, "error")
            PLACEMENTS.labels(result).inc()
            is_routine = result != "error" or isinstance(error, FencedError)
            log.log(logging.DEBUG if is_routine else logging.WARNING, "cannot place %s for now: %s", pod, error)
            self._queue.done(pod.uid, failed=True, at_least=_retry_after(error))
        except Exception:  # One odd pod must not stop the others.
            log.exception("cannot place %s", pod)
            PLACEMENTS.labels("error").inc()
            self._queue.done(pod.uid, failed=True)

    async def _schedule(self, pod: PodRecord) -> None:
        assert pod.pending is not None
        started = time.monotonic()
        pod_filter = Filter(self._cache.cluster, pod, pod.pending.constraints)
        result = select_node(pod_filter, preferred=pod.nominated_node)
        if result.node_name is None:
            await self._handle_unschedulable(pod_filter, result, started)
            return
        self._batch_seconds += time.monotonic() - started
        await self._bind(pod, result.node_name)
        PLACEMENT_SECONDS.observe(time.monotonic() - started)
        PLACEMENTS.labels("bound").inc()
        log.info("bound %s to %s", pod, result.node_name)

    async def _bind(self, pod: PodRecord, node_name: str) -> None:
        binding = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"kind": "Node", "name": node_name}}
        try:
            with self._cache.reserving(pod, node_name):
                await self._client.create(PODS.path(pod.namespace, pod.name, "binding"), binding, retry=False)
        except ApiError as error:
            if error.status == 429:
                # The server is asking all our bindings to wait, not only this one.
                self._throttled_until = max(self._throttled_until, time.monotonic() + _retry_after(error))
            elif error.status in (400, 403, 422):
                message = f"The API server refused the binding: {error}"
                await self._report(pod, "SchedulerError", message, pod.nominated_node)
            raise

    async def _handle_unschedulable(self, pod_filter: Filter, result: ScheduleResult, started: float) -> None:
        """Nominate the pod and evict others for it if that helps, and say why it is not bound."""
        pod, verdict = pod_filter.pod, result.verdict
        preemption = self._preemptor.plan(pod_filter, result)
        if node_name := preemption.nominated_node:
            self._cache.cluster.reserve(pod, node_name, now=started, state=PodState.NOMINATED)
        else:
            self._cache.cluster.release(pod.uid)
        elapsed = time.monotonic() - started
        self._batch_seconds += elapsed
        # A nominated pod's retry must not be delayed, because kube-scheduler is free to take its room.
        cost = 0.0 if node_name else elapsed
        self._queue.mark_unschedulable(
            pod.uid, pod_filter.constraints.pinned_to, cost=cost, at_most=preemption.retry_in
        )
        PLACEMENTS.labels("preempting" if node_name else verdict.fit.name.lower()).inc()

        # Node autoscalers add nodes for "Unschedulable", which would not help a pod that we cannot judge.
        if verdict.fit is Fit.CANNOT_TELL:
            reason, message = "CannotTell", f"Cannot tell whether the pod fits: {verdict.reason}."
        else:
            reason, message = "Unschedulable", f"The pod does not fit: {verdict.reason}. {preemption.remark}".rstrip()
        try:
            await self._report(pod, reason, message, node_name)
            await self._preemptor.evict(pod, preemption.victims)
        finally:
            if preemption.victims:
                self._preemptor.abandon(preemption.victims)
                self._queue.cluster_changed(None)  # Other plans may have counted on these victims leaving.

    async def _report(self, pod: PodRecord, reason: str, message: str, nominated_node: str | None) -> None:
        """Set PodScheduled to False, unless it says this already. A 409 means that the pod has changed meanwhile."""
        assert pod.pending is not None
        message = printable(message)[:_MAX_MESSAGE_LENGTH]
        if NotScheduled(reason, message) == pod.pending.condition and nominated_node == pod.nominated_node:
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
        if pod.pending.condition is None:
            condition["lastTransitionTime"] = timestamp(time.time())
        status = {"conditions": [condition], "nominatedNodeName": nominated_node}
        patch = {"metadata": {"resourceVersion": pod.pending.version}, "status": status}
        path = PODS.path(pod.namespace, pod.name, "status")
        await self._client.patch(path, patch, content_type=STRATEGIC_PATCH, retry=False)
        self._events.record(event_subject(pod), "FailedScheduling", message, warning=True)


def _retry_after(error: KubeError) -> float:
    if isinstance(error, ApiError) and error.status == 429:
        return min(error.retry_after or 1.0, _MAX_RETRY_AFTER)
    return 0.0
