"""A route in the activators: which pods it leads to, whom it admits, and the draining of its pods."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from upswell.activation.drain_set import DrainSet
from upswell.activation.ingress import RouteIngress
from upswell.activation.lifecycle import CONFIRM_SECONDS, Mode
from upswell.activation.standby_plan import hook_paths
from upswell.activation.templates import TemplateId
from upswell.api.activation import Activation
from upswell.api.revision_set import SetPort
from upswell.api.selectors import Selector
from upswell.cache.network import NetworkCache
from upswell.cache.services import Service, ServicePort
from upswell.cache.slices import Endpoint
from upswell.control.activation.routed_pods import RoutedPods
from upswell.control.link.activators import Activators
from upswell.control.link.records import Load
from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.link import messages
from upswell.network.policies import Destination
from upswell.runtime.conditions import Condition
from upswell.sources.pods import Pod


class RouteSpec(NamedTuple):
    """What the activators are to do with a Service's requests."""

    pods: Sequence[Pod]
    withholds_pods: bool
    """All of the target's pods are left out, because they are suspended or about to be."""
    hook_ports: Sequence[ServicePort]
    """Those through which a client could call one of standby's hooks."""
    reports_requests: bool
    """The reconciler must hear of the next request at once, even if that is not held."""
    replicas: int
    activation: Activation
    mode: Mode
    beacons: Mapping[str, str]
    """The secret of each pod that has a beacon, by the pod's name."""
    refusal: str | None
    """If set, requests are refused with these words."""
    template: Json | None
    selector: Selector | None
    """The target's. With `template`, it tells which NetworkPolicies apply while there is no pod."""
    scrape_paths: tuple[str, ...]
    may_check_replies: bool
    """A request of the activators' own would not now make an idle target look busy."""


