"""The activator process: its parts, its health, and how it drains."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from upswell.activator import sockets
from upswell.activator.beacons import BeaconServer
from upswell.activator.link_client import LinkClient, client_context
from upswell.activator.metrics import REGISTRY, RouteCollector
from upswell.activator.options import Options
from upswell.activator.routes import RouteTable
from upswell.http.sockets import cause, raise_file_limit
from upswell.link.channel import LinkError
from upswell.runtime.garbage import keep_collecting_all

log = logging.getLogger(__name__)

_SPARE_FILES = 256
_MAX_FILES = 40_000
"""Each socket costs about 6 kB that no other budget counts."""
_FORWARDING_HEADERS = "Forwarded", "X-Forwarded-For", "X-Forwarded-Host"


class StartError(Exception):
    """The activator cannot run. Its text names the cause."""


async def run_activator(options: Options) -> None:
    """Runs until it has drained after SIGTERM or SIGINT. A second signal ends it at once."""
    _check_files(options)
    files = min(raise_file_limit(), _MAX_FILES)
    table = RouteTable(
        options.host, linger_seconds=options.linger_seconds, sockets=files - min(_SPARE_FILES, files // 4)
    )
    links = LinkClient(options, table)
    REGISTRY.register(RouteCollector(table.throttlers, lambda: links.is_linked_to_all))
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    _listen(options.host, 0, "--host").close()
    async with contextlib.AsyncExitStack() as stack:
        if options.listen:
            await stack.enter_async_context(_serving_health(table, _listen(*options.listen, "--listen")))
        if options.beacon_port:
            listener = _listen(options.host, options.beacon_port, "--beacon-port")
            stack.callback((await sockets.serve(listener, BeaconServer(table.beacon_calls.hear).accept)).close)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part()) for part in (table.run, links.run, keep_collecting_all)]
            await signals.get()
            endings = [group.create_task(_drain(table, options)), group.create_task(signals.get())]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks + endings:
                task.cancel()
    log.info("stopped")


async def _drain(table: RouteTable, options: Options) -> None:
    log.info("draining: accepting for %g s more, then finishing what is held and running", options.drain_seconds)
    table.drain(accepting=True)
    table.reporter.report()
    if table.entries:
        await asyncio.sleep(options.drain_seconds)
    table.drain(accepting=False)
    while True:
        await asyncio.sleep(0.05)
        if not table.connections():
            break
    await table.reporter.say_goodbye()


def _check_files(options: Options) -> None:
    try:
        options.token_file.read_text()
        client_context(options.ca_file.read_text())
    except OSError as error:
        raise StartError(f"cannot read {error.filename}: {error.strerror}") from error
    except UnicodeError as error:
        raise StartError("--token-file and --ca-file must hold text") from error
    except LinkError as error:
        raise StartError(str(error)) from error


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return sockets.listen(host, port)
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {cause(error)}; change {flag}") from error


@web.middleware
async def _refuse_forwarded(request: web.Request, handler: Handler) -> web.StreamResponse:
    """We are an endpoint of users' Services, and some Ingress controllers call an endpoint at any `targetPort`."""
    if any(name in request.headers for name in _FORWARDING_HEADERS):
        return web.Response(status=421, text="this port answers no request that came through a proxy\n")
    return await handler(request)


@contextlib.asynccontextmanager
async def _serving_health(table: RouteTable, listener: socket.socket) -> AsyncIterator[None]:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        if table.reporter.draining:
            return web.Response(status=503, text="draining\n")
        if not table.synced:
            return web.Response(status=503, text="waiting for the operator's routes\n")
        return web.Response(text="ok\n")

    async def metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(REGISTRY), headers={"Content-Type": content_type})

    application = web.Application(middlewares=[_refuse_forwarded])
    application.add_routes([web.get("/metrics", metrics), web.get("/healthz", alive), web.get("/readyz", ready)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
