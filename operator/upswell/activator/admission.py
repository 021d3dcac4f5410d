"""Keeping to the target's NetworkPolicies. A pod sees only the activator, so the activator must judge the caller.

A connection is judged before any of it is read, whatever its protocol. A pod can connect before its address has been
published, so a caller that is not admitted waits for a moment before it is refused. Until it is admitted it is no
part of the route: it is not counted as load, wakes nothing, and uses none of the route's budgets.
"""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Protocol, cast

from upswell.activator import sockets
from upswell.activator.throttler import Throttler
from upswell.link.messages import ChangeSources, Route, SetSources
from upswell.network.addresses import Address, Range, contains, pack, unpack

log = logging.getLogger(__name__)

WAIT_SECONDS = 5.0
UNLINKED_WAIT_SECONDS = 30.0
"""While a route has no owner, no new address can arrive. This outlasts a fail-over."""
MAX_WAITING = 1024
_LOG_SECONDS = 10.0

caller_address = functools.lru_cache(maxsize=4096)(pack)


@dataclass(slots=True)
class _Copy:
    ranges: Sequence[Range]
    addresses: set[Address]
    is_followed: bool = True
    """A replica sends its changes, and will not send it again for a new route."""


class SourceTable:
    """This activator's copies of the replicas' source sets. They outlast the link."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}

    def admits(self, route: Route, port_name: str, address: Address) -> bool:
        for isolation in route.ingress.get(port_name, ()):
            copy = self._copies.get(isolation.sources)
            is_member = copy is not None and (address in copy.addresses or contains(copy.ranges, address))
            if not (is_member or address in isolation.exempt):
                return False
        return True

    def apply(self, message: SetSources | ChangeSources) -> None:
        if isinstance(message, SetSources):
            self._copies[message.key] = _Copy(message.ranges, set(message.addresses))
        elif copy := self._copies.get(message.key):
            copy.addresses.update(message.added)
            copy.addresses.difference_update(message.removed)

    def unfollow(self, keys: Collection[str]) -> None:
        for key, copy in self._copies.items():
            copy.is_followed &= key not in keys

    def prune(self, routes: Iterable[Route]) -> None:
        if not all(copy.is_followed for copy in self._copies.values()):
            used = {key for route in routes for key in route.source_keys}
            self._copies = {key: copy for key, copy in self._copies.items() if copy.is_followed or key in used}


class ListeningPort(Protocol):
    """The port of a route at which a caller has arrived."""

    throttler: Throttler

    def admits(self, address: Address) -> bool: ...

    def new_protocol(self) -> asyncio.Protocol: ...


@dataclass(slots=True, eq=False)
class _Waiting:
    connection: socket.socket
    port: ListeningPort
    since: float


@dataclass(slots=True)
class _Refusals:
    logged_at: float = -_LOG_SECONDS
    count: int = 0
    """The refusals since the last line was logged."""
    caller: Address = b""


class AdmissionFilter:
    """Passes admitted connections to their protocols, and keeps the others waiting, unread, until it refuses them."""

    def __init__(self, most_waiting: int = MAX_WAITING) -> None:
        self.sources = SourceTable()
        self._most_waiting = most_waiting
        self._waiting: dict[Address, list[_Waiting]] = {}
        self._count = 0
        self._resuming: set[asyncio.Task[None]] = set()
        self._refusals: dict[str, _Refusals] = {}

    @property
    def pending(self) -> int:
        """The connections that no route has yet."""
        return self._count + len(self._resuming)

    def check(self, port: ListeningPort) -> asyncio.Protocol:
        """The protocol for a new connection. Its address is not known until it is made."""
        return _Arrival(functools.partial(self._arrived, port))

    def _arrived(self, port: ListeningPort, transport: asyncio.Transport) -> None:
        peer = transport.get_extra_info("peername")
        if peer and port.admits(caller_address(peer[0])):
            transport.set_protocol(protocol := port.new_protocol())
            protocol.connection_made(transport)
            return
        # uvloop starts to read a new transport even if it is paused, so only a bare socket can stay unread.
        with contextlib.suppress(OSError):
            if peer:
                self._wait(
                    caller_address(peer[0]), _Waiting(transport.get_extra_info("socket").dup(), port, monotonic())
                )
        transport.abort()

    def _wait(self, address: Address, waiting: _Waiting) -> None:
        self._waiting.setdefault(address, []).append(waiting)
        self._count += 1
        if self._count > self._most_waiting:
            # The caller that has the most places gives one up, so that its flood cannot keep a new pod out.
            busiest = max(self._waiting, key=lambda each: len(self._waiting[each]))
            self._refuse(busiest, self._waiting[busiest][0], waiting.since)

    def reconsider(self, addresses: Iterable[Address] | None = None) -> None:
        """Let in those that are admitted by now. Without `addresses`, every waiting caller is looked at."""
        for address in list(self._waiting) if addresses is None else self._waiting.keys() & addresses:
            for waiting in [each for each in self._waiting[address] if each.port.admits(address)]:
                self._remove(address, waiting)
                self._resuming.add(task := asyncio.create_task(_resume(waiting)))
                task.add_done_callback(self._resuming.discard)

    def dismiss_excluded(self, throttler: Throttler, route: Route) -> None:
        """A connection to an activator outlasts the pods, so one that stayed open could wake the target for ever."""
        names = {port.listen: port.name for port in route.ports}
        for connection in list(throttler.connections) if route.ingress else ():
            peer, local = map(connection.transport.get_extra_info, ("peername", "sockname"))
            if (
                peer
                and local
                and local[1] in names
                and not self.sources.admits(route, names[local[1]], caller_address(peer[0]))
            ):
                connection.dismiss()

    def tick(self, now: float, *, linked_since: float | None) -> None:
        """A new owner gets the whole of WAIT_SECONDS in which to send what it knows."""
        for address, queue in list(self._waiting.items()):
            for waiting in list(queue):
                is_decided = linked_since is not None and now - max(waiting.since, linked_since) >= WAIT_SECONDS
                if is_decided or now - waiting.since >= UNLINKED_WAIT_SECONDS:
                    self._refuse(address, waiting, now)
        for name in list(self._refusals):
            self._log(name, now)

    def _remove(self, address: Address, waiting: _Waiting) -> None:
        self._count -= 1
        self._waiting[address].remove(waiting)
        if not self._waiting[address]:
            del self._waiting[address]

    def _refuse(self, address: Address, waiting: _Waiting, now: float) -> None:
        self._remove(address, waiting)
        sockets.reset_on_close(waiting.connection)
        waiting.connection.close()
        throttler = waiting.port.throttler
        throttler.stats.outcomes["not_admitted"] += 1
        refusals = self._refusals.setdefault(throttler.route.name, _Refusals())
        refusals.count, refusals.caller = refusals.count + 1, address
        self._log(throttler.route.name, now)

    def _log(self, route_name: str, now: float) -> None:
        refusals = self._refusals[route_name]
        if now - refusals.logged_at < _LOG_SECONDS:
            return
        if not refusals.count:
            del self._refusals[route_name]
            return
        (namespace, _, name), count, caller = route_name.rpartition("/"), refusals.count, str(unpack(refusals.caller))
        fields = {"event": "not_admitted", "namespace": namespace, "name": name, "count": count, "caller": caller}
        subject = f"{count} connections, the last from {caller}," if count > 1 else f"a connection from {caller}"
        log.warning(
            "%s: refused %s that its NetworkPolicies do not admit", route_name, subject, extra={"fields": fields}
        )
        refusals.logged_at, refusals.count = now, 0


class _Arrival(asyncio.Protocol):
    def __init__(self, arrived: Callable[[asyncio.Transport], None]) -> None:
        self._arrived = arrived

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._arrived(cast(asyncio.Transport, transport))


async def _resume(waiting: _Waiting) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(waiting.port.new_protocol, waiting.connection)
    except OSError:
        waiting.connection.close()
