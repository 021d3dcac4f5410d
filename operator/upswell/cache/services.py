"""Users' Services, whether their requests can be held, and where they lead."""

import enum
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from upswell.activation.ports import MOST_PER_SERVICE, PortAllocator
from upswell.api.activation import Standby
from upswell.api.autoscaler import GROUP
from upswell.api.native import LAST_APPLIED
from upswell.api.selectors import Selector
from upswell.cache.slices import SERVICE_NAME, Slice, is_ours, ready_pod_uids, slice_name
from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.kube.resources import ENDPOINT_SLICES, SERVICES
from upswell.kube.watches import Watches
from upswell.link import messages
from upswell.runtime.conditions import Condition

Key = tuple[str, str]
"""A Service's namespace and name."""

ADDED_SELECTOR = f"{GROUP}/added-selector"
"""The annotation on a Service that repeats the selector we gave it."""
_HTTP = ("http", "http1", "http/1.1", "ws", "kubernetes.io/ws")
_HTTP2 = ("grpc", "grpc-web", "h2c", "http2", "kubernetes.io/h2c")
_TCP_NAMES = ("https", "tcp", "tls")
_DEFAULT_AFFINITY_SECONDS = 10_800


class PortProtocol(enum.Enum):
    """What a Service says that one of its ports carries."""

    HTTP = enum.auto()
    HTTP2 = enum.auto()
    TCP = enum.auto()
    UNKNOWN = enum.auto()


class ServicePort(NamedTuple):
    """One port of a Service."""

    name: str
    target: int | str
    protocol: PortProtocol
    app_protocol: str | None

    @property
    def is_http(self) -> bool:
        """Whether a request does no harm there. A database could take one for an attack."""
        protocol = _named(str(self.target)) if self.protocol is PortProtocol.UNKNOWN else self.protocol
        return protocol in (PortProtocol.HTTP, PortProtocol.HTTP2)

    def listening_on(self, listen: int, *, only_http: bool = False) -> messages.Port:
        """With `only_http`, a connection that does not look like HTTP is refused, and not relayed unread."""
        if only_http and self.protocol is not PortProtocol.TCP:
            return messages.Port(self.name, listen, "http", http2=self.protocol is PortProtocol.HTTP2)
        # A port that is named for gRPC may well have TLS, so there too the first bytes decide.
        http2 = self.protocol is PortProtocol.HTTP2
        is_tcp, detect = http2 or self.protocol is PortProtocol.TCP, http2 or self.protocol is PortProtocol.UNKNOWN
        return messages.Port(self.name, listen, "tcp" if is_tcp else "http", detect=detect, http2=http2)


@dataclass(frozen=True, slots=True)
class Service:
    """A Service, trimmed to what activation needs."""

    identity: Identity
    selector: Selector | None
    ports: tuple[ServicePort, ...]
    families: tuple[str, ...]
    affinity_seconds: int
    selector_is_ours: bool
    problem: Condition | None
    """Why no activator can stand in for its pods."""

    @classmethod
    def of(cls, body: Json) -> Self:
        spec, identity = body["spec"], Identity.of(body)
        ports = tuple(_port(port) for port in spec.get("ports", ()) if port.get("protocol", "TCP") == "TCP")
        ports = ports[:MOST_PER_SERVICE]
        selector = Selector.from_object({"matchLabels": spec["selector"]}) if spec.get("selector") else None
        families, problem = tuple(spec.get("ipFamilies") or ["IPv4"]), _problem(spec, f"the Service {identity.name}")
        return cls(identity, selector, ports, families, _affinity_seconds(spec), has_our_selector(body), problem)

    def hook_ports(self, standby: Standby, numbers: Mapping[str, int]) -> list[ServicePort]:
        """Those that lead to where the hooks are sent. `numbers` has the pods' named ports."""
        if not (standby.has_hooks and self.ports):
            return []

        def resolved(port: int | str) -> int | str:
            return numbers.get(port, port) if isinstance(port, str) else port

        hooked = {resolved((it and it.port) or self.ports[0].target) for it in (standby.suspend, standby.resume)}
        return [port for port in self.ports if resolved(port.target) in hooked]

    def port_for(self, name: str) -> ServicePort | None:
        """Where a request goes that came to a RevisionSet's port of this name."""
        only = self.ports[0] if len(self.ports) == 1 else None
        return next((port for port in self.ports if port.name == name), only)


