"""What this replica acts on."""

import contextlib
import functools
from collections.abc import Callable

import msgspec

from upswell.api.autoscaler import GROUP
from upswell.api.revision_set import SET_LABEL
from upswell.api.target import TargetRef
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.control.sharding.keys import Moves, find_moves, hashed
from upswell.control.sharding.membership import Membership
from upswell.control.sharding.shards import Shards
from upswell.kube.fence import Fence

_MOVES = f"{GROUP}/moves"
_hashed = functools.lru_cache(maxsize=1 << 16)(hashed)


class Ownership:
    """Finds the fence behind which this replica acts on an object. It is None for another replica's.

    Replicas learn of a move at different times. So each announces the moves that it knows, and acts on an object only
    if it holds every shard in which any replica has that object. Without `membership`, there are no other replicas.
    """

    def __init__(
        self, shards: Shards, caches: Caches, membership: Membership | None, acts_in: Callable[[str], bool]
    ) -> None:
        self.shards = shards
        self._caches, self._membership, self._acts_in = caches, membership, acts_in
        self._moves: Moves = {}
        self._other_moves: list[Moves] = []
        self._announced: set[str] = set()
        self._subscribers: list[Callable[[], None]] = []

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
        return self._shard(self._moves, *self._key_of(autoscaler))

    def of_target(self, namespace: str, target: TargetRef) -> Fence | None:
        return self._fence(namespace, self._set_with(namespace, target) or target.name, target.name)

    def of_name(self, namespace: str, name: str) -> Fence | None:
        """For a RevisionSet, or for something left behind that belongs to no target any more."""
        return self._fence(namespace, name, "")

    def of_pool(self, name: str, namespaces: tuple[str, ...]) -> Fence | None:
        """One that is invalid has no `namespaces`."""
        shards = {self._shard(it, namespace, "", "") for it in self._all_moves for namespace in namespaces}
        return self._held_if_all(
            self._moves.get(namespaces[0]) if namespaces else _hashed(name, self.shards.count), shards
        )

    def follow_objects(self) -> None:
        if (moves := find_moves(self._caches, self.shards.count)) != self._moves:
            self._moves, self._announced = moves, set()
            if self._membership:
                self._membership.announce(_MOVES, _encode(moves) or None)
                self.follow_members()
            self.changed()

    def follow_members(self) -> None:
        """Our own Lease counts too, since the others go by our earlier moves until it shows the new ones."""
        texts = {it.annotations.get(_MOVES, "") for it in self._membership.members()} if self._membership else set()
        if texts != self._announced:
            self._announced = texts
            if (others := [_decode(text) for text in sorted(texts - {_encode(self._moves)})]) != self._other_moves:
                self._other_moves = others
                self.changed()

    @property
    def _all_moves(self) -> list[Moves]:
        return [self._moves, *self._other_moves]

    def _key_of(self, autoscaler: Autoscaler) -> tuple[str, str, str]:
        """Its namespace, the name that is hashed, and that of its target."""
        (namespace, name, _), spec = autoscaler.identity, autoscaler.parsed.spec
        if spec is None:
            return namespace, autoscaler.labels.get(SET_LABEL, name), name
        target = spec.scale_target_ref
        return namespace, self._set_with(namespace, target) or target.name, target.name

    def _set_with(self, namespace: str, target: TargetRef) -> str | None:
        """The RevisionSet that has made the target."""
        claiming = self._caches.autoscalers.claiming(namespace, target)
        return min((name for it in claiming if (name := it.labels.get(SET_LABEL))), default=None)

    def _shard(self, moves: Moves, namespace: str, name: str, target: str) -> int:
        moved = moves.get(namespace, moves.get(f"{namespace}/{target}")) if moves else None
        return _hashed(f"{namespace}/{name}", self.shards.count) if moved is None else moved

    def _fence(self, namespace: str, name: str, target: str) -> Fence | None:
        if not self._acts_in(namespace):
            return None
        others = {self._shard(it, namespace, name, target) for it in self._other_moves}
        return self._held_if_all(self._shard(self._moves, namespace, name, target), others)

    def _held_if_all(self, shard: int | None, others: set[int]) -> Fence | None:
        held = self.shards.held
        return held.get(shard) if shard is not None and others <= held.keys() else None


def _encode(moves: Moves) -> str:
    return msgspec.json.encode(moves, order="sorted").decode() if moves else ""


def _decode(text: str) -> Moves:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=dict[str, int])
    return {}
