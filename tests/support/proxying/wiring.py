"""A throttler, a client and a pod's connection wired together in memory, so a test decides where bytes are split."""

from time import monotonic

from upswell.activator import streams
from upswell.activator.budgets import Budget
from upswell.activator.http1.client import Http1Connection
from upswell.activator.http1.upstream import Upstream
from upswell.activator.throttler import Throttler
from upswell.link.messages import Port, Route, RoutedPod


class Wire:
    """Stands in for a transport, and for its socket."""

    def __init__(self, address="192.0.2.1"):
        self.address, self.buffered = address, 0
        self._written = b""
        self.closed = self.ended = self.paused = False

    @property
    def written(self):
        streams.flush()
        return self._written

    def write(self, data):
        assert not self.ended
        self._written += data

    def write_eof(self):
        self.ended = True

    def close(self):
        self.closed = True

    abort = close

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def get_write_buffer_size(self):
        return self.buffered

    def set_write_buffer_limits(self, _):
        pass

    def get_extra_info(self, name):
        return (self.address, 1) if name == "peername" else self

    def fileno(self):
        return -1

    def setsockopt(self, *_):
        pass

    def getsockopt(self, *_):
        return b"\x01"


class NullObserver:
    def changed(self, throttler):
        pass

    def woke(self, throttler, timeline):
        pass


def ready_pod(uid):
    return RoutedPod(uid, "192.0.2.1", {"web": 80}, ready=True)


def throttler_for(*pods, memory=None, files=None, **settings):
    route = Route("id", "default/chat", (Port("web", 1),), tuple(map(ready_pod, pods)), **settings)
    return Throttler(route, NullObserver(), memory=memory or Budget(2**30), sockets=files or Budget(2**20))


class WiredClient(Http1Connection):
    """Its new connections to pods open at once."""

    def connect(self, endpoint, stream):
        stream.connection_made(Wire())
        self.connected(stream)

    @property
    def pod(self):
        """The connection that has its request."""
        streams.flush()
        return self.upstream


def client_of(throttler, address="192.0.2.100"):
    client = WiredClient(throttler, throttler.queues["web"])
    client.connection_made(Wire(address))
    return client


def pooled_connection(throttler, pod="a"):
    endpoint = throttler.queues["web"].endpoints[pod]
    upstream = Upstream(endpoint)
    upstream.connection_made(Wire())
    upstream.replies, upstream.reply_kind = 1, (200, False)
    endpoint.pool.idle[upstream] = monotonic()
    return upstream


def wired(**settings):
    """A client, and the one connection that all its requests go to, as on a busy route whose pod has proved itself."""
    throttler = throttler_for("a", **settings)
    queue = throttler.queues["web"]
    pool = queue.endpoints["a"].pool
    queue.new_connections.spend = lambda _now: False
    pool.take_proven = lambda _now: pool.take()
    return client_of(throttler), pooled_connection(throttler)
