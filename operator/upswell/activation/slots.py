"""Sharing each pod's `maxConcurrency` slots among activators.

A slot is reserved for an activator from the moment it is granted until a report shows that it was revoked and is not in
use. Only unreserved slots are granted, so the limit holds however late messages are. Within that rule, slots follow
demand, and spare ones are granted in advance so that a warm request need not wait for the owner.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from upswell.link.messages import RouteReport


@dataclass(slots=True)
class Allocation:
    """One activator's slots on one route, by pod."""

    granted: Counter[str] = field(default_factory=Counter)
    reserved: Counter[str] = field(default_factory=Counter)
    in_use: Counter[str] = field(default_factory=Counter)
    serial: int = 0
    held: int = 0
    held_since: float = math.inf
    present: bool = False
    """It has reported on its current connection. One that has not may be using all that is reserved for it."""
    expects_traffic: bool = False

    def record(self, report: RouteReport, *, now: float) -> None:
        self.present = True
        self.held, self.in_use = report.held, Counter(report.per_pod)
        self.held_since = math.inf if report.oldest_held_ago is None else now - report.oldest_held_ago
        if report.grant_serial == self.serial:
            self.granted = Counter(report.slots)
            self.reserved = self.granted | self.in_use
        else:
            self.reserved |= self.in_use


def limit_unknown(unknown: Allocation, allocations: Collection[Allocation], limit: int) -> None:
    """`unknown` stands for activators that a new owner has not heard from. They cannot have what others have."""
    unknown.reserved &= _unreserved(allocations, unknown.reserved, limit)


def rebalance(allocations: Mapping[str, Allocation], groups: Collection[Collection[str]], limit: int) -> list[str]:
    """Change the grants, and return whose changed. Each group of pods is shared out by itself.

    Ready pods and starting pods are two groups, or an activator's whole share could be on pods that take no work yet.
    """
    grants: dict[str, Counter[str]] = {uid: Counter() for uid, each in allocations.items() if each.present}
    for pods in groups:
        for uid, slots in _share_out(allocations, pods, limit).items():
            grants[uid] += slots
    changed = [uid for uid, slots in grants.items() if slots != allocations[uid].granted]
    for uid in changed:
        allocation = allocations[uid]
        allocation.granted = grants[uid]
        allocation.reserved |= allocation.granted
        allocation.serial += 1
    return changed


def _unreserved(allocations: Collection[Allocation], pods: Collection[str], limit: int) -> Counter[str]:
    return Counter({pod: max(0, limit - sum(each.reserved[pod] for each in allocations)) for pod in pods})


def _share_out(allocations: Mapping[str, Allocation], pods: Collection[str], limit: int) -> dict[str, Counter[str]]:
    present = {uid: each for uid, each in sorted(allocations.items(), key=lambda x: x[1].held_since) if each.present}
    capacity = _unreserved([each for each in allocations.values() if not each.present], pods, limit).total()
    free = _unreserved(allocations.values(), pods, limit)
    ungranted = Counter(dict.fromkeys(pods, limit))
    grants = {}
    for uid, allocation in present.items():
        grants[uid] = allocation.granted & ungranted  # Less than before if the limit was lowered.
        ungranted -= grants[uid]
    for uid, quota in _quotas(present, grants, pods, capacity).items():
        allocation, slots = present[uid], grants[uid]
        slots -= _spread(slots.total() - quota, slots - allocation.in_use)
        slots -= _spread(slots.total() - quota, slots)
        # Slots that it was asked to return, and has not yet, are nobody else's.
        kept = _spread(quota - slots.total(), (allocation.reserved - slots) & ungranted)
        fresh = _spread(quota - slots.total() - kept.total(), free & (ungranted - kept))
        free -= fresh
        ungranted -= kept + fresh
        slots += kept + fresh
    return grants


def _quotas(
    allocations: Mapping[str, Allocation], grants: Mapping[str, Counter[str]], pods: Collection[str], capacity: int
) -> dict[str, int]:
    """How many slots each should have. The longest wait comes first, so they take turns when slots are too few."""
    needs = {uid: each.held + sum(each.in_use[pod] for pod in pods) for uid, each in allocations.items()}
    quotas = _spread(capacity, needs)
    expecting = [uid for uid, allocation in allocations.items() if allocation.expects_traffic]
    # Without an owner, an activator that has no slot can only hold. So a leftover slot goes to the one with fewest.
    expecting.sort(key=lambda uid: (quotas[uid], -grants[uid].total()))
    anywhere = dict.fromkeys(expecting, capacity)
    if quotas and not any(allocation.held for allocation in allocations.values()):
        # Nobody waits. Half of the spare slots stay where they are, or they would move with every request.
        even = _spread(capacity - quotas.total(), anywhere)
        quotas += Counter({uid: math.ceil(share / 2) for uid, share in even.items()})
        quotas += _spread(capacity - quotas.total(), {uid: grants[uid].total() - quotas[uid] for uid in expecting})
    quotas += _spread(capacity - quotas.total(), anywhere)
    return {uid: quotas[uid] for uid in allocations}


def _spread(amount: int, most: Mapping[str, int]) -> Counter[str]:
    """Up to `amount` in shares as equal as `most` allows. What does not divide goes to the first keys."""
    shares: Counter[str] = Counter()
    while amount > 0 and (wanting := [key for key in most if shares[key] < most[key]]):
        each = max(1, amount // len(wanting))
        for key in wanting[:amount]:
            share = min(each, most[key] - shares[key])
            shares[key] += share
            amount -= share
    return shares
