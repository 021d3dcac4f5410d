"""The messages of the link: routes and slots go down, load goes up.

The two ends share no clock, so a moment travels as its age in seconds. A name on the wire never changes, so a
few differ from their names here.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from upswell.network.addresses import Address, Range

VERSION = 1
"""Ends with different versions refuse each other, and a rolling upgrade mixes releases. A new field with a default
needs no new version: an older end skips it, and a newer one does without it."""
AUDIENCE = "upswell.dev/link"
SERVER_NAME = "upswell-link"

PING_SECONDS = 3.0
"""Each end says something at least this often."""
SILENCE_SECONDS = 10.0
"""After this long without a message, the other end counts as gone."""
REST_SECONDS = 600
"""How long a freed port stays unused. A node may send to it for a while yet, and that traffic must not reach another
Service. A replica forgets the freed ports when it restarts, so each activator enforces this too."""


class Port(Struct, frozen=True):
    """A port of a Service, and the port on which the activators listen for it."""

    name: str
    """The Service port's name, which may be empty."""
    listen: Annotated[int, Meta(ge=0, le=65535)]
    """Zero for a revision that has no Service of its own, and gets its requests only through a split."""
    protocol: Literal["http", "tcp"] = "http"
    """With `detect`, this is only what an older activator takes the port for."""
    detect: bool = False
    """Each connection's first bytes decide between HTTP/1, HTTP/2 and TCP."""
    http2: bool = False
    """The Service says that the port speaks HTTP/2 in clear text. An older activator relays it as TCP."""


class Probe(Struct, frozen=True):
    """A pod's readiness check: a GET of `path`, or with no path a TCP connection."""

    port: int
    path: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    tls: bool = False
    timeout: float = 1.0


class RoutedPod(Struct, frozen=True):
    """A pod to which a route leads, or will lead once the pod has started."""

    uid: str
    address: str | None
    ports: dict[str, int]
    """The target port for each Port's name."""
    ready: bool = False
    probe: Probe | None = None
    """A pod that passes it gets requests before it is marked ready. A pod without one must wait for that."""
    beacon: str | None = None
    """While there is no address, whoever presents this secret is the pod, if the operator finds no other owner."""


class Isolation(Struct, frozen=True):
    """What the NetworkPolicies of some of a route's pods ask of a caller."""

    sources: str
    """The key of the source set that it must be in. SetSources has brought that set before."""
    exempt: tuple[Address, ...] = ()
    """The addresses that no policy keeps from those pods."""


class Weight(Struct, frozen=True):
    """One revision's part of a split."""

    route_id: str
    percent: int


class Route(Struct, frozen=True):
    """All that an activator needs to serve one Service: its ports, its pods and its limits."""

    id: str
    name: str
    """namespace/name, for logs and metrics."""
    ports: tuple[Port, ...]
    pods: tuple[RoutedPod, ...] = ()
    """A pod that leaves gets no new work, and finishes what it has."""
    hold_timeout: float = 300.0
    max_held: int = 10_000
    max_concurrency: int = 0
    ignore_paths: tuple[str, ...] = ()
    in_path: bool = True
    """If not, clients are asked to reconnect, which takes them to wherever the Service now leads."""
    ignore_user_agents: tuple[str, ...] = ()
    refusal: str | None = None
    """Why no pod is going to come. A request that finds none is told so, and is not held."""
    scrape_paths: tuple[str, ...] = ()
    """The pods' metrics pages. A GET of one is neither held nor counted."""
    blocked_paths: tuple[str, ...] = ()
    """Standby's hooks. A request for one is refused, however its path is spelled."""
    affinity_seconds: int = 0
    """For how long a client's address keeps its pod, as with `sessionAffinity: ClientIP`. Zero means not at all."""
    checked_ports: tuple[str, ...] = ()
    """The names of the ports on which a pod may be asked for a reply now, to show that no mesh turns us away."""
    ingress: dict[str, tuple[Isolation, ...]] = {}
    """By each Port's name, all that a caller must satisfy. A port that is left out admits everyone."""
    split: tuple[Weight, ...] = ()
    """A RevisionSet's Service has no pods. Each request goes to one of these routes, and is held and counted there.

    It takes that route's port of the same name, or else its only port."""

    @property
    def source_keys(self) -> set[str]:
        return {isolation.sources for isolations in self.ingress.values() for isolation in isolations}