def has_our_selector(body: Json) -> bool:
    """False once the user has changed the selector, or has applied a manifest that holds the same one."""
    annotations = body["metadata"].get("annotations") or {}
    if annotations.get(ADDED_SELECTOR) != json.dumps(body["spec"].get("selector") or {}, sort_keys=True):
        return False
    applied = (it for it in body["metadata"].get("managedFields", ()) if it["operation"] == "Apply")
    is_applied = any("f:selector" in it["fieldsV1"].get("f:spec", ()) for it in applied)
    return not is_applied and '"selector":{"' not in annotations.get(LAST_APPLIED, "")


def _port(port: Json) -> ServicePort:
    name, app_protocol = port.get("name", ""), port.get("appProtocol")
    protocol = _known(app_protocol.lower(), otherwise=PortProtocol.TCP) if app_protocol else _named(name)
    return ServicePort(name, port.get("targetPort") or port["port"], protocol, app_protocol)


def _named(name: str) -> PortProtocol:
    """Meshes have taught people to name a port after its protocol, and few set appProtocol as well."""
    word = name.partition("-")[0]
    return _known(word, otherwise=PortProtocol.TCP if word in _TCP_NAMES else PortProtocol.UNKNOWN)


def _known(word: str, *, otherwise: PortProtocol) -> PortProtocol:
    return PortProtocol.HTTP if word in _HTTP else PortProtocol.HTTP2 if word in _HTTP2 else otherwise


def _affinity_seconds(spec: Json) -> int:
    config = (spec.get("sessionAffinityConfig") or {}).get("clientIP") or {}
    return config.get("timeoutSeconds", _DEFAULT_AFFINITY_SECONDS) if spec.get("sessionAffinity") == "ClientIP" else 0


def _problem(spec: Json, service: str) -> Condition | None:
    if spec.get("type") == "ExternalName":
        return Condition(False, "ExternalNameService", f"{service} is only a DNS name; use one with a cluster IP")
    if spec.get("clusterIP") == "None":
        return Condition(False, "HeadlessService", f"{service} is headless; use one with a cluster IP")
    for policy in "internalTrafficPolicy", "externalTrafficPolicy":
        if spec.get(policy) == "Local":
            message = f"{service} has {policy}: Local, so most nodes would find no activator; set it to Cluster"
            return Condition(False, "LocalTrafficPolicy", message)
    if spec.get("publishNotReadyAddresses") and spec.get("selector"):
        message = f"{service} has publishNotReadyAddresses, so requests would go to a pod that is starting; unset it"
        return Condition(False, "PublishesNotReady", message)
    if any(port.get("protocol", "TCP") != "TCP" for port in spec.get("ports", ())):
        message = f"{service} has a port that is not TCP, which cannot be held; move it to another Service"
        return Condition(False, "UnsupportedProtocol", message)
    if len(spec.get("ports", ())) > MOST_PER_SERVICE:
        return Condition(False, "TooManyPorts", f"{service} has more than {MOST_PER_SERVICE} ports; split it")
    return None


