"""The CapacityPools that exist, what each autoscaler asks of them, and what it has been granted."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from upswell.api.autoscaler import Parsed
from upswell.api.capacity_pool import ParsedPool, parse_pool
from upswell.cache.autoscalers import Autoscaler
from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.kube.resources import CAPACITY_POOLS, PRIORITY_CLASSES
from upswell.kube.watches import Subscription, Watches


class Demand(NamedTuple):
    """What an autoscaler would do without a pool, as of its latest decision."""

    wanted: int
    needed: int
    floor: int
    replicas: int
    """The count that it was decided on."""
    chooses_pods: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """What a member may have now. Its words name nothing from another namespace."""

    pool: str
    pods: int | None
    """None while that is undecided, when it keeps what it has."""
    why: str
    wanted: int = 0
    granted: int = 0
    leaving: frozenset[str] = frozenset()
    """The UIDs of the pods that are to go."""
    interrupts: bool = False
    """Its last pod is to go even though it is not idle, so new requests are held from now on."""

    def most(self, replicas: int) -> int:
        return replicas if self.pods is None else self.pods


@dataclass(slots=True, eq=False)
class Pool:
    """One CapacityPool. The object stays the same through edits, and `parsed` is replaced by each."""

    identity: Identity
    created: str
    generation: int
    parsed: ParsedPool
    stored_status: Json
    status: Json = field(default_factory=dict)
    """As this owner last worked it out."""


class PoolCache:
    """Where the autoscalers and the pools' controller meet. Without `watches`, there are no pools."""

    def __init__(self, watches: Watches | None, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self.changed = asyncio.Event()
        """A pool or a member's demand has changed, so the next division should not wait."""
        self.demands: dict[str, Demand] = {}
        self._pools: dict[str, Pool] = {}
        self._pool_names: dict[str, str] = {}
        """For each namespace that has pools, one of them."""
        self._grants: dict[str, Grant] = {}
        self._exempt: dict[str, Parsed] = {}
        """Those that no pool limits, each with the spec that this was found for. An edit may make it a member."""
        self._on_grant: list[Callable[[Autoscaler], None]] = []
        self._priorities: dict[str, tuple[int, bool]] = {}
        self.subscriptions: list[Subscription] = []
        if watches:
            self.subscriptions = [
                watches.subscribe(CAPACITY_POOLS, self._pool_changed, self._pool_deleted, optional=True),
                watches.subscribe(PRIORITY_CLASSES, self._class_changed, self._class_deleted),
            ]

    def __iter__(self) -> Iterator[Pool]:
        """Oldest first."""
        return iter(sorted(self._pools.values(), key=lambda pool: (pool.created, pool.identity.name)))

    def covers(self, namespace: str) -> bool:
        return namespace in self._pool_names

    @property
    def synced(self) -> bool:
        return all(subscription.synced for subscription in self.subscriptions)

    def priority(self, class_name: str | None) -> int | None:
        """None if the class does not exist, so that the API server refuses the pod."""
        defaults = (value for value, is_default in self._priorities.values() if is_default)
        return self._priorities.get(class_name, (None,))[0] if class_name else min(defaults, default=0)

    def subscribe(self, on_grant: Callable[[Autoscaler], None]) -> None:
        """It is told of each autoscaler whose count may now be a different one."""
        self._on_grant.append(on_grant)

    def grant_of(self, autoscaler: Autoscaler) -> Grant | None:
        """None if no pool limits it. One that has not been looked at yet may turn out to be a member, and must wait."""
        namespace, _, uid = autoscaler.identity
        if (pool := self._pool_names.get(namespace)) is None or self._exempt.get(uid) is autoscaler.parsed:
            return None
        return self._grants.get(uid, Grant(pool=pool, pods=None, why="its CapacityPool has yet to be divided"))

    def set_grant(self, autoscaler: Autoscaler, grant: Grant | None) -> None:
        before = self.grant_of(autoscaler)
        if grant:
            self._grants[autoscaler.identity.uid] = grant
            self._exempt.pop(autoscaler.identity.uid, None)
        else:  # It reports no demand from now on, and its last would be out of date if it came back.
            self.forget(autoscaler)
            self._exempt[autoscaler.identity.uid] = autoscaler.parsed
        if _effect(before) != _effect(grant):
            for on_grant in self._on_grant:
                on_grant(autoscaler)

    def note_demand(self, autoscaler: Autoscaler, demand: Demand) -> None:
        before, self.demands[autoscaler.identity.uid] = self.demands.get(autoscaler.identity.uid), demand
        if before is None or before.wanted != demand.wanted:
            self.changed.set()

    def forget(self, autoscaler: Autoscaler) -> None:
        for table in self.demands, self._grants, self._exempt:
            table.pop(autoscaler.identity.uid, None)

    def _pool_changed(self, body: Json) -> None:
        identity, metadata, status = Identity.of(body), body["metadata"], body.get("status") or {}
        known, generation = self._pools.get(identity.name), metadata["generation"]
        if known and known.identity == identity and generation <= known.generation:
            known.stored_status = status
            return
        if known and known.identity == identity:
            known.generation, known.parsed, known.stored_status = generation, parse_pool(body), status
        else:
            self._pools[identity.name] = Pool(
                identity, metadata["creationTimestamp"], generation, parse_pool(body), status
            )
        self._index()

    def _pool_deleted(self, identity: Identity) -> None:
        self._pools.pop(identity.name, None)
        self._index()

    def _index(self) -> None:
        valid = ((pool.identity.name, spec) for pool in self if (spec := pool.parsed.spec))
        self._pool_names = {namespace: name for name, spec in valid for namespace in spec.namespaces}
        self._on_change()
        self.changed.set()

    def _class_changed(self, body: Json) -> None:
        self._priorities[body["metadata"]["name"]] = body.get("value", 0), body.get("globalDefault", False)

    def _class_deleted(self, identity: Identity) -> None:
        self._priorities.pop(identity.name, None)


def _effect(grant: Grant | None) -> object:
    return grant and (grant.pods, grant.leaving, grant.interrupts)
