"""The listening sockets: one for each port of each route."""

import asyncio

from upswell.activator import sockets
from upswell.activator.admission import AdmissionFilter
from upswell.activator.backends import PortQueue
from upswell.activator.detection import protocol_for
from upswell.activator.throttler import Throttler
from upswell.network.addresses import Address


class Listener:
    """Accepts connections on one port of a route. It listens as soon as it is made, or raises OSError."""

    def __init__(
        self, host: str, port: int, throttler: Throttler, queue: PortQueue, admission: AdmissionFilter
    ) -> None:
        self.throttler = throttler
        self.queue = queue
        self._admission = admission
        self._is_open = True
        self._opening = asyncio.create_task(sockets.serve(sockets.listen(host, port), self._accept))

    def _accept(self) -> asyncio.Protocol:
        return (
            self._admission.check(self) if self.queue.port.name in self.throttler.route.ingress else self.new_protocol()
        )

    def admits(self, address: Address) -> bool:
        """A closed port admits nobody more, since its route may no longer say what its policies were."""
        return self._is_open and self._admission.sources.admits(self.throttler.route, self.queue.port.name, address)

    def new_protocol(self) -> asyncio.Protocol:
        return protocol_for(self.throttler, self.queue)

    def close(self) -> None:
        """Stop listening. Connections that were accepted stay open."""
        self._is_open = False
        if self._opening.done():
            self._opening.result().close()
        else:
            self._opening.add_done_callback(lambda _: self.close())
