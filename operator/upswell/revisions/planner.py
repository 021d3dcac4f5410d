"""The next step of a move: how much traffic each revision may have now, and how many pods.

Capacity leads traffic. A revision's weight rises only as far as its ready pods can carry, its pods rise only as far as
the surge allows, and the revisions that lose weight keep the pods that the rest of their traffic needs. Both answers
depend only on where things stand, so a changed goal or a new owner needs no special case.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_MOST_SLACK = 25
"""Weights are whole percentages, so a third of the traffic is 34%. That must not cost a pod, and up to this many
hundredths of a pod are overlooked."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """One revision's part in a move."""

    percent: int
    """Its weight in force."""
    goal: int
    need: int
    """How many of its pods the whole traffic would need. At least 1."""
    ready: int = 0
    """Its pods that take new requests."""
    placed: int = 0
    """Its pods that have a node, and are not stopping."""
    replicas: int = 0
    surplus: int = 0
    """Its pods beyond `replicas`, which are stopping or are about to."""
    limit: int = 100
    """Its weight may not rise past this yet."""
    least: int = 1
    """While it has any traffic, only a swap takes it below this."""
    most: int = 2**31
    can_stop: bool = True
    """Its requests can be held while it has no pod."""

    @property
    def is_gaining(self) -> bool:
        return self.goal > self.percent

    @property
    def is_losing(self) -> bool:
        return self.goal < self.percent

    def pods_for(self, percent: int) -> int:
        return min(self.most, max(self.least, math.ceil((self.need * percent - self._slack) / 100))) if percent else 0

    def carried_by(self, pods: float) -> int:
        """The inverse of `pods_for`. With all the pods that it may have, it is as ready as it will ever be."""
        if not pods:
            return 0
        return 100 if self.ready >= self.most else min(100, int((100 * pods + self._slack + 1e-6) // self.need))

    @property
    def _slack(self) -> int:
        return min(self.need - 1, _MOST_SLACK)


def gaining(shares: Mapping[str, Share]) -> list[str]:
    return [name for name, share in shares.items() if share.is_gaining]


def need_of(shares: Mapping[str, Share]) -> int:
    return max((share.need for share in shares.values() if share.percent or share.goal), default=0)


def next_weights(shares: Mapping[str, Share]) -> dict[str, int]:
    """If the ready pods cannot carry all that is to move, they share the overload evenly."""
    weights = {name: share.percent for name, share in shares.items()}
    moving = [share for share in shares.values() if share.goal != share.percent]
    capacity = sum(100 * share.ready / share.need for share in moving)
    overload = max(1, sum(share.percent for share in moving) / capacity) if capacity else 1
    losing = [name for name, share in shares.items() if share.is_losing]

    def strain(name: str) -> float:
        return weights[name] * shares[name].need / shares[name].ready if shares[name].ready else math.inf

    for name, share in shares.items():
        if not share.is_gaining:
            continue
        allowed = min(share.goal, share.carried_by(share.ready * overload), max(share.limit, share.percent))
        while weights[name] < allowed:
            weights[max((it for it in losing if weights[it] > shares[it].goal), key=strain)] -= 1
            weights[name] += 1
        # It has lost pods, or the load has grown.
        while weights[name] > allowed and (serving := [it for it in losing if shares[it].ready]):
            weights[min(serving, key=strain)] += 1
            weights[name] -= 1
    return weights


def pod_budget(shares: Mapping[str, Share], surge: int) -> int:
    """The need plus the surge, unless rounding makes the goal take more, or leaves no pod to move with."""
    budget = max(need_of(shares) + surge, sum(share.pods_for(share.goal) for share in shares.values()))
    others = [share for share in shares.values() if share.percent and not share.is_gaining]
    # Each of a split's revisions has a whole pod, and one that sleeps has none to give up.
    if surge or not all(share.replicas for share in others):
        filled = (share.need * share.percent // 100 for share in shares.values() if share.is_gaining)
        return max(budget, sum(share.pods_for(share.percent) for share in others) + sum(pods + 1 for pods in filled))
    return budget


def surge_counts(shares: Mapping[str, Share], surge: int) -> dict[str, int]:
    """Each revision gets the pods for its weight, and the gaining ones get what is left of the budget."""
    counts = {name: share.pods_for(share.percent) for name, share in shares.items()}
    wanted = {name: share.pods_for(share.goal) for name, share in shares.items() if share.is_gaining}
    for name in wanted:
        counts[name] = max(counts[name], min(shares[name].replicas, wanted[name]))
    taken = sum(max(counts[name], share.replicas) + share.surplus for name, share in shares.items())
    budget = pod_budget(shares, surge)
    spare, excess = max(0, budget - taken), max(0, sum(counts.values()) - budget)
    for name in wanted:
        share = shares[name]
        added = min(spare, max(0, wanted[name] - counts[name]))
        # If the load grows, the pods that it needs now come before those that are starting for a later step.
        removed = min(excess, max(0, counts[name] - max(share.ready, share.pods_for(share.percent))))
        counts[name], spare, excess = counts[name] + added - removed, spare - added, excess - removed
    return counts


def swap_counts(shares: Mapping[str, Share], room: int) -> dict[str, int]:
    """For when there is `room` for only so many pods in all: one new pod starts at a time, in place of an old one."""
    counts = {name: share.pods_for(share.percent) for name, share in shares.items()}
    takers = gaining(shares)
    for name in takers:
        counts[name] = min(shares[name].placed, shares[name].pods_for(shares[name].goal))
    if starting := next((name for name in takers if shares[name].percent < shares[name].limit), None):
        share = shares[starting]
        counts[starting] = min(max(share.ready + 1, share.placed), share.pods_for(share.goal))
    # A last pod goes only if one other revision is to have all of its traffic, or some would have nowhere to go.
    least = {
        name: int(bool(share.goal) or not share.can_stop or len(takers) > 1)
        for name, share in shares.items()
        if share.is_losing
    }
    while sum(counts.values()) > room and (givers := [name for name in least if counts[name] > least[name]]):
        counts[max(givers, key=lambda name: counts[name] - shares[name].pods_for(shares[name].goal))] -= 1
    return counts


def apportion(total: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Whole parts of `total` in proportion to the weights. The largest weight gets what rounding leaves."""
    parts = {name: total * weight // sum(weights.values()) for name, weight in weights.items()}
    parts[max(weights, key=weights.__getitem__)] += total - sum(parts.values())
    return parts
