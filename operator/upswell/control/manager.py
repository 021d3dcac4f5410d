"""The operator process: its parts, how they are wired together, and how it starts and stops."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Coroutine, Iterable
from importlib.metadata import version

from prometheus_client import REGISTRY

from upswell.activation.idleness import PodActivity
from upswell.cache.caches import Caches
from upswell.cache.network import NetworkCache
from upswell.cache.targets import Target
from upswell.control import handlers
from upswell.control.activation.controller import ActivationController
from upswell.control.activation.wake_up import WakeContext
from upswell.control.autoscaler.controller import AutoscalerController
from upswell.control.exporter import Exporter, PoolExporter
from upswell.control.installations import Installations
from upswell.control.interfaces import SleepView, SplitView, refused
from upswell.control.kopf_host import KopfHost, report_lost_error
from upswell.control.options import Options
from upswell.control.pools.controller import PoolController
from upswell.control.preflight import find_obstacle, serves
from upswell.control.recorder import Recorder
from upswell.control.replicas import ReplicaWriter
from upswell.control.revisions.controller import RevisionSetController
from upswell.control.scalers import MultiScaler
from upswell.control.scheduler.controller import Scheduler
from upswell.control.sharding.coordinator import Coordinator
from upswell.kube.client import KubeClient
from upswell.kube.credentials import Credentials
from upswell.kube.errors import CredentialsError, KubeError
from upswell.kube.fence import run_fenced
from upswell.kube.resources import AIBRIX_AUTOSCALERS, AUTOSCALERS, PODS
from upswell.kube.watches import Watches
from upswell.network.endpoints import EndpointRules
from upswell.runtime import metrics
from upswell.runtime.events import EventRecorder
from upswell.runtime.garbage import keep_collecting
from upswell.runtime.health import Health, serving

log = logging.getLogger(__name__)

_PREFLIGHT_PAUSE = 2.0
_NOT_LISTED = "waiting for the first list of PodAutoscalers"
_ACTIVATION_OFF = refused("NotEnabled", "activation is off; add this namespace to the chart's activation.namespaces")
_NO_AIBRIX_CRD = (
    f"the CRD {AIBRIX_AUTOSCALERS} is not installed, so only Upswell's own objects are served until it is; "
    "run helm upgrade with aibrix.enabled=true, or: kubectl apply -f crds/aibrix/"
)


class StartError(Exception):
    """The operator cannot run. Its text names the cause and the fix."""


async def run_operator(options: Options) -> None:
    """Runs until SIGTERM or SIGINT."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            credentials = await Credentials.load(options.kubeconfig)
            clients = [
                await stack.enter_async_context(KubeClient(credentials, observer=metrics.observe_call))
                for _ in range(3)
            ]
        except CredentialsError as error:
            raise StartError(str(error)) from error
        operator = _Manager(options, *clients)
        if options.listen:
            try:
                await stack.enter_async_context(serving(operator.health, *options.listen))
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
                raise StartError(f"cannot listen on port {options.listen[1]}: {cause}; change --listen") from error
        await operator.run()


