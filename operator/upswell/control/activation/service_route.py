"""The way from one Service to the activators: their choice, the ports, and the EndpointSlices."""

import math
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from upswell.activation import subset
from upswell.activation.lifecycle import Mode
from upswell.activation.ports import PORTS
from upswell.api.target import TargetRef
from upswell.cache.network import NetworkCache
from upswell.cache.services import Service, ServiceCache
from upswell.cache.slices import Endpoint, Slice
from upswell.control.activation.route import Route
from upswell.control.activation.slice_writer import SliceWriter
from upswell.control.link.activators import Activators
from upswell.control.options import ActivationOptions
from upswell.kube.client import KubeClient
from upswell.runtime.conditions import Condition

_OTHER_PORTS_AFTER = 3.0


def choose_activators(
    available: Iterable[Endpoint],
    chosen: Iterable[str],
    suitability: Mapping[str, int],
    seed: str,
    *,
    reconsider: bool,
    count: int = subset.LEAST,
) -> list[Endpoint]:
    """Those already chosen stay, unless we `reconsider` and a node suits the pod better. A hash spreads Services."""
    kept = set(chosen)

    def rank(activator: Endpoint) -> tuple[bool, int, bool, int]:
        new, spread = activator.uid not in kept, zlib.crc32(f"{seed}{activator.node}".encode())
        return new and not reconsider, -suitability.get(activator.node, 0), new, spread

    ranked = sorted(available, key=rank)
    best, rest = ranked[:count], ranked[count:]
    # Sleep empties the very nodes that suit the pod, and a node autoscaler may then remove them all at once.
    elsewhere = next((it for it in rest if not suitability.get(it.node)), None)
    if elsewhere and (reconsider or best[-1].uid not in kept) and all(suitability.get(it.node) for it in best):
        best[-1] = elsewhere
    return sorted(best)


