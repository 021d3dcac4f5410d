"""One CapacityPool: gather its supply and demand, let `upswell.capacity` divide it, and hand out the grants."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from upswell.api.capacity_pool import CAUSES, PoolSpec
from upswell.api.clock import timestamp
from upswell.api.text import counted
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.pools import Grant, Pool
from upswell.capacity.allocator import allocate
from upswell.capacity.model import Allocation, Member, Supply, Transfer
from upswell.control.interfaces import SleepView
from upswell.control.pools.members import TrackedMember
from upswell.control.pools.templates import HAVE_TEMPLATES
from upswell.control.recorder import Recorder
from upswell.kube.client import Json
from upswell.placement.cluster import Cluster
from upswell.placement.filters import Filter
from upswell.placement.node_info import NodeInfo, PodInfo, PodState
from upswell.placement.resources import ONE
from upswell.placement.taints import CORDONED, NOT_READY, UNREACHABLE
from upswell.placement.verdicts import Fit
from upswell.runtime.conditions import Condition

log = logging.getLogger(__name__)

_MOST_YIELDS = 10
_MEMBERS_WAIT_SECONDS = 30.0


class _Yield(NamedTuple):
    transfer: Transfer
    replicas: int
    """The giver's, when the yield began."""
    pods: int
    """The giver's, at the last division."""


