"""Kubernetes Events, sent in the background so that they never delay a decision."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass
from typing import NamedTuple

from upswell.api.clock import timestamp
from upswell.kube.client import FencedError, Json, KubeClient, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.resources import EVENTS

log = logging.getLogger(__name__)

_MOST_WAITING = 2000
_REMEMBERED_SECONDS = 60
_PER_SECOND = 50
_AT_ONCE = 10
_LONGEST_MESSAGE = 1024


class Subject(NamedTuple):
    """The object that an Event is about."""

    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str


class _Event(NamedTuple):
    subject: Subject
    type: str
    reason: str
    message: str


@dataclass(slots=True)
class _Sent:
    name: str
    count: int
    forgetting: asyncio.TimerHandle


class EventRecorder:
    """Sends Events.

    An Event that soon repeats raises the count of the first. Past the limits above, Events are dropped.
    """

    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._waiting: asyncio.Queue[_Event] = asyncio.Queue(_MOST_WAITING)
        self._sent: dict[_Event, _Sent] = {}
        self._failing = False

    def record(self, subject: Subject, reason: str, message: str, *, warning: bool = False) -> None:
        if not self._waiting.full():
            kind = "Warning" if warning else "Normal"
            self._waiting.put_nowait(_Event(subject, kind, reason, message[:_LONGEST_MESSAGE]))

    async def run(self) -> None:
        """Several at once, or a busy operator would send only one for each round trip. An object's stay in order."""
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < _AT_ONCE and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            subjects = dict.fromkeys(event.subject for event in batch)
            sends = (self._send_in_order([it for it in batch if it.subject == subject]) for subject in subjects)
            await asyncio.gather(asyncio.sleep(len(batch) / _PER_SECOND), *sends)

    async def _send_in_order(self, events: list[_Event]) -> None:
        for event in events:
            try:
                await self._send(event)
                self._failing = False
            except FencedError:
                continue
            except KubeError as error:
                if not self._failing and "being terminated" not in str(error):
                    log.warning("cannot record Events: %s", error)
                    self._failing = True

    async def _send(self, event: _Event) -> None:
        now, namespace = timestamp(time.time()), event.subject.namespace
        if sent := self._sent.get(event):
            sent = self._remember(event, sent.name, sent.count + 1)
            with ignoring(404):  # The first one has expired.
                await self._client.patch(EVENTS.path(namespace, sent.name), {"count": sent.count, "lastTimestamp": now})
                return
        name = f"{event.subject.name[:200].rstrip('.-')}.{secrets.token_hex(8)}"
        await self._client.create(EVENTS.path(namespace), _body(event, name, now))
        self._remember(event, name, 1)

    def _remember(self, event: _Event, name: str, count: int) -> _Sent:
        """Not for long: most Events never repeat, and many outlive their object."""
        if earlier := self._sent.get(event):
            earlier.forgetting.cancel()
        forgetting = asyncio.get_running_loop().call_later(_REMEMBERED_SECONDS, self._sent.pop, event)
        sent = self._sent[event] = _Sent(name, count, forgetting)
        return sent


def _body(event: _Event, name: str, now: str) -> Json:
    return {
        "metadata": {"name": name},
        "involvedObject": dict(zip(("apiVersion", "kind", "namespace", "name", "uid"), event.subject, strict=True)),
        "type": event.type,
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "upswell"},
        "reportingComponent": "upswell",
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
