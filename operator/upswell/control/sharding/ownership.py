"""What this replica acts on."""

import contextlib
from collections.abc import Callable

import msgspec

from upswell.api.autoscaler import GROUP
from upswell.api.revision_set import SET_LABEL
from upswell.api.target import TargetRef
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.control.sharding.keys import Overrides, find_overrides, hashed
from upswell.control.sharding.membership import Membership
from upswell.control.sharding.shards import Shards
from upswell.kube.fence import Fence

_OVERRIDES = f"{GROUP}/overrides"


class Ownership:
    """Finds the fence behind which this replica acts on an object. It is None for another replica's.

    Replicas learn of an override at different times. So each announces those that it knows, and acts on an object only
    if it holds every shard in which any replica has that object. Without `membership`, there are no other replicas.
    """

    def __init__(
        self, shards: Shards, caches: Caches, membership: Membership | None, acts_in: Callable[[str], bool]
    ) -> None:
        self.shards = shards
        self._caches, self._membership, self._acts_in = caches, membership, acts_in
        self._overrides: Overrides = {}
        self._other_overrides: list[Overrides] = []
        self._announced: set[str] = set()
        self._subscribers: list[Callable[[], None]] = []

    @property
    def is_disputed(self) -> bool:
        """Whether the replicas disagree on some object's shard, which may then have no owner."""
        return bool(self._other_overrides)

    def subscribe(self, on_change: Callable[[], None]) -> None:
        """It is called as soon as a shard has come or gone, or an object has moved to another."""
        self._subscribers.append(on_change)

    def changed(self) -> None:
        for on_change in self._subscribers:
            on_change()
        self._caches.changes.notify()

    def of_autoscaler(self, autoscaler: Autoscaler) -> Fence | None:
        return self._fence(*self._key_of(autoscaler))

    def shard_of(self, autoscaler: Autoscaler) -> int:
        return self._shard(self._overrides, *self._key_of(autoscaler))

    def of_target(self, namespace: str, target: TargetRef) -> Fence | None:
        return self._fence(*self._key_of_target(namespace, target))

    def of_name(self, namespace: str, name: str) -> Fence | None:
        """For a RevisionSet, or for something left behind that belongs to no target any more."""
        return self._fence(namespace, name, "")

    def of_pool(self, name: str, namespaces: tuple[str, ...]) -> Fence | None:
        """One that is invalid has no `namespaces`."""
        shards = {self._shard(it, namespace, "", "") for it in self._all_overrides for namespace in namespaces}
        return self._held_if_all(
            self._overrides.get(namespaces[0]) if namespaces else hashed(name, self.shards.count), shards
        )

    def follow_objects(self) -> None:
        if (overrides := find_overrides(self._caches, self.shards.count)) != self._overrides:
            self._overrides, self._announced = overrides, set()
            if self._membership:
                self._membership.announce(_OVERRIDES, _encode(overrides) or None)
                self.follow_members()
            self.changed()

    def follow_members(self) -> None:
        """Our own Lease counts too, since the others go by what we announced before until it shows the change."""
        texts = {it.annotations.get(_OVERRIDES, "") for it in self._membership.members()} if self._membership else set()
        if texts == self._announced:
            return
        self._announced, others = texts, [_decode(text) for text in sorted(texts - {_encode(self._overrides)})]
        if others != self._other_overrides:
            self._other_overrides = others
            self.changed()

    @property
    def _all_overrides(self) -> list[Overrides]:
        return [self._overrides, *self._other_overrides]

    def _key_of(self, autoscaler: Autoscaler) -> tuple[str, str, str]:
        """Its namespace, the name that is hashed, and that of its target."""
        namespace, name, _ = autoscaler.identity
        if autoscaler.target is None:
            return namespace, autoscaler.labels.get(SET_LABEL, name), name
        return self._key_of_target(namespace, autoscaler.target)

    def _key_of_target(self, namespace: str, target: TargetRef) -> tuple[str, str, str]:
        """A target that a RevisionSet has made is hashed by the set's name."""
        autoscalers = self._caches.autoscalers.of_target(namespace, target)
        sets = (name for it in autoscalers if (name := it.labels.get(SET_LABEL)))
        return namespace, min(sets, default=target.name), target.name

    def _shard(self, overrides: Overrides, namespace: str, name: str, target: str) -> int:
        shard = overrides.get(namespace, overrides.get(f"{namespace}/{target}")) if overrides else None
        return hashed(f"{namespace}/{name}", self.shards.count) if shard is None else shard

    def _fence(self, namespace: str, name: str, target: str) -> Fence | None:
        if not self._acts_in(namespace):
            return None
        others = {self._shard(it, namespace, name, target) for it in self._other_overrides}
        return self._held_if_all(self._shard(self._overrides, namespace, name, target), others)

    def _held_if_all(self, shard: int | None, others: set[int]) -> Fence | None:
        held = self.shards.held
        return held.get(shard) if shard is not None and others <= held.keys() else None


def _encode(overrides: Overrides) -> str:
    return msgspec.json.encode(overrides, order="sorted").decode() if overrides else ""


def _decode(text: str) -> Overrides:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=dict[str, int])
    return {}
