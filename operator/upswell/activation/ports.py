"""Which port of the activators leads to which Service."""

import random
from collections.abc import Callable, Hashable, Iterable

from upswell.link.messages import REST_SECONDS

PORTS = range(20000, 30000)
_BLOCKED = frozenset({22623, 22624})
"""OpenShift keeps these for its machine config server, and bars pods and EndpointSlices from them."""
MOST_PER_SERVICE = 16
MOST_PER_NAMESPACE = 2000
"""Resting ones included, so that no tenant can use up the range."""


class PortAllocator:
    """Gives out the activators' ports. One is taken while a stored slice or a live route holds it.

    The ports are dealt out among the shards, and a replica gives out only those for which `is_ours` holds. So no two
    replicas choose the same one, and none has to ask another.
    """

    def __init__(self, ports: range = PORTS, is_ours: Callable[[int], bool] = lambda _: True) -> None:
        self._ports, self._is_ours = ports, is_ours
        self._held: dict[Hashable, frozenset[int]] = {}
        self._holders: dict[int, set[Hashable]] = {}
        self._namespace_of: dict[int, str] = {}
        self._freed_at: dict[int, float] = {}

    def hold(self, holder: Hashable, ports: Iterable[int], *, namespace: str, now: float) -> None:
        """In place of what it held before."""
        before, after = self._held.pop(holder, frozenset()), frozenset(ports)
        if after:
            self._held[holder] = after
        for port in after - before:
            self._holders.setdefault(port, set()).add(holder)
            self._namespace_of[port] = namespace
        for port in before - after:
            self._holders[port].discard(holder)
            if not self._holders[port]:
                del self._holders[port]
                self._freed_at[port] = now

    def holders(self, port: int) -> set[Hashable]:
        return self._holders.get(port, set())

    def vacant(self, count: int, *, namespace: str, now: float) -> list[int] | None:
        """None if there are too few, or the namespace has had its share."""
        self._freed_at = {port: at for port, at in self._freed_at.items() if now - at < REST_SECONDS}
        taken = self._holders.keys() | self._freed_at.keys()
        self._namespace_of = {port: self._namespace_of[port] for port in taken}
        ours = [port for port in self._ports if self._is_ours(port)]
        used = [port for port in taken if self._namespace_of[port] == namespace]
        # A namespace may be served by this replica alone, and must leave ports for its other tenants.
        takes_half = len(ours) < len(self._ports) and sum(map(self._is_ours, used)) + count > len(ours) // 2
        if takes_half or len(used) + count > MOST_PER_NAMESPACE:
            return None
        free = [port for port in ours if port not in taken and port not in _BLOCKED]
        return random.sample(free, count) if len(free) >= count else None
