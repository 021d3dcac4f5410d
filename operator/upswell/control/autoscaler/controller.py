"""Runs a reconciler for every PodAutoscaler in this replica's shards."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable

from upswell.activation.idleness import PodActivity
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.control.autoscaler.collector import MetricCollector
from upswell.control.autoscaler.histories import Histories
from upswell.control.autoscaler.hpa import HpaReconciler
from upswell.control.autoscaler.reconciler import AutoscalerReconciler
from upswell.control.autoscaler.scale_down import ScaleDownSelector
from upswell.control.autoscaler.status_limiter import StatusLimiter
from upswell.control.autoscaler.status_writer import StatusWriter
from upswell.control.installations import Installations
from upswell.control.interfaces import ActivationView
from upswell.control.recorder import Recorder
from upswell.control.replicas import ReplicaWriter
from upswell.control.scalers import MultiScaler
from upswell.control.sharding.ownership import Ownership
from upswell.http.client import HttpClient
from upswell.kube.client import KubeClient
from upswell.kube.fence import start_fenced
from upswell.network.endpoints import EndpointRules
from upswell.runtime import metrics
from upswell.runtime.pacer import Pacer
from upswell.sources.budget import Budgets
from upswell.sources.clients import MetricsClients
from upswell.sources.lag import LagMonitor
from upswell.sources.load import LoadReader

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 5.0


class AutoscalerController:
    """Starts and stops the reconcilers. One that inherits no history shrinks nothing until it has its own.

    `metrics_client` is apart from `client`, so that a hung metrics adapter delays no write. `activity` is where the
    reconcilers publish, by autoscaler UID, what the activation controller needs to know of the pods.
    """

    def __init__(
        self,
        *,
        client: KubeClient,
        metrics_client: KubeClient,
        caches: Caches,
        scalers: MultiScaler,
        writer: ReplicaWriter,
        recorder: Recorder,
        installations: Installations,
        ownership: Ownership,
        activity: dict[str, PodActivity],
        view_activation: Callable[[Autoscaler], ActivationView],
        allow_local_endpoints: bool,
        endpoint_rules: EndpointRules,
    ) -> None:
        self.reconcilers: dict[str, AutoscalerReconciler] = {}
        self.histories = Histories(caches, ownership, self._collector_of)
        self._caches, self._recorder, self._ownership = caches, recorder, ownership
        self._is_running = False
        self._lag, self._http = LagMonitor(), HttpClient(observer=metrics.observe_scrape)
        budgets, pacer = Budgets(self._http), Pacer()
        shards, selector = ownership.shards, ScaleDownSelector(client, caches.pods)
        limiter = StatusLimiter(now=time.monotonic(), share=lambda: len(shards.held) / shards.count)

        def new_collector(autoscaler: Autoscaler, target_uid: str) -> MetricCollector:
            namespace = autoscaler.identity.namespace
            reader = LoadReader(
                budgets.new(namespace),
                allow_local_endpoints=allow_local_endpoints,
                endpoint_guard=functools.partial(endpoint_rules.refusal, namespace),
                clients=MetricsClients(metrics_client, namespace),
                lag=self._lag,
            )
            return MetricCollector(autoscaler, target_uid, scalers, reader, caches, activity)

        self._new_reconciler: Callable[[Autoscaler], AutoscalerReconciler] = lambda autoscaler: AutoscalerReconciler(
            autoscaler,
            caches=caches,
            writer=writer,
            recorder=recorder,
            pacer=pacer,
            selector=selector,
            status=StatusWriter(autoscaler, client, recorder, limiter, installations.sign),
            hpa=HpaReconciler(autoscaler, recorder, client, caches.hpas),
            new_collector=new_collector,
            restore_history=self.histories.restore,
            view_activation=view_activation,
        )
        caches.autoscalers.subscribe(self._dropped)
        caches.pools.subscribe(self._granted)
        ownership.subscribe(self._stop_others)

    def sync(self, autoscaler: Autoscaler) -> None:
        """Have the autoscaler reconciled if it is ours to act on, and only then."""
        uid = autoscaler.identity.uid
        if not (self._is_running and self._ownership.of_autoscaler(autoscaler)):
            if reconciler := self.reconcilers.pop(uid, None):
                reconciler.stop()
        elif reconciler := self.reconcilers.get(uid):
            reconciler.follow_spec()
        else:
            find_fence = functools.partial(self._ownership.of_autoscaler, autoscaler)
            self.reconcilers[uid] = start_fenced(find_fence, lambda: self._new_reconciler(autoscaler))

    def oldest_tick_age(self) -> float:
        now = time.monotonic()
        return max((now - reconciler.ticked_at for reconciler in self.reconcilers.values()), default=0)

    async def run(self) -> None:
        """Sampling goes on while the replica cannot write, so an outage of the API server costs no window."""
        await self._caches.listed.wait()
        self._is_running, lag = True, asyncio.create_task(self._lag.run())
        try:
            async for _ in self._caches.changes.follow(_RESYNC_SECONDS):
                self.histories.prune()
                for autoscaler in self._caches.autoscalers:
                    self.sync(autoscaler)
        finally:
            self._is_running = False
            lag.cancel()
            while self.reconcilers:
                self.reconcilers.popitem()[1].stop()
            self._http.close()

    def _stop_others(self) -> None:
        """At once, or a shard that goes and comes back would find windows that hide the gap."""
        for uid in [uid for uid, it in self.reconcilers.items() if not self._ownership.of_autoscaler(it.autoscaler)]:
            self.reconcilers.pop(uid).stop()

    def _collector_of(self, uid: str) -> MetricCollector | None:
        return self.reconcilers[uid].collector if uid in self.reconcilers else None

    def _granted(self, autoscaler: Autoscaler) -> None:
        if reconciler := self.reconcilers.get(autoscaler.identity.uid):
            reconciler.decide_soon()

    def _dropped(self, autoscaler: Autoscaler) -> None:
        if reconciler := self.reconcilers.pop(autoscaler.identity.uid, None):
            reconciler.stop()
            message = "was deleted; its target keeps its replicas"
            self._recorder.log(autoscaler, logging.INFO, message, {"event": "dropped"})