class Division:
    """Divides one pool, again and again. Of its own it keeps only the yields that are under way or recent."""

    def __init__(
        self, pool: Pool, caches: Caches, cluster: Cluster, recorder: Recorder, view: Callable[[Autoscaler], SleepView]
    ) -> None:
        self.pool = pool
        self.is_contended = False
        self.yields = Counter[str]()
        """By cause."""
        self._caches, self._cluster, self._recorder, self._view = caches, cluster, recorder, view
        self._generation: int | None = None
        """That of the pool at its last division, if it has been sound since."""
        self._waiting_since: float | None = None
        self._under_way: dict[str, _Yield] = {}
        self._recent: list[Json] = list(pool.stored_status.get("recentYields", ()))

    def skip(self, *, is_sound: bool) -> None:
        """Note that the pool cannot be divided at present, so that the time does not count as a wait for members."""
        self._generation, self._waiting_since = self._generation if is_sound else None, None

    def may_wait_for_members(self, now: float) -> bool:
        """True for a while before the first division under a new owner or a new spec."""
        if self._generation == self.pool.generation:
            return False
        self._waiting_since = self._waiting_since or now
        return now - self._waiting_since < _MEMBERS_WAIT_SECONDS

    def divide(self, spec: PoolSpec, tracked: Sequence[TrackedMember], now: float) -> tuple[Json, Condition]:
        """Returns the figures for status, and whether the pool is sound."""
        self._generation, self._waiting_since = self.pool.generation, None
        nodes = [info for info in self._cluster.node_infos() if _is_in_pool(info, spec)]
        free, releasing, stopping = self._take_stock(spec.resource, nodes, tracked, now)
        members = [it.describe(spec.resource, self._caches, self._view(it.autoscaler), now) for it in tracked]
        held = sum(pod.amount for member in members for pod in member.pods)
        surge = sum(info.pod.usage.requests[spec.resource] for it in tracked for info in it.surge)
        used = held + surge + releasing.total()
        capacity = used + free.total() if spec.limit is None else spec.limit
        floors = sum(_minimum(member, it) * member.size for member, it in zip(members, tracked, strict=True))
        # A rolling update's extra pods use up the limit, but nobody loses a pod for them.
        limit = max(capacity - surge, min(capacity, held))
        supply = Supply(
            is_limit_given=spec.limit is not None,
            limit=limit,
            free=free,
            releasing=releasing,
            min_hold=spec.min_hold,
            may_take=floors <= capacity,
        )
        by_name = {member.name: it for member, it in zip(members, tracked, strict=True)}
        allocation = allocate(members, supply, _NodeFilters(self._cluster, by_name, stopping).fits)
        # With neither a node nor a limit there is nothing to divide, and a Pending pod may yet bring a node.
        is_idle = not nodes and spec.limit is None
        self._follow_transfers(allocation.transfers, by_name)
        self._hand_out(members, by_name, None if is_idle else allocation, now)
        self.is_contended = any(
            allocation.allowed[it.name] != len(it.pods) or it.wanted > len(it.pods) for it in members
        )
        figures = {
            "capacity": _amount(capacity),
            "used": _amount(used),
            "members": [
                _entry(it, by_name[it.name], it.wanted if is_idle else allocation.granted[it.name]) for it in members
            ],
            "recentYields": self._recent,
        }
        return figures, _soundness(spec, has_nodes=bool(nodes), floors=floors, capacity=capacity)

    def _take_stock(
        self, resource: str, nodes: Sequence[NodeInfo], tracked: Sequence[TrackedMember], now: float
    ) -> tuple[Counter[str], Counter[str], dict[str, list[str]]]:
        """By node: what is free, what the members' stopping pods hold, and their UIDs. Each member gets its pods."""
        owners, by_namespace = dict[str, TrackedMember](), defaultdict[str, list[TrackedMember]](list)
        given = {uid for member in tracked for uid in member.given_up(member.workload(self._caches), now)}
        for member in tracked:
            workload, member.placed = member.workload(self._caches), []
            owners |= {pod.uid: member for pod in (*workload.pods, *workload.stopping)}
            by_namespace[member.target.namespace].append(member)
        free, releasing, stopping = Counter[str](), Counter[str](), defaultdict[str, list[str]](list)
        for node in nodes:
            is_open = node.node is not None and {CORDONED, NOT_READY, UNREACHABLE}.isdisjoint(node.node.taints)
            free[node.name] = max(0, node.free(resource)) if is_open else 0
            for info in node.pods:
                pod = info.pod
                if info.state is PodState.NOMINATED or resource not in pod.usage.requests:
                    continue
                owner = owners.get(pod.uid) or self._owner_of_new(info, by_namespace.get(pod.namespace, ()))
                if owner and not (pod.terminating or pod.uid in given):
                    owner.placed.append(info)
                elif owner and is_open:
                    releasing[node.name] += pod.usage.requests[resource]
                    stopping[node.name].append(pod.uid)
        return free, releasing, stopping

    def _owner_of_new(self, info: PodInfo, neighbours: Sequence[TrackedMember]) -> TrackedMember | None:
        """The model has a first pod from the moment that its room is reserved, before any watch shows it."""
        known = self._caches.pods.named(*info.pod.key) if neighbours else None
        if known and known.uid == info.pod.uid:
            return None
        selectors = ((it, it.target.scale.selector) for it in neighbours if it.target.scale)
        return next((it for it, selector in selectors if selector and selector.matches(info.pod.labels)), None)

    def _hand_out(
        self, members: Sequence[Member], tracked: Mapping[str, TrackedMember], allocation: Allocation | None, now: float
    ) -> None:
        given: defaultdict[str, list[Transfer]] = defaultdict(list)
        for transfer in allocation.transfers if allocation else ():
            given[transfer.giver].append(transfer)
        for member in members:
            own, transfers = tracked[member.name], given[member.name]
            leaving = frozenset(transfer.pod for transfer in transfers)
            allowed = allocation.allowed[member.name] if allocation else 0
            has_unused_room = bool(allocation and _has_unused_room(member, allocation))
            own.note_result(leaving, allowed=allowed, has_unused_room=has_unused_room, now=now)
            if allocation is None:
                self._caches.pools.set_grant(own.autoscaler, None)
                continue
            grant = Grant(
                pool=self.pool.identity.name,
                pods=allowed + own.elsewhere if own.is_decided or allowed >= member.replicas else None,
                why=self._why(member, allocation, transfers, tracked),
                wanted=member.wanted + own.elsewhere,
                granted=allocation.granted[member.name] + own.elsewhere,
                leaving=leaving,
                interrupts=member.idle_for is None and (bool(transfers) or not member.pods),
            )
            self._caches.pools.set_grant(own.autoscaler, grant)

    def _why(
        self, member: Member, allocation: Allocation, given: Sequence[Transfer], tracked: Mapping[str, TrackedMember]
    ) -> str:
        pool = f"the CapacityPool {self.pool.identity.name}"
        if given:
            taker = _seen_from(member.name, given[0].taker)
            taken = counted(len(given), "pod") + (f" for {taker}" if taker else "")
            return f"{pool} takes {taken}, as {CAUSES[given[0].cause]}"
        if allocation.allowed[member.name] < allocation.granted[member.name]:
            return f"{pool} is making room for it"
        if member.is_stuck:
            return f"{pool} makes no more room for it, as its new pod could not be created or scheduled"
        return f"{pool} has no more room for it"

    def _follow_transfers(self, transfers: Sequence[Transfer], tracked: Mapping[str, TrackedMember]) -> None:
        """A yield is reported once the lower count has been written. Until then it can be called off."""
        before, self._under_way = self._under_way, {}
        for transfer in transfers:
            own, earlier = tracked[transfer.giver], before.pop(transfer.pod, None)
            began_with = earlier.replicas if earlier else own.replicas
            self._under_way[transfer.pod] = _Yield(transfer, began_with, len(own.placed) + len(own.surge))
        for transfer, replicas, pods in before.values():
            if (giver := tracked.get(transfer.giver)) is None:
                continue
            # Where pods cannot be chosen, the one that goes need not be the one that was named.
            has_gone = len(giver.placed) + len(giver.surge) < pods
            if has_gone or giver.replicas < min(replicas, len(giver.placed) + giver.elsewhere):
                self._report(transfer, giver, tracked.get(transfer.taker or ""))

    def _report(self, transfer: Transfer, giver: TrackedMember, taker: TrackedMember | None) -> None:
        name, cause, events = self.pool.identity.name, CAUSES[transfer.cause], self._recorder.events
        self.yields[transfer.cause] += 1
        entry = {"time": timestamp(time.time()), "from": transfer.giver, "to": transfer.taker, "cause": transfer.cause}
        self._recent = [*self._recent, {key: value for key, value in entry.items() if value}][-_MOST_YIELDS:]
        to = f" to {other}" if (other := _seen_from(transfer.giver, transfer.taker)) else ""
        events.record(giver.autoscaler.subject, "Yielded", f"gave up a pod{to} in the CapacityPool {name}, as {cause}")
        if taker:
            message = (
                f"{_seen_from(str(taker.autoscaler), transfer.giver)} gave up a pod for it in the CapacityPool {name}"
            )
            events.record(taker.autoscaler.subject, "RoomMade", message)
        fields = {"event": "yielded", "pool": name, "to": transfer.taker, "reason": transfer.cause}
        message = (
            f"yielded a pod{f' to {transfer.taker}' if transfer.taker else ''} in the CapacityPool {name}, as {cause}"
        )
        self._recorder.log(giver.autoscaler, logging.INFO, message, fields)


