"""The activator's links to the operator's replicas. Losing one changes nothing about the routes."""

import asyncio
import contextlib
import logging
import random
import ssl
from time import monotonic

from upswell.activator.options import Options
from upswell.activator.owners import Link, Owners
from upswell.activator.routes import RouteTable
from upswell.http.sockets import cause
from upswell.link import messages
from upswell.link.channel import DOWN, Channel, LinkError
from upswell.link.messages import Down, ReplicaAddress

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 2.0
_RETRY_SECONDS = 0.1
"""The pause between tries is short: behind a ClusterIP, a try may land on a replica that does not listen."""
_LONGEST_RETRY_SECONDS = 2.0
"""After a replica itself has turned us away, the pause doubles up to this."""
_WARNING_SECONDS = 30.0
_SWEEP_SECONDS = 1.0


class LinkClient:
    """Finds any one replica at the `--operator` addresses, learns of the others from it, and keeps a link to each."""

    def __init__(self, options: Options, table: RouteTable) -> None:
        self._options = options
        self._table, self._owners = table, Owners(table)
        self._context: tuple[str, ssl.SSLContext] | None = None
        self._dials: dict[tuple[str, int], asyncio.Task[Channel[Down]]] = {}
        self._called: set[ReplicaAddress] = set()
        self._unlinked = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    @property
    def is_linked_to_all(self) -> bool:
        return bool(self._owners.links) and not self._missing_peers()

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._keep_one_link())
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                self._owners.sweep(monotonic())
                self._call_missing_peers()

    async def _keep_one_link(self) -> None:
        warned_at, failing_since = -_WARNING_SECONDS, monotonic()
        problems: dict[tuple[str, int], str] = {}
        pause = _RETRY_SECONDS
        while True:
            link, turned_away = await self._find_any(problems)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS) if turned_away else _RETRY_SECONDS
            if link:
                await self._run_session(link)
                while self._owners.links:
                    self._unlinked.clear()
                    await self._unlinked.wait()
                problems.clear()
                failing_since = monotonic()
            elif problems and monotonic() > max(warned_at + _WARNING_SECONDS, failing_since + 1):
                warned_at = monotonic()
                causes = "; ".join(f"{host}:{port}: {text}" for (host, port), text in problems.items())
                log.warning("no link to the operator yet: %s", causes)
            # A long outage is not a fail-over. Every node's activator is calling, so each slows down.
            backoff = min(5.0, 1 + (monotonic() - failing_since) / 15)
            await asyncio.sleep(max(pause, _RETRY_SECONDS * backoff) * random.uniform(0.5, 1.5))

    async def _find_any(self, problems: dict[tuple[str, int], str]) -> tuple[Link | None, bool]:
        """Try each address in turn, and return the first link, and whether a replica turned us away.

        An attempt that hangs, as a name may without DNS, goes on in the background and delays no other.
        """
        turned_away = False
        for address in self._options.operators:
            if address not in self._dials:
                self._dials[address] = asyncio.create_task(self._dial(*address))
                await asyncio.wait([self._dials[address]], timeout=_RETRY_SECONDS)
            if not self._dials[address].done():
                continue
            try:
                link = await self._authenticate(self._dials.pop(address).result())
            except (OSError, LinkError, UnicodeError) as error:
                problems[address] = _describe(error)
                turned_away |= isinstance(error, LinkError | ConnectionResetError | ssl.SSLError)
            else:
                while self._dials:
                    _discard(self._dials.popitem()[1])
                return link, False
        return None, turned_away

    def _missing_peers(self) -> set[ReplicaAddress]:
        linked = {link.identity for link in self._owners.links}
        return {peer for link in self._owners.links for peer in link.peers if peer.identity not in linked}

    def _call_missing_peers(self) -> None:
        for peer in self._missing_peers() - self._called:
            self._called.add(peer)
            self._tasks.create_task(self._call(peer))

    async def _call(self, peer: ReplicaAddress) -> None:
        """One that has crashed is listed until its Lease has run out, and that is no cause for a warning."""
        pause, warn_at = _RETRY_SECONDS, monotonic() + _WARNING_SECONDS
        while peer in self._missing_peers():
            try:
                await self._run_session(await self._authenticate(await self._dial(peer.host, peer.port)))
                warn_at = monotonic() + _WARNING_SECONDS
            except (OSError, LinkError, UnicodeError) as error:
                if monotonic() > warn_at:
                    warn_at, problem = monotonic() + _WARNING_SECONDS, _describe(error)
                    log.warning("no link to the operator's replica at %s:%d yet: %s", peer.host, peer.port, problem)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(1.5 * pause, _LONGEST_RETRY_SECONDS)
        self._called.discard(peer)

    async def _dial(self, host: str, port: int) -> Channel[Down]:
        context = self._tls()
        async with asyncio.timeout(_CONNECT_SECONDS):
            streams = await asyncio.open_connection(host, port, ssl=context, server_hostname=messages.SERVER_NAME)
        return Channel(*streams, DOWN)

    async def _authenticate(self, channel: Channel[Down]) -> Link:
        try:
            token = self._options.token_file.read_text().strip()
            channel.send(messages.Hello(messages.VERSION, token, follows_shards=True))
            reply = await channel.receive()
            if not isinstance(reply, messages.Welcome):
                raise LinkError(f"refused: {reply.reason if isinstance(reply, messages.Refused) else 'no welcome'}")
        except BaseException:
            channel.abort()
            raise
        return Link(channel, reply.identity)

    def _tls(self) -> ssl.SSLContext:
        authority = self._options.ca_file.read_text()
        if self._context is None or self._context[0] != authority:
            self._context = authority, client_context(authority)
        return self._context[1]

    async def _run_session(self, link: Link) -> None:
        if any(it.identity == link.identity for it in self._owners.links):
            link.channel.abort()
            return
        name = f"the operator {link.identity}".rstrip()
        log.info("linked to %s", name)
        self._owners.attach(link)
        try:
            while True:
                self._owners.apply(link, message := await link.channel.receive())
                if isinstance(message, messages.Peers):
                    self._call_missing_peers()
        except LinkError as error:
            if self._table.reporter.connected:
                log.warning("lost the link to %s: %s; the routes stay as they are", name, error)
        finally:
            self._owners.detach(link)
            link.channel.abort()
            self._unlinked.set()


def client_context(authority: str) -> ssl.SSLContext:
    """Trusts `authority` alone, and none of the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_verify_locations(cadata=authority)
    except (ssl.SSLError, ValueError, TypeError):
        raise LinkError("--ca-file holds no PEM certificate") from None
    return context


def _describe(error: Exception) -> str:
    return cause(error) if isinstance(error, OSError) else str(error)


def _discard(dial: asyncio.Task[Channel[Down]]) -> None:
    if not dial.cancel():
        with contextlib.suppress(OSError, LinkError, UnicodeError):
            dial.result().abort()
