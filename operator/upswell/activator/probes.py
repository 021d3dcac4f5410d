"""Asking pods directly: whether a new one is ready, whether one that refused is back, and whether any is reachable."""

import asyncio
import contextlib
import functools
import math
import random
import re
import ssl
from collections.abc import Callable, Coroutine
from time import monotonic
from urllib.parse import quote

from upswell.activator.backends import CONNECT_SECONDS, Backend, Endpoint
from upswell.activator.throttler import Throttler
from upswell.http.address import bracketed
from upswell.http.sockets import cause, tls_context
from upswell.link.messages import Port, Probe

_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.01, 0.1
"""The pause between probes while requests wait. It is short at first, and grows for a pod that is slow to start."""
_SLOW_PROBE_SECONDS = 1.0
_FAILURE_THRESHOLD = 3
_REACH_SECONDS = 15.0
_REACHED_FOR_SECONDS = 2 * _REACH_SECONDS
_PODS_TO_TRY = 3
_ASK_AGAIN_SECONDS = 300.0
_REFUSED_PAUSE_SECONDS = 5.0
_REPLY_SECONDS = 10.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
"""It ends with an empty SETTINGS frame. A server answers with its own, so no request is needed."""
_HTTP_REPLY = re.compile(rb"HTTP/|\x00..\x04", re.DOTALL)
"""A status line, or a SETTINGS frame."""

_AGENT = "kube-probe/upswell"
_PASSING = re.compile(rb"HTTP/1\.[01] [23]\d\d")
_FIELD = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+: [^\x00-\x08\x0a-\x1f\x7f]*")


class Prober:
    """Runs the checks that one route's pods need, each as a task."""

    def __init__(self, throttler: Throttler, changed: Callable[[], None]) -> None:
        self.problem: str | None = None
        self._throttler = throttler
        self._changed = changed
        self._reached_at: float | None = None
        self._ports = throttler.route.ports
        self._replied_at: dict[Port, float] = {}
        self._refusing: set[Port] = set()
        """The ports on which the pods took a connection, and then gave no HTTP reply."""
        self._is_reply_due = asyncio.Event()
        self._tasks: dict[object, asyncio.Task[None]] = {}

    def reached(self, now: float) -> bool:
        recent = self._reached_at is not None and now - self._reached_at < _REACHED_FOR_SECONDS
        return recent and self._ports == self._throttler.route.ports

    def sync(self) -> None:
        """Run the checks that the route now calls for, and no others."""
        throttler = self._throttler
        due: dict[object, Callable[[], Coroutine[None, None, None]]] = {}
        for backend in throttler.backends.values():
            address, probe = backend.address, backend.pod.probe
            if address and probe and not backend.was_ready and (throttler.held or backend.probed):
                due[backend, address] = functools.partial(self._watch_readiness, backend, address, probe)
        for queue in throttler.queues.values():
            for endpoint in queue.endpoints.values():
                if endpoint.refusing:
                    due[endpoint, bool(throttler.held)] = functools.partial(self._await_return, endpoint)
        if any(pod.ready for pod in throttler.route.pods):
            due[throttler.route.ports] = self._watch_reach
            if not self.problem and any(map(self._needs_reply, throttler.route.ports)):
                self._is_reply_due.set()
        for key in [key for key, task in self._tasks.items() if key not in due or task.done()]:
            self._tasks.pop(key).cancel()
        for key in due.keys() - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(due[key]())

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _watch_readiness(self, backend: Backend, address: str, probe: Probe) -> None:
        started, failures = monotonic(), 0
        while True:
            failures = 0 if await passes(address, probe) else failures + 1
            probed = not failures or (backend.probed and failures < _FAILURE_THRESHOLD)
            if probed != backend.probed:
                backend.probed = probed
                self._throttler.refresh()
            await asyncio.sleep(_SLOW_PROBE_SECONDS if probed else _pause(started))

    async def _await_return(self, endpoint: Endpoint) -> None:
        started = monotonic()
        while True:
            # Even the first try waits, or a pod that accepts and then resets would be called in a tight loop.
            await asyncio.sleep(_pause(started) if self._throttler.held else _SLOW_PROBE_SECONDS)
            if await _cannot_connect(endpoint.address, endpoint.port) is None:
                endpoint.refusing = False
                self._throttler.refresh()
                return

    async def _watch_reach(self) -> None:
        self._replied_at, self._refusing = {}, set()
        while True:
            ports = self._throttler.route.ports
            problems = await asyncio.gather(*map(self._cannot_reach, ports))
            self.problem = next(filter(None, problems), None)
            self._ports, self._reached_at = ports, None if self.problem else monotonic()
            self._changed()
            self._is_reply_due.clear()
            pause = _REFUSED_PAUSE_SECONDS if self._refusing else _SLOW_PROBE_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if self.problem else _REACH_SECONDS):
                    await self._is_reply_due.wait()

    def _needs_reply(self, port: Port) -> bool:
        """A pod may count our request, so the owner chooses moments at which that cannot keep it awake."""
        is_stale = monotonic() - self._replied_at.get(port, -math.inf) > _ASK_AGAIN_SECONDS
        return port in self._refusing or (is_stale and port.name in self._throttler.route.checked_ports)

    async def _cannot_reach(self, port: Port) -> str | None:
        pods, name = self._throttler.route.pods, port.name
        targets = [(pod.address, pod.ports[name]) for pod in pods if pod.ready and pod.address and name in pod.ports]
        problem: str | None = f"no ready pod has the port {name!r}"
        for target in random.sample(targets, min(len(targets), _PODS_TO_TRY)):
            problem = await _cannot_connect(*target)
            if problem is None and self._needs_reply(port):
                problem = await self._gets_no_reply(port, *target)
            if problem is None:
                break
        return problem

    async def _gets_no_reply(self, port: Port, address: str, number: int) -> str | None:
        has_replied = await gives_http_reply(address, number, port)
        if has_replied is False:
            self._refusing.add(port)
            return f"{bracketed(address)}:{number} gives no HTTP reply, so it demands mTLS or speaks another protocol"
        if has_replied and (queue := self._throttler.queues.get(port.name)):
            for endpoint in queue.endpoints.values():
                if endpoint.address == address:
                    endpoint.greets = False
        self._refusing.discard(port)
        self._replied_at[port] = monotonic()
        return None


