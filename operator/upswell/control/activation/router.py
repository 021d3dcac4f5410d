"""Keeping one Service's route, its EndpointSlice and its selector, or the route of a revision that has no Service."""

import logging
from collections.abc import Mapping
from typing import Protocol

from upswell.activation.lifecycle import Action, Mode
from upswell.cache.services import Key, Service, ServiceCache
from upswell.cache.targets import Target
from upswell.control import service_selector
from upswell.control.activation.assignment import ServiceConfig
from upswell.control.activation.route import RevisionRoute, Route, RouteSpec, revision_service
from upswell.control.activation.service_route import ServiceRoute
from upswell.control.activation.status import OTHER_ENDPOINTS, service_problem
from upswell.control.activation.target_template import TargetTemplate
from upswell.control.activation.wake_up import WakeContext
from upswell.control.link.activators import Activators
from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.placement.selection import RATING_HAS_IMAGES
from upswell.runtime.conditions import Condition

log = logging.getLogger(__name__)


class Sibling(Protocol):
    """The reconciler of another Service or revision of the same RevisionSet."""

    router: "Router"

    def pods_changed(self) -> None: ...


class Router:
    """Makes, publishes and stores one route, and replaces it when its Service is replaced.

    A RevisionSet has one for each of its Services and one for each revision. They find each other among the `siblings`.
    """

    def __init__(
        self,
        key: Key,
        config: ServiceConfig,
        *,
        context: WakeContext,
        services: ServiceCache,
        activators: Activators,
        siblings: Mapping[Key, Sibling],
    ) -> None:
        self.key, self.config = key, config
        self.route: Route | None = None
        self.problem: Condition | None = None
        """Why the Service and the target do not go together."""
        self.selector_refused = False
        self._context, self._caches = context, context.caches
        self._services, self._activators, self._siblings = services, activators, siblings
        self._shared: object = None

    def follow_service(self, template: Json | None) -> bool:
        """True if the route has been withdrawn, because its Service is gone or is another one."""
        service, context, before = self._service(template), self._context, self.route
        if self.route and (service is None or service.identity.uid != self.route.id):
            self.route.withdraw()
            self.route = None
        if service and self.route:
            self.route.service = service
        elif service and self.config.ports is not None:
            self.route = RevisionRoute(service, self._activators, self._caches.network)
        elif service and (self._services.our_slice(self.key) or not service.problem):
            self.route = ServiceRoute(
                service, context.client, self._activators, self._services, self._caches.network, context.options
            )
        self._follow_siblings()
        if isinstance(self.route, ServiceRoute):
            self.route.choose()
        return before is not None and before is not self.route

    def find_problem(self, target: Target) -> Condition | None:
        namespace, config = self.key[0], self.config
        if config.ports is not None:
            parent = self._siblings.get(key := (namespace, config.activation.service))
            missing = Condition(False, "ServiceNotFound", f"its RevisionSet does not have the Service {key[1]}")
            return parent.router.problem if parent and key in config.parents else missing
        service = self.route.service if self.route else None
        if config.split is not None and service and service.selector and not service.selector_is_ours:
            message = f"the Service {self.key[1]} has a selector, so requests bypass the split; remove it"
            return Condition(False, OTHER_ENDPOINTS, message)
        return service_problem(self.key, self._services, self._caches.pods, target)

    def awaits_ports(self, target: Target, template: TargetTemplate) -> bool:
        """A new owner must not send a revision's requests to a port that is only a guess."""
        ports = self.config.ports or ()
        is_unread = template.is_readable and template.body is None and target.scale is not None
        return is_unread and bool(ports) and ports[0].target_port is None

    def publish(self, route: Route, spec: RouteSpec) -> None:
        self._follow_siblings()
        route.publish(spec)
        # A revision goes to the activators of its RevisionSet's Services, and they admit those whom it admits.
        rules = route.published and (route.published.ingress, route.published.blocked_paths)
        before, self._shared = self._shared, (route.id, route.chosen, rules)
        for key in (*self.config.revisions, *self.config.parents) if before != self._shared else ():
            if sibling := self._siblings.get(key):
                sibling.pods_changed()

    async def store(self, config: ServiceConfig, mode: Mode) -> None:
        """`config` is the one for which the `mode` was decided."""
        is_usable = self.problem is None or self.problem.reason == OTHER_ENDPOINTS
        if isinstance(route := self.route, ServiceRoute) and (route.stored or (config.is_wanted and is_usable)):
            await route.store(config.autoscaler_uid, config.target, mode)

    def choose_activators(self, target: Target, template: Json | None, *, only_first_time: bool = False) -> None:
        """Prefer the nodes that suit the target's pod. A first choice leaves those that are in use where they are."""
        if not isinstance(route := self.route, ServiceRoute):
            return
        if only_first_time and (route.suitability is not None or not self._activators.gathered):
            return
        placer, nodes = self._context.placer, [activator.node for activator in self._activators.available()]
        ratings = placer.rate_nodes(self.key[0], template, nodes) if placer and template else {}
        # Where a pod runs now, the next will fit once it has gone, and will find its image.
        ready = target.workload(self._caches.pods).ready
        route.suitability = ratings | {pod.lifecycle.node: RATING_HAS_IMAGES for pod in ready if pod.lifecycle.node}
        route.choose(reconsider=not (only_first_time and route.stored_mode is Mode.PROXY))
        route.publish()

    async def edit_service(self, action: Action, target: Target) -> None:
        """Carry out one of the actions that change the Service's selector or its endpoints."""
        if not isinstance(route := self.route, ServiceRoute):
            return
        client, service = self._context.client, route.service.identity
        if action is Action.DELETE_SLICE:
            await route.remove()
        elif action is Action.REMOVE_SELECTOR:
            await service_selector.remove_selector(client, service)
        elif action is Action.CLEAR_ENDPOINTS:
            await service_selector.clear_stale_endpoints(client, service)
        else:
            selector = target.scale.selector if target.scale else None
            labels = next((pod.labels for pod in target.workload(self._caches.pods).pods), {})
            is_set = selector and await service_selector.restore_selector(client, service, selector, labels)
            if not (is_set or self.selector_refused):
                message = "the Service %s/%s cannot be given its target's selector, and keeps its endpoints"
                log.warning(message, *self.key)
            self.selector_refused = not is_set

    def _service(self, template: Json | None) -> Service | None:
        config, namespace = self.config, self.key[0]
        if config.ports is None:
            return self._services.services.get(self.key)
        service = self._services.services.get(key := (namespace, config.activation.service))
        identity = Identity(namespace, config.revision, config.autoscaler_uid)
        is_ours = service is not None and key in config.parents
        return revision_service(service, identity, config.ports, template) if service and is_ours else None

    def _follow_siblings(self) -> None:
        def route_of(key: Key) -> Route | None:
            return self._siblings[key].router.route if key in self._siblings else None

        if self.route:
            self.route.parents = [route for key in self.config.parents if (route := route_of(key))]
            split = ((route_of(key), percent) for key, percent in self.config.split or ())
            self.route.split = None if self.config.split is None else [(it, share) for it, share in split if it]
