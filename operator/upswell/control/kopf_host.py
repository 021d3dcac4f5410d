"""Running kopf inside the operator, under settings with which it writes nothing.

This is the only module that uses kopf's private names: two classes, and the names of its watching tasks.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Collection
from typing import Any, cast

import kopf
from kopf._cogs.structs.credentials import Vault
from kopf._core.reactor.inventory import ResourceMemories, ResourceMemory

from upswell.api.autoscaler import GROUP
from upswell.control.kopf_connection import KopfProgress, connect
from upswell.kube.client import Json
from upswell.kube.credentials import Credentials
from upswell.kube.informer import WATCH_SECONDS
from upswell.kube.resources import Resource

log = logging.getLogger(__name__)

_RESTART_PAUSE = 1.0
_WATCHER = "watcher for "
"""How kopf's names for those tasks begin."""
_IDENTITY: Any = "upswell"
"""kopf would make one from the user's name, and a container's user has none."""


class _NoDiffBase(kopf.DiffBaseStorage):
    """kopf would copy every body twice, to find changes for handlers of a kind that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


class _NoMemories(ResourceMemories):
    """kopf would keep a record of each object, and for ever if it misses the deletion. Our handlers need none."""

    async def recall(self, raw_body: kopf.RawBody, **options: Any) -> ResourceMemory:
        options["ephemeral"] = True
        memory = await super().recall(raw_body, **options)
        # kopf leaves each event's whole object in a cycle, and in a worker that idles for seconds. After a list or a
        # stalled watch that is hundreds at once, and Python rarely gives back the memory of such a pile. The record
        # ends when the event has been handled, so the object is emptied then.
        weakref.finalize(memory, cast(Json, raw_body).clear)
        return memory


def _new_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.peering.standalone = True
    settings.posting.enabled = False
    settings.scanning.disabled = True
    # kopf strips its finalizer's name from all that it watches, so the default would strip other operators'.
    settings.persistence.finalizer = f"{GROUP}/never-added"
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.process.ultimate_exiting_timeout = None
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 5
    settings.watching.connect_timeout = 5
    settings.watching.chunk_size = 500
    settings.networking.request_timeout = 30
    settings.networking.connect_timeout = 5
    settings.networking.error_backoffs = (0.5, 1, 2, 2, 2)
    settings.queueing.exit_timeout = 0.2
    return settings


class KopfHost:
    """One kopf inside our process. Handlers for `resources` go on its `registry`, and no other kopf may watch those."""

    def __init__(self, credentials: Credentials, resources: tuple[Resource, ...], namespaces: tuple[str, ...]) -> None:
        self.registry, self.settings = kopf.OperatorRegistry(), _new_settings()
        self.progress = progress = KopfProgress(resources, namespaces, now=time.monotonic())
        self._resources, self._namespaces = resources, namespaces

        async def log_in(**_: Any) -> kopf.AiohttpSession:
            try:
                return await connect(credentials, progress)
            except Exception as error:  # kopf tries again, whatever it is.
                progress.failed(f"cannot log in: {error}", now=time.monotonic())
                raise

        kopf.on.login(registry=self.registry, backoff=_RESTART_PAUSE)(log_in)

    def problem(self) -> str | None:
        return self.progress.problem(now=time.monotonic())

    async def run(self, reclaim_signals: Callable[[], None], *, before_restart: Callable[[], Awaitable[None]]) -> None:
        """kopf gives up on a lasting API fault. It is started again here, and the windows outlive that."""
        while True:
            await self._run_once(reclaim_signals)
            await asyncio.sleep(_RESTART_PAUSE)
            await before_restart()

    async def _run_once(self, reclaim_signals: Callable[[], None]) -> None:
        """kopf.operator() would cancel every task in the process on its way out, so we hold its tasks ourselves.

        Its errors end with this call, because their tracebacks hold all that this kopf had.
        """
        vault = Vault()
        tasks = await kopf.spawn_tasks(
            registry=self.registry,
            settings=self.settings,
            vault=vault,
            memories=_NoMemories(),
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
            identity=_IDENTITY,
        )
        reclaim_signals()
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            results = await _end(tasks)
            await _end(_watchers_of(self._resources))
            await vault.close()  # It has the connections, and kopf skips this when it is cancelled.
        errors = [repr(it) for it in results if isinstance(it, Exception)]
        log.debug("kopf stopped and will start again: %s", errors)
        self.progress.failed(f"it stopped with {', '.join(errors) or 'no error'}", now=time.monotonic())


def report_lost_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Two kinds of error need no traceback, because whoever used the connection names its fault in a line."""
    task, transport = context.get("future"), context.get("transport")
    if isinstance(task, asyncio.Task) and task.get_name().startswith(_WATCHER):
        # Of watchers that fail together, kopf looks at one.
        log.debug("kopf's %s stopped: %s", task.get_name(), repr(context.get("exception")))
    elif str(context.get("message")).endswith("on SSL protocol") and transport and transport.is_closing():
        # uvloop may go on with a TLS read that was queued when its connection timed out, as many do after a freeze.
        log.debug("a closed TLS connection was still being read: %s", repr(context.get("exception")))
    else:
        loop.default_exception_handler(context)


def _watchers_of(resources: tuple[Resource, ...]) -> list[asyncio.Task[Any]]:
    """When one of kopf's watchers fails, it leaves the others running, and only their names lead to them."""
    versions = ((it.plural, it.api_version.rpartition("/")[2], it.group) for it in resources)
    names = tuple(f"{_WATCHER}{'.'.join(filter(None, parts))}@" for parts in versions)
    return [task for task in asyncio.all_tasks() if task.get_name().startswith(names)]


async def _end(tasks: Collection[asyncio.Task[Any]]) -> list[Any]:
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)