def _pause(started: float) -> float:
    return min(_MAX_PAUSE_SECONDS, _MIN_PAUSE_SECONDS + (monotonic() - started) / 100)


async def _cannot_connect(address: str, port: int) -> str | None:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, address, port)
    except OSError as error:
        return f"cannot connect to {bracketed(address)}:{port}: {cause(error)}"
    transport.close()
    return None


async def gives_http_reply(address: str, number: int, port: Port) -> bool | None:
    """A mesh's sidecar takes every connection and judges it by its first bytes, so connecting proves too little.

    Any reply will do, even an error. TLS is tried too on a port where we would relay it. None means that no
    answer came in time. A sidecar refuses at once, so that is a busy server.
    """
    # `OPTIONS *` is HTTP's own ping, which many servers answer without calling the application.
    fields = f"Host: {bracketed(address)}:{number}\r\nUser-Agent: {_AGENT}\r\nConnection: close"
    greeting = _HTTP2_PREFACE if port.http2 else f"OPTIONS * HTTP/1.1\r\n{fields}\r\n\r\n".encode()
    for tls in (None, _tls_offering("h2" if port.http2 else "http/1.1")) if port.detect else (None,):
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                reader, writer = await asyncio.open_connection(address, number, ssl=tls)
                with contextlib.closing(writer):
                    writer.write(greeting)
                    if _HTTP_REPLY.match(await reader.readexactly(5)):
                        await reader.read(2**16)  # Closing on unread bytes would put a reset in the pod's log.
                        return True
        except TimeoutError:
            return None
        except (OSError, asyncio.IncompleteReadError):
            continue
    return False


@functools.cache
def _tls_offering(protocol: str) -> ssl.SSLContext:
    """Like the kubelet, we do not verify a pod's certificate. A gRPC server insists that we name the protocol."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([protocol])
    return context


async def passes(address: str, probe: Probe) -> bool:
    """Whether a pod passes its probe. The rules are the kubelet's, but a redirect passes without being followed."""
    with contextlib.suppress(OSError, asyncio.IncompleteReadError):
        async with asyncio.timeout(probe.timeout):
            tls = tls_context(verify=False) if probe.tls else None
            reader, writer = await asyncio.open_connection(address, probe.port, ssl=tls)
            with contextlib.closing(writer):
                if probe.path is None:
                    return True
                writer.write(probe_request(address, probe))
                status = await reader.readexactly(12)
                await reader.read(2**16)  # Closing on unread bytes would put a reset in the pod's log.
                return _PASSING.fullmatch(status) is not None
    return False


def probe_request(address: str, probe: Probe) -> bytes:
    path = quote("/" + (probe.path or "").removeprefix("/"), safe="/?&=%:@!$'()*+,;")
    given = {name.lower() for name, _ in probe.headers}
    usual = ("Host", f"{bracketed(address)}:{probe.port}"), ("User-Agent", _AGENT), ("Accept", "*/*")
    headers = [*(header for header in usual if header[0].lower() not in given), *probe.headers, ("Connection", "close")]
    lines = filter(_FIELD.fullmatch, map(": ".join, headers))
    return "\r\n".join([f"GET {path} HTTP/1.1", *lines, "", ""]).encode()
