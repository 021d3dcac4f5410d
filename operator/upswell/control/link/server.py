"""The link's listening socket, and the bounds on what a caller can cost before it is authenticated."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from upswell.control.link.replica import Replica
from upswell.control.link.trust import Activator, Authenticator, NotYetError, UntrustedError
from upswell.http.sockets import listening_socket
from upswell.kube.client import KubeError
from upswell.link.channel import UP, Channel, LinkError
from upswell.link.messages import VERSION, Hello, Refused, Up, Welcome

log = logging.getLogger(__name__)

MAX_ANONYMOUS = 256
"""Callers that have yet to present a token."""
MAX_AWAITING_REVIEW = 512
MAX_UNAUTHENTICATED_PER_ADDRESS = 16
HELLO_SECONDS = 5.0
_MAX_HELLO_BYTES = 16 * 1024
_MAX_ACCEPTS_PER_SECOND = 500
_CONCURRENT_REVIEWS = 16
_REFUSAL_SECONDS = 1.0
_LOG_SECONDS = 10.0

Handler = Callable[[Activator, Channel[Up], bool], Awaitable[None]]
"""Its last argument is whether the activator follows shards."""


class LinkServer:
    """Accepts TLS connections, authenticates them, and passes each activator's channel to the handler."""

    def __init__(self, authenticator: Authenticator, certificates: Path, handler: Handler, replica: Replica) -> None:
        self._replica = replica
        self._authenticator = authenticator
        self._files = certificates / "tls.crt", certificates / "tls.key"
        self._handler = handler
        self._loaded: tuple[list[bytes], ssl.SSLContext] | None = None
        self._anonymous: dict[asyncio.Task[None], None] = {}
        self._unauthenticated: dict[asyncio.Task[None], str] = {}
        """The address of each caller until it is admitted or gone."""
        self._awaiting_review = 0
        self._reviews = asyncio.Semaphore(_CONCURRENT_REVIEWS)
        self._logged_at: dict[str, float] = {}

    async def serve(self, host: str, port: int) -> None:
        """Raises OSError if the port or the certificate cannot be used."""
        self._context()
        with listening_socket(host, port) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted connections inherit it.
            async with asyncio.TaskGroup() as callers:
                while True:
                    try:
                        connection, (address, *_) = await asyncio.get_running_loop().sock_accept(listener)
                    except OSError as error:
                        self._warn("accept", "the link cannot accept a connection: %s", error)
                        await asyncio.sleep(0.1)
                        continue
                    if list(self._unauthenticated.values()).count(address) >= MAX_UNAUTHENTICATED_PER_ADDRESS:
                        connection.close()
                        await asyncio.sleep(0)
                        continue
                    if len(self._anonymous) >= MAX_ANONYMOUS:
                        # An activator needs only a moment, so the oldest is the least likely to be one.
                        oldest = next(iter(self._anonymous))
                        del self._anonymous[oldest]
                        oldest.cancel()
                    task = callers.create_task(self._handle(connection, address))
                    self._anonymous[task], self._unauthenticated[task] = None, address
                    task.add_done_callback(self._forget)
                    await asyncio.sleep(1 / _MAX_ACCEPTS_PER_SECOND)

    async def _handle(self, connection: socket.socket, address: str) -> None:
        task, channel = asyncio.current_task(), None
        assert task is not None
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                channel = await self._handshake(connection)
                hello = await channel.receive(_MAX_HELLO_BYTES)
            self._anonymous.pop(task, None)
            if activator := await self._admit(channel, hello, address):
                self._forget(task)
                channel.send(Welcome(self._replica.identity))
                await self._handler(activator, channel, isinstance(hello, Hello) and hello.follows_shards)
        except (OSError, LinkError) as error:
            log.debug("a link from %s ended early: %s", address, error)
        except Exception:
            log.exception("the link from %s failed", address)
        finally:
            if channel:
                channel.abort()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._anonymous.pop(task, None)
        self._unauthenticated.pop(task, None)

    async def _handshake(self, connection: socket.socket) -> Channel[Up]:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        # The protocol that uvloop returns is its own TLS layer, not ours.
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, connection, ssl=self._context())
        return Channel(reader, asyncio.StreamWriter(transport, protocol, reader, loop), UP)

    async def _admit(self, channel: Channel[Up], hello: Up, address: str) -> Activator | None:
        try:
            if not isinstance(hello, Hello) or hello.version != VERSION:
                raise UntrustedError(f"the operator speaks version {VERSION} of the link")
            if not (hello.follows_shards or self._replica.leads):
                raise NotYetError("this replica is not the leader")
            return await self._review(hello.token)
        except NotYetError as error:
            channel.send(Refused(str(error)))
        except KubeError as error:
            self._warn("review", "cannot check an activator's token: %s", error)
            channel.send(Refused("the operator cannot check tokens; see its log"))
        except UntrustedError as error:
            self._warn("refusal", "refused a link from %s: %s", address, error)
            channel.send(Refused(str(error)))
            # It keeps one of its address's places meanwhile, which limits the reviews that one caller can cause.
            await asyncio.sleep(_REFUSAL_SECONDS)
        await channel.finish()
        return None

    async def _review(self, token: str) -> Activator:
        """Callers keep their places in the queue, or the activators that find a new replica would evict each other."""
        if self._awaiting_review >= MAX_AWAITING_REVIEW:
            raise NotYetError("the operator is busy admitting other activators")
        self._awaiting_review += 1
        try:
            async with self._reviews:
                return await self._authenticator.identify(token)
        finally:
            self._awaiting_review -= 1

    def _context(self) -> ssl.SSLContext:
        """Reload the certificate when it changes. While its files are being replaced, the last good pair serves."""
        try:
            contents = [file.read_bytes() for file in self._files]
            if self._loaded is None or self._loaded[0] != contents:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.load_cert_chain(*self._files)
                self._loaded = contents, context
        except OSError as error:
            problem = f"cannot load tls.crt and tls.key from {self._files[0].parent}: {error.strerror or error}"
            if self._loaded is None:
                raise OSError(problem) from error
            self._warn("certificate", "%s", problem)
        return self._loaded[1]

    def _warn(self, kind: str, message: str, *arguments: object) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(kind, -_LOG_SECONDS) >= _LOG_SECONDS:
            self._logged_at[kind] = now
            log.warning(message, *arguments)
