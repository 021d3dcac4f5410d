"""Divides a pool among its members.

It starts from the pods that the members have, so steady demand moves nothing. Each pod that is wanted is then taken up
in the order of its claim. It gets free room if there is some, and otherwise the room of the weakest pods that it
displaces, all on one node. Nothing is kept from one call to the next: a stopping pod is room that will be free, and
the strongest claim finds it again.
"""

import heapq
from collections.abc import Hashable, Sequence

from upswell.capacity import claims
from upswell.capacity.claims import Claim
from upswell.capacity.holdings import Search, Victim
from upswell.capacity.model import Allocation, Fits, Member, Supply, Transfer
from upswell.capacity.room import Room, Rooms

_OVER_THE_LIMIT = Claim(claims.FLOOR, 0, 0)


def allocate(members: Sequence[Member], supply: Supply, fits: Fits = lambda *_: True) -> Allocation:
    return _Allocator(members, supply, fits).run()


class _Allocator:
    def __init__(self, members: Sequence[Member], supply: Supply, fits: Fits) -> None:
        self._members, self._supply, self._rooms = members, supply, Rooms(members, supply, fits)
        self._granted = {member.name: len(member.pods) for member in members}
        self._allowed = dict(self._granted)
        self._transfers: list[Transfer] = []
        self._budget_later = supply.limit - sum(pod.amount for member in members for pod in member.pods)
        self._budget_now = self._budget_later - sum(supply.releasing.values())
        self._beyond_nodes = self._budget_later - self._rooms.free_later.total()
        """The part of the limit that only new nodes could fill."""
        self._unpromised = self._budget_now - sum(it.pending * it.size for it in members)
        """The part of the limit that no pod holds or could take before its member has been told otherwise."""
        self._givers: set[str] = set()
        self._have_room: set[str] = set()
        self._awaited: dict[int, dict[str, set[str]]] = {}
        """By size and node, the members for which there is room that their pods have yet to take."""
        self._hopeless: set[tuple[Hashable, int, bool, bool]] = set()
        """Searches that have failed. They would fail again for a weaker claim of the same shape."""

    def run(self) -> Allocation:
        if self._budget_later < 0:
            victims, _ = self._rooms.holdings.anywhere(Search(None, _OVER_THE_LIMIT, True), (), -self._budget_later)
            self._take(victims, None, _OVER_THE_LIMIT)
        wants = [self._want(member) for member in self._members if member.wanted > len(member.pods)]
        heapq.heapify(wants)
        by_name = {member.name: member for member in self._members}
        while wants:
            _, claim, *_, name = heapq.heappop(wants)
            member = by_name[name]
            if name not in self._givers and self._grant(member, claim) and self._granted[name] < member.wanted:
                heapq.heappush(wants, self._want(member))
        granted = {it.name: min(self._granted[it.name], it.wanted) for it in self._members}
        allowed = self._allowed
        if not self._supply.is_limit_given:  # A floor's pods may then wait as Pending, as they would without a pool.
            allowed = {it.name: max(allowed[it.name], min(it.floor, it.wanted)) for it in self._members}
        return Allocation(granted, allowed, self._transfers, self._have_room)

    def _want(self, member: Member) -> tuple[bool, Claim, bool, float, str]:
        """Of equal claims, one whose pod is on its way comes first, and then the longest wait.

        A stuck pod may start after all. So it counts towards a given limit, and gets only what the others leave.
        """
        ordinal, is_last = self._granted[member.name] + 1, member.is_stuck and self._supply.is_limit_given
        return is_last, claims.claim_of(member, ordinal), ordinal > member.replicas, -member.waited, member.name

    def _grant(self, member: Member, claim: Claim) -> bool:
        if not member.is_stuck:
            if room := self._find_room(member, claim, waits=False):
                has_turn = any(it.holding.claim == claim for it in room.victims)
                # A busy member's only pod is the last resort, so a weaker pod is worth the rest of its minHold.
                is_early = has_turn and member.waited < self._supply.min_hold
                if not (is_early and self._reserve(member, claim, only_weaker=True)):
                    self._place(member, claim, room)
                    return True
            elif claim.tier == claims.FLOOR or claim.is_first_pod:
                self._reserve(member, claim, only_weaker=False)
        return self._grant_beyond_nodes(member)

    def _place(self, member: Member, claim: Claim, room: Room) -> None:
        self._take(room.victims, member, claim)
        is_free = min(self._rooms.free_now[room.node], self._budget_now) >= member.size
        ordinal = self._granted[member.name] = self._granted[member.name] + 1
        is_on_its_way = ordinal <= member.replicas
        if is_on_its_way:
            self._allowed[member.name] += 1
        elif is_free and not self._could_take_awaited(member, only_larger=True):
            self._allow_new(member)
        if is_on_its_way and is_free:
            self._have_room.add(member.name)
        self._rooms.use(room.node, member.size)
        self._budget_later -= member.size
        self._budget_now -= member.size
        self._await(member, room.node)
        if sum(victim.pod.amount for victim in room.victims) > member.size:
            self._hopeless.clear()  # Some room is left over.
        for node in {it.pod.node: None for it in room.victims if self._rooms.free_later[it.pod.node] > 0}:
            self._rooms.reconsider(node)

    def _allow_new(self, member: Member) -> None:
        """Where the nodes have more room than the limit, nothing stops a displaced pod that is already on its way."""
        if self._supply.is_limit_given and self._granted[member.name] > len(member.pods) + member.pending:
            if self._unpromised < member.size:
                return
            self._unpromised -= member.size
        self._allowed[member.name] += 1

    def _reserve(self, member: Member, claim: Claim, *, only_weaker: bool) -> bool:
        """Keep later claims from the pods that it is waiting for. A large pod might never find them all due."""
        room = self._find_room(member, claim, waits=True)
        if room is None or (only_weaker and any(it.holding.claim == claim for it in room.victims)):
            return False
        for victim in room.victims:
            self._rooms.holdings.withdraw(victim)
        missing = member.size - sum(it.pod.amount for it in room.victims if it.pod.node == room.node)
        if missing > 0:
            self._rooms.use(room.node, missing)
            self._await(member, room.node)
        return True

    def _await(self, member: Member, node: str) -> None:
        self._awaited.setdefault(member.size, {}).setdefault(node, set()).add(member.name)

    def _grant_beyond_nodes(self, member: Member) -> bool:
        """Such a pod stays Pending, which is what calls a cluster autoscaler. So does one that is stuck."""
        ordinal = self._granted[member.name] + 1
        is_waiting = member.is_stuck and ordinal <= member.replicas
        if self._budget_later < member.size or not (is_waiting or self._beyond_nodes >= member.size):
            return False
        self._granted[member.name] = ordinal
        if is_waiting or (self._budget_now >= member.size and not self._could_take_awaited(member, only_larger=False)):
            self._allow_new(member)
        if self._supply.is_limit_given or not is_waiting:  # A stuck pod must not keep the others from what is free.
            self._beyond_nodes -= member.size
            self._budget_later -= member.size
            self._budget_now -= member.size
        return True

    def _could_take_awaited(self, member: Member, *, only_larger: bool) -> bool:
        """kube-scheduler knows nothing of our plans, and could put the member's pod into room that is another's."""
        return any(
            names != {member.name} and self._rooms.fits(member, node)
            for size, nodes in self._awaited.items()
            if size > member.size or not only_larger
            for node, names in nodes.items()
        )

    def _take(self, victims: Sequence[Victim], taker: Member | None, claim: Claim) -> None:
        for victim in victims:
            giver, held, pod = victim.holding.member, self._rooms.release(victim), victim.pod
            self._givers.add(giver.name)
            self._granted[giver.name] -= 1
            self._allowed[giver.name] -= 1
            self._budget_later += pod.amount
            if held.tier != claims.UNWANTED:
                cause = claims.cause_of(giver, held, claim) if taker else "Limit"
                self._transfers.append(Transfer(giver.name, pod.uid, taker.name if taker else None, cause))

    def _find_room(self, member: Member, claim: Claim, *, waits: bool) -> Room | None:
        """With `waits`, pods that minHold still protects count too."""
        if (kind := (member.shape, member.size, waits, member.is_surging)) in self._hopeless:
            return None
        if room := self._rooms.free_room(member) or self._rooms.room_on_one_node(member, claim, waits=waits):
            missing = member.size - self._budget_later - sum(victim.pod.amount for victim in room.victims)
            victims, is_enough = self._rooms.holdings.anywhere(Search(member, claim, waits), room.victims, missing)
            if is_enough:
                return Room(room.node, victims)
        self._hopeless.add(kind)
        return None