class _NodeFilters:
    """Answers the allocator's questions from the model of the cluster. It is good for one division."""

    def __init__(
        self, cluster: Cluster, tracked: Mapping[str, TrackedMember], stopping: Mapping[str, Sequence[str]]
    ) -> None:
        self._cluster, self._tracked, self._stopping = cluster, tracked, stopping
        self._filters: dict[object, Filter] = {}

    def fits(self, member: Member, node: str, gone: Collection[str]) -> bool:
        if member.shape not in self._filters:
            self._filters[member.shape] = self._tracked[member.name].shape.filter(self._cluster)
        if (info := self._cluster.node_info(node)) is None:
            return False
        without = {*gone, *self._stopping.get(node, ())}
        return (
            self._filters[member.shape].check(info.copy(without=without) if without else info).fit
            is not Fit.DOES_NOT_FIT
        )


def _minimum(member: Member, tracked: TrackedMember) -> int:
    """The part of its floor that is a minReplicas. The rest only keeps its pods safe for the moment."""
    if tracked.is_decided:
        return 0 if member.is_swapping else member.floor
    spec = tracked.autoscaler.spec_now
    return min(member.floor, spec.min_replicas if spec else 0)


def _has_unused_room(member: Member, allocation: Allocation) -> bool:
    """Either its pod gets no node, or its count is not even raised, as when that write is refused."""
    return member.name in allocation.have_room or allocation.allowed[member.name] > max(
        member.replicas, len(member.pods)
    )


def _is_in_pool(info: NodeInfo, spec: PoolSpec) -> bool:
    node = info.node
    return node is not None and spec.resource in node.allocatable and spec.node_selector.items() <= node.labels.items()


def _seen_from(own: str, other: str | None) -> str | None:
    """A tenant is told no other namespace's names."""
    if other is None:
        return None
    namespace, _, name = other.partition("/")
    return name if own.startswith(f"{namespace}/") else "a member in another namespace"


def _amount(thousandths: int) -> int | float:
    return thousandths // ONE if thousandths % ONE == 0 else thousandths / ONE


def _entry(member: Member, tracked: TrackedMember, granted: int) -> Json:
    entry = {"name": member.name, "wanted": member.wanted, "granted": granted, "pods": len(member.pods)}
    return entry if tracked.target.ref.identity[:2] in HAVE_TEMPLATES else entry | {"podSize": _amount(member.size)}


def _soundness(spec: PoolSpec, *, has_nodes: bool, floors: int, capacity: int) -> Condition:
    if not has_nodes:
        meanwhile = "its members scale by themselves" if spec.limit is None else "pods within the limit stay Pending"
        return Condition(False, "NoNodes", f"no node that the pool selects has {spec.resource}; meanwhile {meanwhile}")
    if floors > capacity:
        message = (
            f"the members' minReplicas take {_amount(floors)} {spec.resource}, and the pool has {_amount(capacity)}; "
            "no pod is taken from anyone until that is mended"
        )
        return Condition(False, "FloorsExceedCapacity", message)
    return Condition(True, "Sharing", "the pool is being divided among its members")