class Route(ABC):
    """Keeps one route in the activators. It is also a Drainer."""

    def __init__(self, service: Service, activators: Activators, network: NetworkCache) -> None:
        self.id, self.service = service.identity.uid, service
        self.chosen: list[Endpoint] = []
        """The activators to which its requests are sent."""
        self.parents: Sequence[Route] = ()
        """For a revision, the routes of its RevisionSet's Services. Their activators need this route too."""
        self.split: Sequence[tuple[Route, int]] | None = None
        """For a RevisionSet's Service, the revisions that get its requests, with their percentages."""
        self.published: messages.Route | None = None
        self.started_template: TemplateId | None = None
        self.reports_changed = asyncio.Event()
        self._activators, self._network = activators, network
        self._drain_set, self._routed_pods = DrainSet(), RoutedPods()
        self._ingress = RouteIngress(*service.identity[:2], network.source_sets)
        self._spec: RouteSpec | None = None

    @property
    @abstractmethod
    def stored_mode(self) -> Mode | None:
        """What the EndpointSlice says. None if there is none."""

    @property
    @abstractmethod
    def has_propagated(self) -> bool:
        """Every node should by now send requests to exactly the chosen activators."""

    @property
    def leaving(self) -> Sequence[Endpoint]:
        """The activators that are listed only until their connections end."""
        return ()

    @abstractmethod
    def outage(self) -> Condition | None:
        """Why a request would not get to an activator."""

    @abstractmethod
    def _listening_ports(self) -> Mapping[str, int] | None:
        """The activators' port for each of the Service's. None if there are none to be had."""

    def load(self) -> Load:
        return self._activators.load(self.id)

    def unreached(self, activators: Sequence[Endpoint] = ()) -> str | None:
        """Why one of these activators, or else of the chosen ones, could not get through to a pod, if it has not."""
        activators = activators or self.chosen
        if self.split is not None:
            serving = (route for route, _ in self.split if route.serving_pods)
            return next(filter(None, (route.unreached(activators) for route in serving)), None)
        if self._spec and self._spec.withholds_pods:  # They had reached the pod before, and cannot try again now.
            return None
        proven = self._activators.acknowledged(self.id) & self._activators.reached(self.id)
        for activator in activators:
            if activator.uid not in proven:
                problem = self._activators.problems(self.id).get(activator.uid, "it has not reached a pod yet")
                return f"the activator on {activator.node}: {problem}"
        return None if activators else "no activator is connected"

    @property
    def has_fault(self) -> bool:
        """A chosen activator has tried and failed, and is not merely yet to try."""
        return not self._activators.problems(self.id).keys().isdisjoint(it.uid for it in self.chosen)

    @property
    def serving_pods(self) -> int:
        """The ready pods that get new work."""
        return sum(pod.ready for pod in self.published.pods) if self.published else 0

    def publish(self, spec: RouteSpec | None = None) -> None:
        """Send the route to the activators. Without `spec`, the last one is used again."""
        self._spec = spec = spec or self._spec
        # Until a revision's route has been published, nobody knows whom its NetworkPolicies admit.
        is_known = all(route.published for route, _ in self.split or ())
        if spec is None or not is_known or (listening := self._listening_ports()) is None:
            return
        activation, now = spec.activation, time.monotonic()
        has_pods = not spec.refusal and self.split is None
        usable = self._drain_set.usable(spec.pods, replicas=spec.replicas, now=now) if has_pods else []
        routed = self._routed_pods.of(usable, self.service, spec.beacons, now=now)
        revisions = [route.published for route, _ in self.split or () if route.published]
        hook_ports, blocked = self._hooks()
        self.published = messages.Route(
            id=self.id,
            name="/".join(self.service.identity[:2]),
            ports=tuple(it.listening_on(listening[it.name], only_http=it in hook_ports) for it in self.service.ports),
            pods=routed,
            hold_timeout=0 if spec.refusal else activation.hold_timeout,  # That also ends the wait of those held.
            max_held=activation.max_held,
            max_concurrency=0 if self.service.selector or self.split is not None else activation.max_concurrency,
            ignore_paths=activation.ignore_paths,
            ignore_user_agents=activation.ignore_user_agents,
            in_path=spec.mode is Mode.PROXY,
            refusal=spec.refusal,
            ingress=self._admitted_by_revisions() if self.split else self._admitted(spec, {pod.uid for pod in routed}),
            scrape_paths=tuple(dict.fromkeys((*spec.scrape_paths, *(p for it in revisions for p in it.scrape_paths)))),
            blocked_paths=blocked,
            affinity_seconds=self.service.affinity_seconds,
            checked_ports=tuple(port.name for port in self.service.ports if port.is_http and spec.may_check_replies),
            split=tuple(messages.Weight(route.id, percent) for route, percent in self.split or ()),
        )
        routes = self, *self.parents
        listed = {it.uid: it.name for route in routes for it in (*route.chosen, *route.leaving)}
        chosen = (it.uid for route in routes for it in route.chosen)
        self._activators.publish(self.published, chosen, earlier=listed, reports_requests=spec.reports_requests)

    def _hooks(self) -> tuple[Sequence[ServicePort], tuple[str, ...]]:
        """The ports through which a client could call a hook, and the paths that it is kept from."""
        if self.split is None:
            spec = self._spec
            if self.service.selector or not (spec and spec.hook_ports and (standby := spec.activation.standby)):
                return [], ()
            return spec.hook_ports, tuple(dict.fromkeys((*hook_paths(standby.suspend), *hook_paths(standby.resume))))
        ports, paths = list[ServicePort](), dict[str, None]()
        for route, _ in self.split:
            theirs, blocked = route._hooks()
            ports += (port for port in self.service.ports if route.service.port_for(port.name) in theirs)
            paths |= dict.fromkeys(blocked)
        return ports, tuple(paths)

    def _admitted(self, spec: RouteSpec, routed: set[str]) -> dict[str, tuple[messages.Isolation, ...]]:
        return self._ingress.of(
            self._network.policies(self.service.identity.namespace),
            {port.name: port.target for port in self.service.ports},
            [pod for pod in spec.pods if pod.uid in routed],
            template=spec.template,
            selectors=filter(None, (spec.selector, self.service.selector)),
        )

    def _admitted_by_revisions(self) -> dict[str, tuple[messages.Isolation, ...]]:
        """Any of them may get a caller's request, so each must admit it."""
        ingress: dict[str, tuple[messages.Isolation, ...]] = {}
        for port in self.service.ports:
            for route, _ in self.split or ():
                theirs = route.service.port_for(port.name)
                if theirs and route.published and (required := route.published.ingress.get(theirs.name)):
                    ingress[port.name] = tuple(dict.fromkeys((*ingress.get(port.name, ()), *required)))
        return ingress

    def next_pod(self) -> Destination | None:
        """What is known of a pod that has yet to be made."""
        spec = self._spec
        return spec and self._ingress.stand_in(spec.template, filter(None, (spec.selector, self.service.selector)))

    def forget_target(self) -> None:
        self.started_template = self._ingress.last_pod = None

    def requests_by_pod(self) -> dict[str, int]:
        return self.load().per_pod

    async def drain(self, pods: Iterable[Pod]) -> list[Pod]:
        pods = list(pods)
        self._drain_set.drain((pod.uid for pod in pods), now=time.monotonic())
        load = await self._confirmed_load()
        return [pod for pod in pods if load and self._has_finished(pod.uid, load)]

    def cancel_drain(self) -> None:
        if self._drain_set.draining:
            self._drain_set.drain((), now=time.monotonic())
            self.publish()

    def mark_terminating(self, pods: Iterable[Pod]) -> None:
        self._drain_set.mark_terminating(pod.uid for pod in pods)

    async def retire(self, uid: str) -> bool:
        """Give the pod no more work, ever. True if it has none left."""
        self._drain_set.retiring.add(uid)
        return self._has_finished(uid, await self._confirmed_load() or self.load())

    async def _confirmed_load(self) -> Load | None:
        """The load once every activator has applied the latest route, or None if one is slow to."""
        self.publish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONFIRM_SECONDS):
                while not (load := self.load()).current:
                    self.reports_changed.clear()
                    await self.reports_changed.wait()
                return load
        return None

    def _has_finished(self, uid: str, load: Load) -> bool:
        # A TCP client may keep its connection for ever, and only the pod can ask it to go.
        return load.per_pod.get(uid, 0) <= load.tcp_per_pod.get(uid, 0)

    def withdraw(self) -> None:
        self._activators.withdraw(self.id)
        self.published = None
        self.release_ports()

    def disown(self) -> None:
        self._activators.disown(self.id)
        self.release_ports()

    def release_ports(self) -> None:  # noqa: B027 (only a Service's route has any)
        """Only the stored slice holds them from now on."""


class RevisionRoute(Route):
    """The route of a revision that has no Service of its own. Its requests come through its RevisionSet's Services."""

    @property
    def stored_mode(self) -> Mode | None:
        return Mode.PROXY

    @property
    def has_propagated(self) -> bool:
        """A request can get to its pods through an activator alone, whichever that is."""
        return True

    def outage(self) -> Condition | None:
        none = Condition(False, "NoActivators", "no activator serves the RevisionSet's Service yet")
        return self.parents[0].outage() if self.parents else none

    def publish(self, spec: RouteSpec | None = None) -> None:
        self.chosen = self.parents[0].chosen if self.parents else []
        super().publish(spec)

    def _listening_ports(self) -> Mapping[str, int]:
        return {port.name: 0 for port in self.service.ports}


def revision_service(service: Service, identity: Identity, ports: Sequence[SetPort], template: Json | None) -> Service:
    """A RevisionSet's Service, as it leads to one revision. Each may listen on other ports."""
    targets = {port.name: port.target_in(template, is_first=not index) for index, port in enumerate(ports)}
    own = tuple(port._replace(target=targets.get(port.name, port.target)) for port in service.ports)
    return replace(service, identity=identity, ports=own, selector=None, selector_is_ours=False)