class RouteReport(Struct, frozen=True, omit_defaults=True):
    """One route's state and load on one activator."""

    id: str
    route_serial: int = 0
    grant_serial: int = field(default=0, name="lend_serial")
    """The serials are those of the last SetRoute and Grant on this connection."""
    listening: tuple[int, ...] = ()
    reached: bool = False
    problem: str | None = None
    held: int = 0
    in_flight: int = 0
    concurrency: float = 0.0
    rps: float = 0.0
    per_pod: dict[str, int] = {}
    slots: dict[str, int] = {}
    active_ago: float | None = None
    oldest_held_ago: float | None = None
    wanting: bool = False
    """Requests are held, and no pod could take them even if it were idle."""
    connections: int = 0
    """Clients' open connections. An older activator leaves this out."""
    timed_out_ago: float | None = None
    """The time since a request last ran out of `hold_timeout`."""
    tcp_per_pod: dict[str, int] = {}
    """The part of `per_pod` that is relayed as TCP, silent connections included."""
    requests: int = 0
    succeeded: int = 0
    failed: int = 0
    """These three count from when the activator got the route, and leave out the requests that are not load."""


class Hello(Struct, tag=True):
    """An activator's first message, with its service account's token."""

    version: int
    token: str
    follows_shards: bool = False
    """One of the first release links to the leader alone. It cannot split a route, and would end the link at a message
    about peers, owners or source sets."""


class BeaconCall(Struct, frozen=True):
    """A caller has presented a pod's secret."""

    route_id: str
    uid: str
    address: Address


class Report(Struct, tag=True, omit_defaults=True):
    """An activator's load. The first report on a connection lists every route, and later ones list what changed."""

    routes: list[RouteReport] = []
    dropped: list[str] = []
    draining: bool = False
    beacon_calls: list[BeaconCall] = []
    """An older operator skips these, and the activator then waits for the address from the kubelet."""


class FirstByte(Struct, tag=True):
    """The first reply after requests had to wait for a pod."""

    route_id: str
    seen_ago: float
    address_ago: float
    admitted_ago: float
    first_byte_ago: float


class Goodbye(Struct, tag=True):
    """The process ends, and uses none of its slots."""


class Welcome(Struct, tag=True):
    """The replica has accepted the token."""

    identity: str = ""


class ReplicaAddress(Struct, frozen=True):
    """A replica that takes part, and where its link is."""

    identity: str
    host: str
    port: int


class Peers(Struct, tag=True):
    """All the replicas, each of which an activator links to."""

    peers: tuple[ReplicaAddress, ...]


class Refused(Struct, tag=True):
    """The replica has not accepted the caller, and closes the connection."""

    reason: str


class SetRoute(Struct, tag=True):
    """Add or replace a route. One that is `retiring` is dropped once its clients have stopped coming."""

    serial: int
    route: Route
    retiring: bool = False
    grant_serial: int = field(default=0, name="lend_serial")
    """That of the last Grant, for an activator that has dropped the route since, and its slots with it."""
    epoch: int = 0
    """A later owner's is higher. It is the resource version of a Lease that it had written, or 0 without shards."""


class Disown(Struct, tag=True):
    """The route is about to be another replica's. It stays as it is meanwhile."""

    route_id: str


class Retire(Struct, tag=True):
    """Leave the path, and drop the route once clients have stopped coming."""

    route_id: str


class Grant(Struct, tag="Lend"):
    """How many requests each pod may have from this activator, in place of any earlier figures."""

    serial: int
    route_id: str
    slots: dict[str, int]


class SetSources(Struct, tag=True):
    """The whole of a source set: its address blocks, and the addresses of its pods. Several routes may share it."""

    key: str
    ranges: tuple[Range, ...]
    addresses: list[Address]


class ChangeSources(Struct, tag=True):
    """Pods have joined or left a source set."""

    key: str
    added: list[Address]
    removed: list[Address]


class DropSources(Struct, tag=True):
    """No more changes of these sets will come. Each can go once no route names it."""

    keys: list[str]


class BeaconVerdict(Struct, tag=True):
    """The answer to a BeaconCall."""

    call: BeaconCall
    problem: str | None
    """Why the caller may not be the pod."""


class Synced(Struct, tag=True):
    """Every route of these shards has been sent. This takes the place of any earlier such message."""

    shards: tuple[int, ...] = (0,)
    shard_count: int = 1


class Ping(Struct, tag=True):
    """The replica is still there."""


Up = Hello | Report | FirstByte | Goodbye
Down = (
    Welcome
    | Refused
    | SetRoute
    | Peers
    | Retire
    | Disown
    | Grant
    | SetSources
    | ChangeSources
    | DropSources
    | BeaconVerdict
    | Synced
    | Ping
)