class ServiceRoute(Route):
    """The route of one Service, whose EndpointSlices it keeps in the cluster."""

    def __init__(
        self,
        service: Service,
        client: KubeClient,
        activators: Activators,
        services: ServiceCache,
        network: NetworkCache,
        options: ActivationOptions,
    ) -> None:
        super().__init__(service, activators, network)
        self.suitability: Mapping[str, int] | None = None
        """By node: the higher, the better it suits the target's pod."""
        self._services, self._options = services, options
        self._primary, self._secondary = (
            SliceWriter(service.identity, client, services, options.activator_namespace, is_secondary=it)
            for it in (False, True)
        )
        self._ports_chosen_at = -math.inf
        self.chosen = list(self.stored.endpoints) if self.stored else []
        self._subset_size = subset.SubsetSize(len(self.chosen), now=time.monotonic())
        self._chosen_for: object = None
        self.started_template = self.stored.template if self.stored else None
        self._ingress.last_pod = self.stored.last_pod if self.stored else None
        self.ports = self._recover_ports()

    @property
    def stored(self) -> Slice | None:
        """The slice of the Service's first IP family. That of the second only follows it."""
        return self._primary.stored

    @property
    def stored_mode(self) -> Mode | None:
        return None if (stored := self.stored) is None else Mode.PROXY if stored.endpoints else Mode.SERVE

    @property
    def has_propagated(self) -> bool:
        wanted = {self._primary: tuple(self.chosen)}
        if self._is_dual_stack:
            wanted[self._secondary] = self._in_second_family(self.chosen)
        in_place = all(endpoints and it.stored and it.stored.endpoints == endpoints for it, endpoints in wanted.items())
        return in_place and time.monotonic() - max(it.changed_at for it in wanted) >= self._options.propagation_delay

    @property
    def leaving(self) -> Sequence[Endpoint]:
        return self.stored.leaving if self.stored else ()

    @property
    def _is_dual_stack(self) -> bool:
        return len(self.service.families) > 1

    def outage(self) -> Condition | None:
        # A split asks for its ports only once its revisions' routes have been published.
        has_asked = all(route.published for route, _ in self.split or ())
        if has_asked and len(self.ports) < len(self.service.ports):
            return Condition(False, "NoPorts", "the activators have no port left for this namespace")
        if not any(activator.uid in self._activators.acknowledged(self.id) for activator in self.chosen):
            return Condition(False, "NoActivators", "no activator serves the Service; check their pods and logs")
        if self._is_dual_stack and not self._in_second_family(self.chosen):
            message = f"no activator has an {self.service.families[1]} address; make the Service single-stack"
            return Condition(False, "NoActivators", message)
        is_proxying = self._spec is not None and self._spec.mode is Mode.PROXY
        for writer in self._primary, self._secondary:
            if writer.refusal and not (is_proxying and writer.stored and writer.stored.endpoints):
                return Condition(False, "SliceRefused", f"cannot write our EndpointSlice: {writer.refusal}")
        return None

    def choose(self, *, reconsider: bool = False) -> None:
        loads = [self.load(), *(route.load() for route, _ in self.split or ())]
        rps, concurrency = sum(it.rps for it in loads), sum(it.concurrency for it in loads)
        count = self._subset_size.count(rps=rps, concurrency=concurrency, now=time.monotonic())
        inputs = count, self._activators.version, self.service.families, self.split is None, self.suitability
        if inputs == self._chosen_for and not reconsider:
            return
        self._chosen_for, available = inputs, self._available(self.service.families[0])
        # With none to be had, those in the slice stay: they may have lost only their link to us.
        if available and self._activators.gathered:
            uids = (activator.uid for activator in self.chosen)
            self.chosen = choose_activators(
                available, uids, self.suitability or {}, self.id, reconsider=reconsider, count=count
            )

    async def store(self, autoscaler_uid: str, target: TargetRef, mode: Mode) -> None:
        """Write the slices that have changed. They name only activators that have acknowledged the route."""
        acknowledged, stored = self._activators.acknowledged(self.id), self.stored
        endpoints = tuple(activator for activator in self.chosen if activator.uid in acknowledged)
        can_store = (stored and mode is Mode.SERVE) or (endpoints and self._activators.gathered)
        if not can_store or len(self.ports) < len(self.service.ports):
            return
        name, endpoints = self._primary.name, endpoints if mode is Mode.PROXY else ()
        leaving = self._leaving(stored, endpoints) if stored else ()
        template, last_pod = self.started_template, self._ingress.last_pod
        wanted = Slice(name, self.id, autoscaler_uid, target, dict(self.ports), endpoints, leaving, template, last_pod)
        await self._primary.write(wanted, self.service)
        # A new owner looks only for primary slices, so a secondary one never exists alone.
        if self._is_dual_stack and self.stored == wanted:
            endpoints, leaving = self._in_second_family(endpoints), self._in_second_family(leaving)
            secondary = replace(wanted, name=self._secondary.name, endpoints=endpoints, leaving=leaving)
            await self._secondary.write(secondary, self.service)
        elif not self._is_dual_stack and (self._secondary.stored or self._secondary.refusal):
            await self._secondary.delete()

    def _in_second_family(self, activators: Iterable[Endpoint]) -> tuple[Endpoint, ...]:
        """The address of an activator that has lost its link is known only from the stored slice."""
        stored = self._secondary.stored
        listed = (*stored.endpoints, *stored.leaving) if stored else ()
        known = {it.uid: it for it in (*listed, *self._available(self.service.families[-1]))}
        return tuple(known[it.uid] for it in activators if it.uid in known)

    def _leaving(self, stored: Slice, staying: Sequence[Endpoint]) -> tuple[Endpoint, ...]:
        """An activator stays listed while a slow proxy may still send to it, and then until its connections end."""
        connections, addresses = self.load().connections, {it.address for it in staying}
        is_early = time.monotonic() - self._primary.changed_at < self._options.propagation_delay
        alive = (it for it in (*stored.endpoints, *stored.leaving) if it.uid in connections)
        in_use = (it for it in alive if connections[it.uid] or is_early or it in stored.endpoints)
        return tuple(sorted(it for it in in_use if it.address not in addresses))

    async def remove(self) -> None:
        await self._secondary.delete()
        await self._primary.delete()

    def release_ports(self) -> None:
        self._hold(())

    def _hold(self, ports: Iterable[int]) -> None:
        self._services.ports.hold(self, ports, namespace=self.service.identity.namespace, now=time.monotonic())

    def _available(self, family: str) -> list[Endpoint]:
        return [
            Endpoint(activator.uid, activator.name, activator.node, address)
            for activator in self._activators.available(splitting=self.split is not None)
            for address in activator.addresses
            if (":" in address) == (family == "IPv6")
        ]

    def _recover_ports(self) -> dict[str, int]:
        allocator, ports = self._services.ports, dict[str, int]()
        for name, port in self.stored.ports.items() if self.stored else ():
            if (
                port in PORTS
                and port not in ports.values()
                and not any(isinstance(it, ServiceRoute) for it in allocator.holders(port))
                and self._services.has_oldest_claim(self.service.identity[:2], port)
            ):
                ports[name] = port
        self._hold(ports.values())
        return ports

    def _listening_ports(self) -> Mapping[str, int] | None:
        now, names = time.monotonic(), [port.name for port in self.service.ports]
        if now - self._ports_chosen_at > _OTHER_PORTS_AFTER and self._are_ports_refused():
            stored = self.stored.ports if self.stored else {}
            self.ports = {name: port for name, port in self.ports.items() if stored.get(name) == port}
        if list(self.ports) == names:
            return self.ports
        missing = [name for name in names if name not in self.ports]
        vacant = self._services.ports.vacant(len(missing), namespace=self.service.identity.namespace, now=now)
        if vacant is None:
            return None
        known = self.ports | dict(zip(missing, vacant, strict=True))
        self.ports, self._ports_chosen_at = {name: known[name] for name in names}, now
        self._hold(self.ports.values())
        return self.ports

    def _are_ports_refused(self) -> bool:
        """An activator refuses a port that it remembers as another route's, which a restart has made us forget."""
        return bool(self._activators.problems(self.id).keys() - self._activators.acknowledged(self.id))
