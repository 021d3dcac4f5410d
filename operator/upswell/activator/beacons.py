"""Where beacons call. The source of a call that knows a pod's secret is that pod's address, if the owner agrees."""

import asyncio
import hmac
import logging
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from upswell.activator.backends import Backend
from upswell.activator.reporter import ReportedRoute, Reporter
from upswell.activator.streams import Stream
from upswell.link.beacon import ACCEPTED, MAX_SECRET_BYTES
from upswell.link.messages import BeaconCall, BeaconVerdict
from upswell.network.addresses import Address, pack, unpack

log = logging.getLogger(__name__)

_CALL_SECONDS = 1.0
_MAX_CALLS = 128
_MAX_CALLERS_PER_POD = 8


class BeaconCalls:
    """Asks the owner about each caller that knows a pod's secret, and uses its address only once the owner agrees."""

    def __init__(self, routes: Mapping[str, ReportedRoute], reporter: Reporter) -> None:
        self._routes, self._reporter = routes, reporter
        self._asked = WeakKeyDictionary[Backend, set[Address]]()

    def hear(self, secret: bytes, address: Address) -> bool:
        """Whether the caller can stop calling. That tells it nothing of the verdict."""
        for route_id, route in self._routes.items():
            for backend in route.throttler.backends.values():
                if backend.pod.beacon and hmac.compare_digest(backend.pod.beacon.encode(), secret):
                    asked = self._asked.setdefault(backend, set())
                    is_new = address not in asked and len(asked) < _MAX_CALLERS_PER_POD
                    if is_new and self._reporter.ask(BeaconCall(route_id, backend.pod.uid, address)):
                        asked.add(address)
                    return address in asked
        return False

    def judged(self, verdict: BeaconVerdict) -> None:
        route, address = self._routes.get(verdict.call.route_id), str(unpack(verdict.call.address))
        backend = route.throttler.backends.get(verdict.call.uid) if route else None
        if not (route and backend and backend.pod.beacon):
            return
        if verdict.problem:
            log.warning("%s: refused a beacon from %s: %s", route.throttler.route.name, address, verdict.problem)
        else:
            route.throttler.accept_beacon(backend.pod.beacon.encode(), address)


class BeaconServer:
    """Accepts beacons' calls, within limits on their number and length, and passes each secret and source to `hear`."""

    def __init__(self, hear: Callable[[bytes, Address], bool]) -> None:
        self.hear = hear
        self.calls: dict[_Call, asyncio.TimerHandle] = {}

    def accept(self) -> asyncio.Protocol:
        return _Call(self)


class _Call(Stream):
    def __init__(self, beacons: BeaconServer) -> None:
        super().__init__()
        self._beacons = beacons
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        calls = self._beacons.calls
        if len(calls) >= _MAX_CALLS:
            next(iter(calls)).hang_up()
        calls[self] = asyncio.get_running_loop().call_later(_CALL_SECONDS, self.hang_up)

    def data_received(self, data: bytes) -> None:
        self._received += data[: MAX_SECRET_BYTES + 1]
        secret, whole, _ = self._received.partition(b"\n")
        peer = self.transport.get_extra_info("peername")
        if whole and peer and self._beacons.hear(secret, pack(peer[0])):
            self.write(ACCEPTED)
        if whole or len(secret) > MAX_SECRET_BYTES:
            self.hang_up()

    def connection_lost(self, error: Exception | None) -> None:
        self.hang_up()

    def hang_up(self) -> None:
        if timer := self._beacons.calls.pop(self, None):
            timer.cancel()
        self.transport.close()
