"""Listing and watching one kind, and keeping subscribers up to date whatever happens to the connection."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from upswell.kube.client import JSON, ApiError, Json, KubeClient, KubeError, Params
from upswell.kube.resources import Resource

log = logging.getLogger(__name__)

WATCH_SECONDS = 15
"""Each watch request ends this soon, so a silently stalled connection is noticed."""
_FIRST_WATCH_SECONDS = 1
"""The first watch after a failure is short: for a quiet kind, only its orderly end shows that our view is current."""
_GRACE_SECONDS = 5
_CATCH_UP_SECONDS = 1.0
_REPLAY_GAP = 0.2
_PAGE_SIZE = 500
_LONGEST_PAUSE = 5.0
_ABSENT_PAUSE = 20.0
_ROUTINE_THROTTLES = 4
"""This many 429s, over about 3 s, need no warning. The first watch of a new CRD gets them while a cache fills."""
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


class Identity(NamedTuple):
    """The namespace, name and UID that identify one object."""

    namespace: str
    """Empty for a cluster-scoped object."""
    name: str
    uid: str

    @classmethod
    def of(cls, body: Json) -> "Identity":
        metadata = body["metadata"]
        return cls(metadata.get("namespace", ""), metadata["name"], metadata["uid"])


OnUpdate = Callable[[Json], None]
OnDelete = Callable[[Identity], None]


class _WatchError(ApiError):
    """The API server accepted a watch, and then ended it with an error."""


class Informer:
    """Lists and watches one kind of object, and passes every change to its subscribers.

    Unlike client-go's informer, it stores only names and UIDs. Each subscriber keeps the fields that it needs.

    `on_update` gets each object that is added, changed or listed again, and must not alter it. If an object is replaced
    by one with the same name and a new UID, only an update arrives. `on_delete` gets each deletion, including those
    that only a new list reveals.
    """

    def __init__(
        self,
        client: KubeClient,
        resource: Resource,
        *,
        namespace: str | None = None,
        params: Params | None = None,
        metadata_only: bool = False,
        optional: bool = False,
    ) -> None:
        """An `optional` kind that the cluster does not serve counts as empty, and is looked for now and then."""
        self.resource = resource
        self.namespace = namespace
        self.complete = asyncio.Event()
        """Set once the first list has been delivered whole."""
        self.problem: KubeError | None = None
        """Why the last attempt failed, while it has not recovered."""
        self._client = client
        self._params = dict(params or {})
        self._metadata_only = metadata_only
        self._optional = optional
        self._subscribers: list[tuple[OnUpdate, OnDelete]] = []
        self._uids: dict[tuple[str, str], str] = {}
        self._version: str | None = None
        self._throttles = 0
        self._has_warned = False
        self._awaits_list = True
        self._caught_up_at = 0.0
        self._confirmed_at = time.monotonic()

    def subscribe(self, on_update: OnUpdate, on_delete: OnDelete) -> None:
        """Add a subscriber. Call this before `run`, because earlier objects are not replayed."""
        self._subscribers.append((on_update, on_delete))

    def age(self) -> float:
        """Seconds since the API server last showed that this view is current."""
        return time.monotonic() - self._confirmed_at

    def has_reached(self, version: int) -> bool:
        """Whether every change up to this resource version has been delivered."""
        return self._version is not None and int(self._version) >= version

    def fresh(self) -> bool:
        """Whether the first list is complete, and the API server has confirmed the view recently."""
        return self.complete.is_set() and self.age() < 2 * WATCH_SECONDS + _GRACE_SECONDS

    def synced(self) -> bool:
        """Whether the view is fresh and connected, and is neither being listed again nor catching up."""
        return (
            self.fresh() and self.problem is None and not self._awaits_list and time.monotonic() >= self._caught_up_at
        )

    async def run(self) -> None:
        """List and watch until cancelled, backing off after each failure."""
        pause = 0.0
        while True:
            started, version = time.monotonic(), self._version
            try:
                await (self._list() if version is None else self._watch(version))
            except KubeError as error:
                if version is not None and time.monotonic() - started > _LONGEST_PAUSE:
                    pause = 0.0  # The watch ran for a while before it failed, so start the back-off afresh.
                pause = self._recover(error) or min(max(0.2, 2 * pause), _LONGEST_PAUSE)
                await asyncio.sleep(pause * random.uniform(0.7, 1))
            else:
                if version is not None:  # Only a watch ends the back-off, or failing watches would list in a loop.
                    pause = 0.0
                # A proxy that ends every watch at once must not make us spin.
                await asyncio.sleep(0 if time.monotonic() - started > 0.05 else 0.05)

    def _recover(self, error: KubeError) -> float | None:
        status = error.status if isinstance(error, ApiError) else None
        # 410: our version was compacted away. 504: the server is behind it, as after a restore.
        # A watch that is broken off may never get past its version: one just before a compaction gets a 500.
        if status in (404, 410, 504) or (isinstance(error, _WatchError) and status != 429):
            self._version, self._awaits_list = None, True
        if status == 404 and self._optional:
            self._finish_list(set())
            return _ABSENT_PAUSE
        if status != 410:
            self.problem = error
            self._throttles += status == 429
            if not self._has_warned and (status != 429 or self._throttles > _ROUTINE_THROTTLES):
                self._has_warned = True
                log.warning("cannot watch %s, trying again: %s", self.resource, error)
        return None

    async def _list(self) -> None:
        present: set[tuple[str, str]] = set()
        params = {**self._params, "limit": str(_PAGE_SIZE)}
        while True:
            page = await self._client.get(
                self.resource.path(self.namespace), params, accept=self._accept("List"), timeout=30
            )
            present.update(self._update(item) for item in page.get("items") or ())
            if not page["metadata"].get("continue"):
                break
            params["continue"] = page["metadata"]["continue"]
        self._version = page["metadata"]["resourceVersion"]
        self._finish_list(present)

    def _finish_list(self, present: set[tuple[str, str]]) -> None:
        for key in self._uids.keys() - present:
            self._delete(Identity(*key, self._uids[key]))
        self._awaits_list = False
        self._confirm()
        self.complete.set()

    async def _watch(self, version: str) -> None:
        seconds = WATCH_SECONDS if self.problem is None else _FIRST_WATCH_SECONDS
        params = {
            **self._params,
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        events = self._client.stream(
            self.resource.path(self.namespace), params, accept=self._accept(""), timeout=seconds + _GRACE_SECONDS
        )
        opened = time.monotonic()
        async with contextlib.aclosing(events):
            async for event in events:
                if not event:
                    if self.problem is not None:
                        self._caught_up_at = time.monotonic() + _CATCH_UP_SECONDS
                    self._connected()
                    continue
                if (now := time.monotonic()) < self._caught_up_at:
                    # A replay comes in one burst, and a stream that merely stays busy must not count as one for ever.
                    self._caught_up_at = min(max(self._caught_up_at, now + _REPLAY_GAP), opened + _GRACE_SECONDS)
                kind, body = event["type"], event["object"]
                if kind == "ERROR":
                    raise _WatchError(
                        body.get("code", 500), body.get("reason", ""), body.get("message", "watch failed")
                    )
                if kind == "DELETED":
                    self._delete(Identity.of(body))
                elif kind != "BOOKMARK":
                    self._update(body)
                self._version = body["metadata"]["resourceVersion"]
                self._confirm()
        self._confirm()

    def _accept(self, suffix: str) -> str:
        return _METADATA.format(suffix) if self._metadata_only else JSON

    def _confirm(self) -> None:
        self._confirmed_at, self._throttles = time.monotonic(), 0
        self._connected()

    def _connected(self) -> None:
        if self._has_warned:
            log.info("watching %s again", self.resource)
        self.problem, self._has_warned = None, False

    def _update(self, body: Json) -> tuple[str, str]:
        identity = Identity.of(body)
        key = identity.namespace, identity.name
        self._uids[key] = identity.uid
        for on_update, _ in self._subscribers:
            try:
                on_update(body)
            except Exception:  # One bad object must not stop the others from being delivered.
                log.exception("cannot take in %s %s/%s", self.resource, *key)
        return key

    def _delete(self, identity: Identity) -> None:
        self._uids.pop((identity.namespace, identity.name), None)
        for _, on_delete in self._subscribers:
            try:
                on_delete(identity)
            except Exception:
                log.exception("cannot forget %s %s/%s", self.resource, identity.namespace, identity.name)