class _Manager:
    def __init__(self, options: Options, client: KubeClient, unfenced: KubeClient, metrics_client: KubeClient) -> None:
        """`client` writes only behind a fence. `unfenced` is for the Leases and the checks at start-up."""
        self._options = options
        self._unfenced = unfenced
        self._stop = asyncio.Event()
        self._lease_namespace = options.lease_namespace or client.credentials.own_namespace()
        self._coordinating: asyncio.Task[None] | None = None
        client.is_fenced = True
        self._wire(client, metrics_client)

    def _wire(self, client: KubeClient, metrics_client: KubeClient) -> None:
        """Each part gets what it uses here, and nothing is assigned to it later."""
        options, namespaces = self._options, self._options.namespaces
        watches, events = Watches(client), EventRecorder(client)
        policies_in = (
            options.activation.namespaces if options.activation and options.activation.network_policies else None
        )
        # A beacon's address is judged against every pod too, and there are beacons only with placement.
        every_pod = policies_in is not None or (options.placement and options.activation is not None)
        network = NetworkCache(
            watches, namespaces, every_pod=every_pod, every_namespace=bool(options.activation), policies_in=policies_in
        )
        self._caches = caches = Caches(
            client, watches, namespaces, network, aibrix=options.aibrix, pools=options.placement
        )
        endpoints = EndpointRules(network.directory, options.allowed_endpoints, sees_whole_cluster=not namespaces)
        leaders_events = EventRecorder(client)
        installations = Installations(
            self._unfenced, leaders_events, options, self._lease_namespace, caches.changes.notify
        )
        coordinator = Coordinator(self._unfenced, options, self._lease_namespace, caches, installations.acts_in)
        self._coordinator, ownership = coordinator, coordinator.ownership
        scalers, recorder, activity = MultiScaler(), Recorder(events), dict[str, PodActivity]()
        caches.autoscalers.subscribe(scalers.drop)
        writer = ReplicaWriter(caches.autoscalers, recorder, self._owns)
        scheduler = None
        if options.placement:
            scheduler = Scheduler(
                client,
                watches,
                events,
                namespaces,
                fence=coordinator.fence,
                leadership=coordinator.leadership,
                lock=coordinator.new_lock("placement"),
                twin_lock=coordinator.new_lock("adoption"),
            )
        activation = None
        if options.activation:
            context = WakeContext(
                client=client,
                caches=caches,
                writer=writer,
                recorder=recorder,
                placer=scheduler,
                options=options.activation,
            )
            activation = ActivationController(
                context=context,
                watches=watches,
                scalers=scalers,
                installations=installations,
                coordinator=coordinator,
                activity=activity,
            )
        autoscaling = AutoscalerController(
            client=client,
            metrics_client=metrics_client,
            caches=caches,
            scalers=scalers,
            writer=writer,
            recorder=recorder,
            installations=installations,
            ownership=ownership,
            activity=activity,
            view_activation=activation.view if activation else lambda _: _ACTIVATION_OFF,
            allow_local_endpoints=options.allow_local_endpoints,
            endpoint_rules=endpoints,
        )
        revisions = RevisionSetController(
            client=client,
            caches=caches,
            scalers=scalers,
            events=events,
            installations=installations,
            ownership=ownership,
            view_split=activation.view_split if activation else lambda _: SplitView(refusal=_ACTIVATION_OFF.able),
        )
        pools = scheduler and PoolController(
            client=client,
            caches=caches,
            placer=scheduler,
            recorder=recorder,
            installations=installations,
            ownership=ownership,
            watched=namespaces,
            view_sleep=activation.view_sleep if activation else lambda _: SleepView(),
        )
        self._histories, self._activation = autoscaling.histories, activation
        self._services = [keep_collecting, watches.run, caches.run, autoscaling.run]
        self._services += [
            lambda: installations.run(coordinator.own_lease),
            lambda: run_fenced(lambda: coordinator.fence, events.run),
            lambda: run_fenced(lambda: coordinator.leadership, leaders_events.run),
            lambda: coordinator.fence.run_while_open(
                lambda: _together(it.run for it in (revisions, activation, pools) if it)
            ),
            lambda: coordinator.leadership.run_while_open(lambda: self._lead(revisions)),
        ]

        self._kopf = KopfHost(client.credentials, (AUTOSCALERS, PODS) if scheduler else (AUTOSCALERS,), namespaces)
        self._services.append(lambda: self._kopf.run(self._claim_signals, before_restart=self._pass_preflight))
        kopfs = {AUTOSCALERS: self._kopf}
        if options.aibrix:
            # It has a kopf of its own, since uninstalling AIBrix deletes its CRD, and that stops a kopf.
            kopfs[AIBRIX_AUTOSCALERS] = aibrix = KopfHost(client.credentials, (AIBRIX_AUTOSCALERS,), namespaces)
            self._services.append(lambda: self._run_aibrix_kopf(aibrix))
        for kind, host in kopfs.items():
            handlers.watch_autoscalers(
                host.registry, kind, caches.autoscalers, scalers, installations, ownership, autoscaling
            )
        if scheduler:
            handlers.watch_pods(self._kopf.registry, self._kopf.settings, scheduler)
            self._services.append(scheduler.run)

        checks = [*(host.problem for host in kopfs.values()), lambda: None if caches.listed.is_set() else _NOT_LISTED]
        self.health = Health(autoscaling.oldest_tick_age, watches, checks)
        if pools:
            REGISTRY.register(PoolExporter(pools.divisions.values()))
        REGISTRY.register(
            Exporter(autoscaling.reconcilers, revisions.reconcilers, caches.autoscalers, watches, coordinator)
        )

    async def run(self) -> None:
        self._claim_signals()
        asyncio.get_running_loop().set_exception_handler(report_lost_error)
        work, stop = asyncio.create_task(self._work()), asyncio.create_task(self._stop.wait())
        await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        if self._coordinating:  # The autoscalers' history goes with their shards, so they stop only afterwards.
            self._coordinating.cancel()
            await asyncio.wait([self._coordinating])
            await self._coordinator.leave()
        work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work
        log.info("stopped")

    def _claim_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)

    async def _work(self) -> None:
        # In a pod, exiting would only add a restart loop to the fault. On a terminal, someone is waiting for an answer.
        await self._pass_preflight(patient=self._unfenced.credentials.in_cluster)
        scope = ", ".join(self._options.namespaces) or "all namespaces"
        log.info("Upswell %s is watching %s at %s", version("upswell"), scope, self._unfenced.server)
        async with asyncio.TaskGroup() as tasks:
            for service in self._services:
                tasks.create_task(service())
            # A replica that could not act yet must not take shards from one that could.
            await self._caches.listed.wait()
            if self._activation:
                await self._activation.first_list()
            while self._kopf.problem():  # noqa: ASYNC110 (it changes with time alone too)
                await asyncio.sleep(0.05)
            self._coordinating = tasks.create_task(self._coordinator.run(self._histories))

    async def _pass_preflight(self, *, patient: bool = True) -> None:
        while obstacle := await find_obstacle(self._unfenced, self._options, self._lease_namespace):
            if not patient:
                raise StartError(obstacle)
            if obstacle != self.health.obstacle:
                log.error("%s", obstacle)
            self.health.obstacle = obstacle
            await asyncio.sleep(_PREFLIGHT_PAUSE)
        self.health.obstacle = None

    def _owns(self, target: Target) -> bool:
        fence = self._coordinator.ownership.of_target(target.namespace, target.ref)
        return fence is not None and fence.held

    async def _lead(self, revisions: RevisionSetController) -> None:
        try:
            await revisions.sweep()
        finally:
            if not self._stop.is_set():
                log.warning("no longer the leader")

    async def _run_aibrix_kopf(self, host: KopfHost) -> None:
        await self._await_aibrix_crd(host)
        await host.run(self._claim_signals, before_restart=lambda: self._await_aibrix_crd(host))

    async def _await_aibrix_crd(self, host: KopfHost) -> None:
        has_warned = False
        while True:
            with contextlib.suppress(KubeError):
                if await serves(self._unfenced, AIBRIX_AUTOSCALERS):
                    return
                host.progress.excuse(now=time.monotonic())
                if not has_warned:
                    log.warning("%s", _NO_AIBRIX_CRD)
                has_warned = True
            await asyncio.sleep(_PREFLIGHT_PAUSE)


async def _together(works: Iterable[Callable[[], Coroutine[None, None, None]]]) -> None:
    async with asyncio.TaskGroup() as tasks:
        for work in works:
            tasks.create_task(work())