class ServiceCache:
    """The Services of the namespaces where activation is on, with their EndpointSlices."""

    def __init__(
        self,
        watches: Watches,
        namespaces: tuple[str, ...],
        on_change: Callable[[Key], None],
        ports: PortAllocator | None = None,
    ) -> None:
        self.services: dict[Key, Service] = {}
        self.ports = ports or PortAllocator()
        self._on_change = on_change
        self._service_of: dict[tuple[str, str], Key] = {}
        self._ours: dict[Key, dict[str, Slice]] = {}
        self._routed_pods: dict[Key, dict[str, frozenset[str]]] = {}
        self._subscriptions = (
            watches.subscribe(SERVICES, self._service_changed, self._service_deleted, namespaces=namespaces),
            watches.subscribe(ENDPOINT_SLICES, self._slice_changed, self._slice_deleted, namespaces=namespaces),
        )

    @property
    def synced(self) -> bool:
        return all(subscription.synced for subscription in self._subscriptions)

    async def first_list(self) -> None:
        for subscription in self._subscriptions:
            await subscription.completed()

    def our_slice(self, key: Key, *, is_secondary: bool = False) -> Slice | None:
        """Never that of an earlier Service of the same name."""
        uid = self.services[key].identity.uid if key in self.services else ""
        found = self._ours.get(key, {}).get(slice_name(key[1], uid, is_secondary=is_secondary))
        return found if found and found.service_uid == uid else None

    def our_slices(self) -> dict[Key, Slice]:
        """Oldest first, which decides between two that name one port."""
        found = [(key, ours) for key in self._ours if (ours := self.our_slice(key))]
        return dict(sorted(found, key=lambda entry: entry[1].created))

    def orphaned_slices(self) -> list[tuple[Identity, str]]:
        """The names of our slices whose Service the watch does not show, each with that Service."""
        return [
            (Identity(*key, ours.service_uid), name)
            for key, slices in self._ours.items()
            for name, ours in slices.items()
            if key not in self.services or self.services[key].identity.uid != ours.service_uid
        ]

    def has_oldest_claim(self, key: Key, port: int) -> bool:
        """A tenant can write a slice that names another's port, and the two Services may be on different replicas."""
        rivals = {self._service_of[it] for it in self.ports.holders(port) if isinstance(it, tuple)}
        claims = [(ours.created, it) for it in rivals if (ours := self.our_slice(it)) and port in ours.ports.values()]
        return not claims or min(claims)[1] == key

    def routes_to(self, key: Key, pod_uid: str) -> bool:
        """Whether Kubernetes' own slices lead to this pod."""
        return any(pod_uid in uids for uids in self._routed_pods.get(key, {}).values())

    def other_routes(self, key: Key) -> list[str]:
        """The slices, not ours, that have a ready endpoint."""
        return [name for name, uids in self._routed_pods.get(key, {}).items() if uids]

    def _service_changed(self, body: Json) -> None:
        service = Service.of(body)
        self.services[service.identity[:2]] = service
        self._on_change(service.identity[:2])

    def _service_deleted(self, identity: Identity) -> None:
        self.services.pop(identity[:2], None)
        self._on_change(identity[:2])

    def _slice_changed(self, body: Json) -> None:
        identity = Identity.of(body)
        self._slice_deleted(identity)
        key = identity.namespace, (body["metadata"].get("labels") or {}).get(SERVICE_NAME, "")
        self._service_of[identity[:2]] = key
        if not is_ours(body):
            self._routed_pods.setdefault(key, {})[identity.name] = ready_pod_uids(body)
        elif ours := Slice.of(body):
            self._ours.setdefault(key, {})[identity.name] = ours
            self.ports.hold(identity[:2], ours.ports.values(), namespace=identity.namespace, now=time.monotonic())
        self._on_change(key)

    def _slice_deleted(self, identity: Identity) -> None:
        if (key := self._service_of.pop(identity[:2], None)) is None:
            return
        self.ports.hold(identity[:2], (), namespace=identity.namespace, now=time.monotonic())
        for table in self._ours, self._routed_pods:
            if table.get(key, {}).pop(identity.name, None) is not None and not table[key]:
                del table[key]
        self._on_change(key)
