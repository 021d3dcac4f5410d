"""Runs a reconciler for every Service that has, or had, an activation, in this replica's shards."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from upswell.activation.idleness import PodActivity
from upswell.activation.lifecycle import Phase
from upswell.activation.ports import PortAllocator
from upswell.api.revision_set import SET_LABEL
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.front_ends import FrontEndCache
from upswell.cache.revision_sets import RevisionSet
from upswell.cache.services import Key, ServiceCache
from upswell.control.activation.assignment import ServiceConfig, assign, require_fresh_caches, revision_key
from upswell.control.activation.observer import Listers
from upswell.control.activation.orphans import delete_if_orphaned
from upswell.control.activation.reconciler import ActivationReconciler
from upswell.control.activation.route import Route
from upswell.control.activation.router import Router
from upswell.control.activation.split_view import view_split
from upswell.control.activation.standby_manager import ManagersByPod, restore_strays
from upswell.control.activation.wake_up import WakeContext
from upswell.control.installations import Installations
from upswell.control.interfaces import ActivationView, SleepView, SplitView, refused
from upswell.control.link.activators import Activators
from upswell.control.link.records import Timeline
from upswell.control.scalers import MultiScaler
from upswell.control.sharding.coordinator import Coordinator
from upswell.kube.client import KubeError
from upswell.kube.fence import Fence, run_fenced, start_fenced
from upswell.kube.resources import PODS, SERVICES
from upswell.kube.watches import Watches
from upswell.runtime.conditions import Condition
from upswell.runtime.retry import RepeatFilter
from upswell.sources.pods import Pod

log = logging.getLogger(__name__)

_STRAY_SECONDS = 10.0
_SYNC_SECONDS = 10.0
_RESYNC_SECONDS = 5.0


class ActivationController:
    """Decides which autoscaler each Service belongs to, and passes each event to that Service's reconciler."""

    def __init__(
        self,
        *,
        context: WakeContext,
        watches: Watches,
        scalers: MultiScaler,
        installations: Installations,
        coordinator: Coordinator,
        activity: dict[str, PodActivity],
    ) -> None:
        self._context, self._caches, self._options = context, context.caches, context.options
        self._installations, self._ownership = installations, coordinator.ownership
        self._shards = shards = coordinator.shards
        ports = PortAllocator(is_ours=lambda port: port % shards.count in shards.held)
        self._services = ServiceCache(watches, self._options.namespaces, self._service_changed, ports)
        self._listers = Listers(
            caches=self._caches,
            services=self._services,
            front_ends=FrontEndCache(watches, self._options.namespaces, self._caches.network.directory),
            scalers=scalers,
            activity=activity,
            propagation_delay=self._options.propagation_delay,
        )
        namespace, account = self._options.activator_namespace, self._options.activator_account
        self._activators = Activators(
            context.client,
            self,
            self._caches.network.source_sets,
            coordinator,
            namespace=namespace,
            service_account=account,
        )
        self._reconcilers: dict[Key, ActivationReconciler] = {}
        self._by_namespace: dict[str, list[ActivationReconciler]] = {}
        self._by_autoscaler: dict[Autoscaler, ActivationReconciler] = {}
        self._configs: dict[Key, ServiceConfig] = {}
        """Those of the other replicas' Services too."""
        self._synced_shards: set[int] = set()
        self._unmanaged: dict[Key, Route] = {}
        """Routes that stay published, without a reconciler, in namespaces that another installation may have."""
        self._activators_version = 0
        self._strays: dict[str, float] = {}
        self._managers: ManagersByPod = {}
        self._caches.pods.subscribe(self._pod_changed)
        self._caches.pools.subscribe(self._granted)
        self._ownership.subscribe(self._stop_others)

    async def first_list(self) -> None:
        await self._services.first_list()

    async def run(self) -> None:
        """Runs for as long as this replica takes part."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._serve_activators())
            tasks.create_task(self._keep_assigning())
            tasks.create_task(self._keep_removing_strays())
            tasks.create_task(restore_strays(self._context, self._managers, self._fence_of_stray))

    def view(self, autoscaler: Autoscaler) -> ActivationView:
        (namespace, name, _), spec = autoscaler.identity, autoscaler.parsed.spec
        service, sets = spec.activation.service if spec and spec.activation else "", self._caches.revision_sets
        if refusal := self._refusal(namespace):
            # While the Service is being released, a pod that cannot grow back is still replaced.
            last = it.view() if (it := self._reconcilers.get((namespace, service))) else ActivationView()
            return replace(refused(refusal.reason, refusal.message), replacing=last.replacing, retiring=last.retiring)
        reconciler = self._reconcilers.get(revision_key(namespace, service, name))
        reconciler = reconciler or self._reconcilers.get((namespace, service))
        config = reconciler.config if reconciler else self._configs.get((namespace, service))
        owner = config.autoscaler if config else None
        if reconciler and owner is autoscaler:
            return reconciler.view()
        if owner and owner is not autoscaler and owner.created <= autoscaler.created:
            return refused("ServiceTaken", f"the PodAutoscaler {owner.identity.name} activates the Service already")
        if sets.get(namespace, service) is None:
            if SET_LABEL in autoscaler.labels:
                return refused("NoRevisionSet", f"its RevisionSet is gone; delete it, or remove its label {SET_LABEL}")
            if sets.is_controlled(SERVICES, namespace, service):
                message = "the Service belongs to a RevisionSet's tag, or to a deleted one; name a RevisionSet itself"
                return refused("ServiceTaken", message)
        return ActivationView()

    def view_split(self, revision_set: RevisionSet) -> SplitView:
        if refusal := self._refusal(revision_set.identity.namespace):
            return SplitView(refusal=refusal)
        if "move" in revision_set.status:  # A revision on standby may be wanted back, and must not wait for its timer.
            for reconciler in self._by_namespace.get(revision_set.identity.namespace, ()):
                if reconciler.waits_for_events and reconciler.config.revision in revision_set.bounds:
                    reconciler.enqueue()
        return view_split(revision_set, self._reconcilers, is_gathered=self._activators.gathered)

    def view_sleep(self, autoscaler: Autoscaler) -> SleepView:
        reconciler = self._by_autoscaler.get(autoscaler)
        return reconciler.sleep_view() if reconciler else SleepView()

    def _granted(self, autoscaler: Autoscaler) -> None:
        if reconciler := self._by_autoscaler.get(autoscaler):
            reconciler.enqueue()

    def _refusal(self, namespace: str) -> Condition | None:
        if self._covers(namespace) and not self._installations.is_releasing(namespace):
            return None
        message = f"activation is off in {namespace}; add it to the chart's activation.namespaces"
        return Condition(False, "NotEnabled", message)

    # What the activators tell us.

    def request_held(self, route_id: str, node: str, seen_at: float) -> None:
        if reconciler := self._reconciler_of(route_id):
            reconciler.enqueue()
            if self._caches.pools.covers(reconciler.router.key[0]):
                self._caches.pools.changed.set()

    def request_seen(self, route_id: str) -> None:
        if reconciler := self._reconciler_of(route_id):
            reconciler.enqueue()

    def first_byte(self, route_id: str, timeline: Timeline) -> None:
        if (reconciler := self._reconciler_of(route_id)) and reconciler.wake_up:
            reconciler.wake_up.timeline.first_byte(timeline)

    def changed(self) -> None:
        before, self._activators_version = self._activators_version, self._activators.version
        for reconciler in self._reconcilers.values():
            reconciler.activators_changed(membership=before != self._activators_version)

    def _reconciler_of(self, route_id: str) -> ActivationReconciler | None:
        return next((it for it in self._reconcilers.values() if it.route and it.route.id == route_id), None)

    def _service_changed(self, key: Key) -> None:
        if reconciler := self._reconcilers.get(key):
            reconciler.enqueue()
        # Most events are of pods that come and go, which change nothing about whose the Service is.
        ours, config = self._services.our_slice(key), self._configs.get(key)
        is_unassigned = ours is not None and (
            config is None or (not config.autoscaler and config.target != ours.target)
        )
        if is_unassigned or (config and key not in self._services.services):
            self._caches.changes.notify()

    def _pod_changed(self, namespace: str, labels: dict[str, str]) -> None:
        for reconciler in self._by_namespace.get(namespace, ()):
            if reconciler.selects(labels):
                reconciler.pods_changed()

    def _covers(self, namespace: str) -> bool:
        is_enabled = not self._options.namespaces or namespace in self._options.namespaces
        return is_enabled and self._installations.acts_in(namespace)

    async def _serve_activators(self) -> None:
        failures = RepeatFilter()
        while True:
            try:
                await self._activators.serve(*self._options.link_listen, self._options.link_certificates)
            except OSError as error:
                if failures.is_new(error):
                    log.error("activators cannot connect: %s; check --link-listen and --link-certificates", error)
            await asyncio.sleep(1)

    def _fence_of(self, key: Key, config: ServiceConfig) -> Fence | None:
        """A Service goes with its RevisionSet, or else with its target."""
        if not self._covers(key[0]):
            return None
        if revision_set := self._caches.revision_sets.controller_of(SERVICES, *key):
            return self._ownership.of_name(key[0], revision_set)
        return self._ownership.of_target(key[0], config.target)

    def _fence_of_stray(self, namespace: str, target: str) -> Fence | None:
        """The replica with the target's Service would have taken the pod up."""
        found = ((key, it) for key, it in self._configs.items() if (key[0], it.target.name) == (namespace, target))
        if known := next(found, None):
            return self._fence_of(*known)
        return self._ownership.of_name(namespace, target) if self._covers(namespace) else None

    async def _keep_assigning(self) -> None:
        deadline = None
        try:
            async for _ in self._caches.changes.follow(_RESYNC_SECONDS):
                self._assign()
                if self._synced_shards == self._shards.held.keys() or self._ownership.is_disputed:
                    deadline = None
                    continue
                # One target that cannot be read must not keep every activator unready.
                deadline = deadline or time.monotonic() + _SYNC_SECONDS
                if all(it.state for it in self._reconcilers.values()) or time.monotonic() > deadline:
                    self._mark_synced(set(self._shards.held))
                else:
                    asyncio.get_running_loop().call_later(0.1, self._caches.changes.notify)
        finally:
            while self._reconcilers:
                self._reconcilers.popitem()[1].stop(Route.disown)
            self._unmanaged.clear()
            self._by_namespace, self._by_autoscaler, self._configs, self._synced_shards = {}, {}, {}, set()

    def _mark_synced(self, shards: set[int]) -> None:
        self._synced_shards = shards
        self._activators.mark_synced(shards, self._shards.count)

    def _stop_others(self) -> None:
        """The activators hear first which shards have gone, so that they keep those routes for the next owner."""
        has_lost_a_shard = not self._synced_shards <= self._shards.held.keys()
        self._mark_synced(set() if self._ownership.is_disputed else self._synced_shards & self._shards.held.keys())
        while has_lost_a_shard and self._unmanaged:
            self._unmanaged.popitem()[1].disown()
        for key, reconciler in list(self._reconcilers.items()):
            if not self._covers(key[0]):
                # While we look up another installation, or it takes over, requests still come to our activators.
                self._stop(key, functools.partial(self._keep_unmanaged, key))
            elif not self._fence_of(key, reconciler.config):
                self._stop(key, Route.disown)

    def _keep_unmanaged(self, key: Key, route: Route) -> None:
        route.release_ports()
        self._unmanaged[key] = route

    def _stop(self, key: Key, end_route: Callable[[Route], None]) -> None:
        (reconciler := self._reconcilers.pop(key)).stop(end_route)
        if reconciler in (neighbours := self._by_namespace.get(key[0], [])):
            neighbours.remove(reconciler)
        if (autoscaler := reconciler.config.autoscaler) and self._by_autoscaler.get(autoscaler) is reconciler:
            del self._by_autoscaler[autoscaler]

    def _assign(self) -> None:
        for key, reconciler in list(self._reconcilers.items()):
            if reconciler.state is not None and reconciler.state.phase is Phase.RELEASED:
                self._stop(key, Route.withdraw)
        before = {key: reconciler.config for key, reconciler in self._reconcilers.items()}
        configs = assign(self._caches, self._services, before, lambda it: not self._installations.is_releasing(it))
        for key, config in before.items():
            # A revision's route is named after its autoscaler, and does not pass to another of the same name.
            if key not in configs or (
                config.ports is not None and config.autoscaler_uid != configs[key].autoscaler_uid
            ):
                self._stop(key, Route.withdraw)
            else:
                self._reconcilers[key].follow(configs[key])
        self._stop_others()
        self._configs, self._by_namespace, self._by_autoscaler = configs, {}, {}
        for key, config in configs.items():
            if key not in self._reconcilers and self._fence_of(key, config):
                self._start(key, config)
            if ours := self._reconcilers.get(key):
                self._by_namespace.setdefault(key[0], []).append(ours)
                if config.autoscaler:
                    self._by_autoscaler[config.autoscaler] = ours

    def _start(self, key: Key, config: ServiceConfig) -> None:
        self._unmanaged.pop(key, None)
        router = Router(
            key,
            config,
            context=self._context,
            services=self._services,
            activators=self._activators,
            siblings=self._reconcilers,
        )
        self._reconcilers[key] = start_fenced(
            lambda: self._fence_of(key, router.config),
            lambda: ActivationReconciler(router, self._context, self._listers, self._managers),
        )

    async def _keep_removing_strays(self) -> None:
        while True:
            await asyncio.sleep(_STRAY_SECONDS / 5)
            with contextlib.suppress(KubeError):
                await self._remove_strays()
            with contextlib.suppress(KubeError):
                await self._remove_orphaned_slices()

    async def _remove_orphaned_slices(self) -> None:
        for service, name in self._services.orphaned_slices():
            find_fence = functools.partial(self._ownership.of_name, service.namespace, service.name)
            if self._covers(service.namespace) and find_fence():
                await run_fenced(find_fence, functools.partial(delete_if_orphaned, self._context.client, service, name))

    async def _remove_strays(self) -> None:
        """Delete a first pod whose autoscaler has since turned to another target, or dropped its activation."""
        now, before, self._strays = time.monotonic(), self._strays, {}
        for namespace in filter(self._covers, {it.identity.namespace for it in self._caches.autoscalers}):
            for pod in self._caches.pods.first_pods(namespace):
                ours, owner = self._by_namespace.get(namespace, ()), pod.lifecycle.woken_by
                if any(it.config.autoscaler_uid == owner and it.selects(pod.labels) for it in ours):
                    continue
                find_fence = functools.partial(self._fence_of_first_pod, namespace, pod)
                self._strays[pod.uid] = before.get(pod.uid, now) if find_fence() else now
                if now - self._strays[pod.uid] > _STRAY_SECONDS:
                    await require_fresh_caches(self._context.client, self._caches, namespace)
                    path, only_this = PODS.path(namespace, pod.name), {"preconditions": {"uid": pod.uid}}
                    await run_fenced(find_fence, functools.partial(self._context.client.delete, path, only_this))

    def _fence_of_first_pod(self, namespace: str, pod: Pod) -> Fence | None:
        """Only the replica with its autoscaler's Service can tell whether it is a stray."""
        owner = pod.lifecycle.woken_by
        found = [(key, it) for key, it in self._configs.items() if it.autoscaler_uid == owner and key[0] == namespace]
        fences = [self._fence_of(*it) for it in found if it[1].is_wanted] or [
            self._ownership.of_name(namespace, pod.name)
        ]
        return fences[0]
