"""The parts of sharding, put together for the manager."""

import asyncio
import logging
import socket
from collections.abc import Callable

from upswell.api.autoscaler import GROUP
from upswell.cache.caches import Caches
from upswell.control.options import Options
from upswell.control.sharding.leases import Leases
from upswell.control.sharding.lock import LeaseLock, Lock
from upswell.control.sharding.membership import Membership
from upswell.control.sharding.ownership import Ownership
from upswell.control.sharding.shards import TAKES_ALL, HistoryCarrier, ShardClaimer, Shards
from upswell.kube.client import Json, KubeClient
from upswell.kube.fence import Fence
from upswell.link.messages import ReplicaAddress

log = logging.getLogger(__name__)

_LINK = f"{GROUP}/link"
_RESYNC_SECONDS = 30.0


class Coordinator:
    """This replica among the others. Without an election it is alone, and has everything for good."""

    def __init__(
        self, client: KubeClient, options: Options, lease_namespace: str, caches: Caches, acts_in: Callable[[str], bool]
    ) -> None:
        """Nothing else may keep `client` busy, so that a renewal never has to queue."""
        self.leases = Leases(client, lease_namespace, options.lease_name)
        self._options, self._caches = options, caches
        self._membership = (
            Membership(self.leases, options.shards, options.namespaces) if options.leader_election else None
        )
        self._claimer: ShardClaimer | None = None
        self._on_peers: list[Callable[[], None]] = []
        alone = Fence()
        self.fence = self._membership.fence if self._membership else alone
        """Open while this replica takes part."""
        self.leadership = self._membership.leadership if self._membership else alone
        self.shards = Shards(options.shards if self._membership else 1)
        self.ownership = Ownership(self.shards, caches, self._membership, acts_in)

    def new_lock(self, purpose: str) -> Lock:
        return LeaseLock(self.leases, self._membership, purpose) if self._membership else Lock()

    def own_lease(self) -> Json | None:
        """The installation's, if the watch can be trusted to have it."""
        lease = self.leases.get(self.leases.name) if self.fence.held and self.leases.watch.synced() else None
        return lease.body if lease and not lease.is_deleted else None

    # What the link asks.

    @property
    def identity(self) -> str:
        return self._membership.identity if self._membership else ""

    @property
    def epoch(self) -> int:
        return self.leases.last_written

    @property
    def leads(self) -> bool:
        return self.leadership.held

    def peers(self) -> tuple[ReplicaAddress, ...]:
        members = self._membership.members() if self._membership else ()
        addresses = ((it.identity, *it.annotations.get(_LINK, "").rpartition(":")[::2]) for it in members)
        return tuple(
            ReplicaAddress(identity, host, int(port)) for identity, host, port in addresses if port.isdecimal()
        )

    def subscribe(self, on_peers: Callable[[], None]) -> None:
        self._on_peers.append(on_peers)

    def take_all_shards(self, is_needed: bool) -> None:
        if self._membership:
            self._membership.announce(TAKES_ALL, "true" if is_needed else None)

    # Running.

    async def run(self, histories: HistoryCarrier) -> None:
        """Call it once the caches are complete, since a replica that could not act must take no shard."""
        self.ownership.follow_objects()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_objects())
            if membership := self._membership:
                if activation := self._options.activation:
                    host, port = activation.link_listen
                    membership.announce(_LINK, f"{activation.link_address or await _own_address(host)}:{port}")
                self._claimer = ShardClaimer(self.shards, self.leases, membership, histories, self.ownership.changed)
                for part in self.leases.watch.run, membership.run, self._claimer.run, self._follow_members:
                    tasks.create_task(part())
            else:
                self.shards.held[0] = self.fence
                self.fence.open()
                self.ownership.changed()

    async def leave(self) -> None:
        """Hand everything over. Call this after `run` has ended, and before the autoscalers have stopped."""
        if self._claimer and self._membership:
            await asyncio.gather(self.leadership.drain(), self._claimer.leave())
            await self.fence.drain()
            await self._membership.leave()

    async def _follow_objects(self) -> None:
        async for _ in self._caches.changes.follow(_RESYNC_SECONDS):
            self.ownership.follow_objects()

    async def _follow_members(self) -> None:
        changed, peers = self.leases.changes.subscribe(), self.peers()
        while True:
            await changed.wait()
            changed.clear()
            self.ownership.follow_members()
            before, peers = peers, self.peers()
            if peers != before:
                for on_peers in self._on_peers:
                    on_peers()


async def _own_address(listen_host: str) -> str:
    """In a pod, the host's name leads to the pod's address."""
    if listen_host not in ("", "0.0.0.0", "::"):
        return listen_host
    try:
        found = await asyncio.get_running_loop().getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError as error:
        log.error("cannot tell the activators where to find this replica: %s; pass --link-address", error)
        return "localhost"
    return str(found[0][4][0])
