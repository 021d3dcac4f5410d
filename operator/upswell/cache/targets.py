"""What is known of each target's replicas, and of anyone else who writes them."""

import asyncio
import functools
import math
import time
import weakref
from collections import deque

from upswell.api.target import SubTarget, TargetRef
from upswell.cache.scales import Scale, accessor_for
from upswell.kube.client import Json, KubeClient
from upswell.kube.discovery import NotScalableError, find_scalable
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import DEPLOYMENTS, STATEFUL_SETS, Resource
from upswell.kube.watches import Watches
from upswell.sources.pods import PodIndex, Workload

_WATCHED = {("apps/v1", "Deployment"): DEPLOYMENTS, ("apps/v1", "StatefulSet"): STATEFUL_SETS}
_POLL_SECONDS = 3.5
"""Other kinds are read again on every second decision, which needs no right but that to their scale."""
_RESETS = 3
_MEMORY_SECONDS = 3 * 3600.0
_BACKOFF_SECONDS = 300.0
_GROW_EVERY = 30.0


class Contention:
    """Notices that someone else, such as a GitOps tool, keeps undoing our counts."""

    def __init__(self) -> None:
        self._resets: deque[tuple[float, int]] = deque(maxlen=_RESETS)

    def overwritten(self, replicas: int, *, now: float) -> None:
        self._resets.append((now, replicas))

    def reset_to(self, *, now: float) -> int | None:
        """The count that our last few writes were all set back to, if that happened recently."""
        counts = {count for at, count in self._resets}
        if len(self._resets) < _RESETS or len(counts) > 1 or now - self._resets[0][0] > _MEMORY_SECONDS:
            return None
        # A tool that syncs rarely is still at it until it has missed a turn.
        backoff = max(_BACKOFF_SECONDS, 1.5 * (self._last_reset - self._resets[-2][0]))
        return counts.pop() if now - self._last_reset < backoff else None

    def allows(self, current: int, wanted: int, *, now: float) -> bool:
        """A fight would start and stop pods in a loop, so nothing shrinks, and growth is tried only now and then."""
        return self.reset_to(now=now) is None or (wanted > current and now - self._last_reset >= _GROW_EVERY)

    @property
    def _last_reset(self) -> float:
        return self._resets[-1][0] if self._resets else -math.inf


class TargetCache:
    """Hands out Targets, and knows when a Deployment or StatefulSet has changed."""

    def __init__(self, client: KubeClient, watches: Watches, namespaces: tuple[str, ...]) -> None:
        self.client = client
        self._versions: dict[tuple[Resource, str, str], tuple[str, int]] = {}
        self._other_writers: dict[tuple[Resource, str, str], str] = {}
        self._in_use = weakref.WeakValueDictionary[tuple[str, TargetRef, SubTarget | None], Target]()
        self._subscriptions = {
            resource: watches.subscribe(
                resource,
                functools.partial(self._target_changed, resource),
                functools.partial(self._target_deleted, resource),
                namespaces=namespaces,
                metadata_only=True,
            )
            for resource in _WATCHED.values()
        }

    def get(self, namespace: str, ref: TargetRef, part: SubTarget | None = None) -> "Target":
        """All who scale one target share one view of it, so none mistakes another's write for an outsider's."""
        return self._in_use.setdefault((namespace, ref, part), Target(self, namespace, ref, part))

    def other_writer(self, resource: Resource, namespace: str, name: str) -> str | None:
        """The last field manager but ours to have set the replicas."""
        return self._other_writers.get((resource, namespace, name))

    def version(self, resource: Resource, namespace: str, name: str) -> tuple[str, int] | None:
        """A value that changes with the target's spec, or None if no watch vouches for it."""
        subscription = self._subscriptions.get(resource)
        if subscription is None or not subscription.synced:
            return None
        return self._versions.get((resource, namespace, name), ("", 0))

    def _target_changed(self, resource: Resource, body: Json) -> None:
        namespace, name, uid = Identity.of(body)
        self._versions[resource, namespace, name] = uid, body["metadata"].get("generation", 0)
        for entry in body["metadata"].get("managedFields", ()):
            if "f:replicas" in entry.get("fieldsV1", {}).get("f:spec", ()) and entry.get("manager") != "upswell":
                self._other_writers[resource, namespace, name] = entry.get("manager", "")

    def _target_deleted(self, resource: Resource, identity: Identity) -> None:
        self._versions.pop((resource, identity.namespace, identity.name), None)
        self._other_writers.pop((resource, identity.namespace, identity.name), None)


class Target:
    """One workload's scale, as last read."""

    def __init__(self, targets: TargetCache, namespace: str, ref: TargetRef, part: SubTarget | None) -> None:
        self.namespace = namespace
        self.ref = ref
        self.part = part
        self.scale: Scale | None = None
        """As last read. None if the target does not exist."""
        self.written: int | None = None
        """The count that we wrote last, for as long as it stands."""
        self.writes = 0
        self.contention = Contention()
        self._accessor = accessor_for(ref, part)
        self.lock = asyncio.Lock()
        self._targets = targets
        self._client = targets.client
        self._resource = _WATCHED.get((ref.api_version, ref.kind))
        self._not_scalable: NotScalableError | None = None
        self.version: tuple[str, int] | None = None
        """It changes with the spec of a Deployment or a StatefulSet."""
        self._read_at = -math.inf

    def workload(self, pods: PodIndex) -> Workload:
        """Empty while its pods are not known."""
        return (self.scale.workload(pods, self.namespace, self.ref) if self.scale else None) or Workload([], [], None)

    @property
    def other_writer(self) -> str:
        known = self._resource and self._targets.other_writer(self._resource, self.namespace, self.ref.name)
        return known or "another writer"

    async def refresh(self) -> Scale | None:
        """Asks the API server only if the target may have changed."""
        async with self.lock:
            resource = await self._find_resource()
            version = self._targets.version(resource, self.namespace, self.ref.name)
            if version != self.version or (version is None and time.monotonic() - self._read_at > _POLL_SECONDS):
                await self.read()
                self.version = version
            return self.scale

    async def write(self, body: Json, replicas: int) -> None:
        """Only the ReplicaWriter calls this, with the lock held. It gives 409 unless `body` is still the latest."""
        path = self._path(await self._find_resource())
        try:
            self.scale = self._accessor.read(await self._accessor.write(self._client, path, body, replicas))
        finally:  # A write whose answer is lost may have taken effect.
            self.writes += 1
        self.written = replicas

    async def read_whole(self) -> Json:
        return await self._client.get((await self._find_resource()).path(self.namespace, self.ref.name), timeout=3)

    async def _find_resource(self) -> Resource:
        if self._resource is None:
            if self._not_scalable and time.monotonic() - self._read_at < _POLL_SECONDS:
                raise self._not_scalable.with_traceback(None)
            try:
                self._resource = await find_scalable(
                    self._client, self.ref.api_version, self.ref.kind, needs_scale=bool(self._accessor.subresource)
                )
            except NotScalableError as error:
                self._not_scalable, self._read_at = error, time.monotonic()
                raise
        return self._resource

    async def read(self) -> Json | None:
        """Ask the API server, with the lock held."""
        resource = await self._find_resource()
        body: Json | None = None
        with ignoring(404):
            body = await self._client.get(self._path(resource), retry=False, timeout=5)
        self.scale, self._read_at = self._accessor.read(body) if body else None, time.monotonic()
        if self.written is not None and (self.scale is None or self.scale.replicas != self.written):
            self.written = None
            if self.scale:
                self.contention.overwritten(self.scale.replicas, now=self._read_at)
        return body

    def _path(self, resource: Resource) -> str:
        return resource.path(self.namespace, self.ref.name, self._accessor.subresource)


def is_observed(body: Json) -> bool:
    """Whether the object's controller has acted on its latest spec."""
    return bool(body.get("status", {}).get("observedGeneration", 0) >= body["metadata"]["generation"])
