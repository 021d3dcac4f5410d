"""Which of the operator's replicas each route follows.

A route follows the replica that sent it with the highest epoch, so one that was frozen or cut off is ignored as soon as
its successor has spoken. A route without an owner stays as it is, and is reported to every replica.
"""

import math
from dataclasses import dataclass, field
from time import monotonic

from upswell.activator.routes import RouteTable
from upswell.link import messages
from upswell.link.channel import Channel
from upswell.link.messages import Down, Grant, ReplicaAddress, SetRoute

_EPOCH_SECONDS = 20.0
"""A lost owner's epoch keeps earlier owners out for this long. By then they have closed their links themselves."""
_ORPHAN_SECONDS = 2.0
"""The replicas do not all learn at the same moment that a route has passed from one to another."""


@dataclass(slots=True, eq=False)
class Link:
    """The connection to one replica, and what it has said."""

    channel: Channel[Down]
    identity: str
    peers: tuple[ReplicaAddress, ...] = ()
    synced: messages.Synced | None = None
    source_keys: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Claim:
    route: SetRoute
    grant: Grant | None = None

    @property
    def epoch(self) -> float:
        """An operator that has no epochs is the only one that acts."""
        return self.route.epoch or math.inf


@dataclass(slots=True)
class _Claims:
    by_link: dict[Link, _Claim] = field(default_factory=dict)
    owner: Link | None = None
    orphaned_at: float = -math.inf
    least_epoch: int = 0
    """While it has no owner, a claim with a lower one is a former owner's."""


class Owners:
    """Applies each replica's messages to the route table, as far as they are about routes of its own."""

    def __init__(self, table: RouteTable) -> None:
        self.links: list[Link] = []
        self._table = table
        self._routes: dict[str, _Claims] = {}

    def attach(self, link: Link) -> None:
        self.links.append(link)
        self._table.reporter.attach(link.channel)

    def detach(self, link: Link) -> None:
        self.links.remove(link)
        self._table.reporter.detach(link.channel)
        self._table.admission.sources.unfollow(link.source_keys)
        for route_id, claims in self._routes.items():
            if (claim := claims.by_link.pop(link, None)) and claims.owner is link:
                claims.least_epoch = claim.route.epoch
                self._elect(route_id, claims)
        self._check_coverage()

    def apply(self, link: Link, message: Down) -> None:
        match message:
            case messages.SetRoute():
                self._set_route(link, message)
            case messages.Grant() | messages.Retire() | messages.Disown():
                self._amend(link, message)
            case messages.SetSources() | messages.ChangeSources():
                link.source_keys.add(message.key)
                self._table.update_sources(message)
            case messages.DropSources():
                link.source_keys.difference_update(message.keys)
                self._table.admission.sources.unfollow(set(message.keys))
            case messages.BeaconVerdict():
                self._table.beacon_calls.judged(message)
            case messages.Peers():
                link.peers = message.peers
            case messages.Synced():
                link.synced = message
                self._check_coverage()

    def sweep(self, now: float) -> None:
        """Once every shard's owner has sent its routes, one that nobody has sent is of a Service that has none now."""
        for route_id, claims in list(self._routes.items()):
            if claims.owner is None and claims.by_link:
                self._elect(route_id, claims)
            if route_id not in self._table.entries and (claims.owner or not claims.by_link):
                del self._routes[route_id]
            elif (
                claims.owner is None
                and self._table.covered_at is not None
                and now - claims.orphaned_at > _ORPHAN_SECONDS
            ):
                self._table.retire(route_id)

    def _set_route(self, link: Link, message: SetRoute) -> None:
        claims = self._routes.setdefault(route_id := message.route.id, _Claims())
        claims.by_link.setdefault(link, _Claim(message)).route = message
        if claims.owner is link:
            self._table.set_route(
                message.route, serial=message.serial, retiring=message.retiring, grant_serial=message.grant_serial
            )
            self._table.reporter.set_owner(route_id, link.channel)
        else:
            self._elect(route_id, claims)

    def _amend(self, link: Link, message: Grant | messages.Retire | messages.Disown) -> None:
        claims = self._routes.get(route_id := message.route_id)
        if claims is None or (claim := claims.by_link.get(link)) is None:
            return
        if isinstance(message, Grant):
            claim.grant = message
            if claims.owner is link:
                self._table.grant(route_id, message.slots, serial=message.serial)
        elif isinstance(message, messages.Retire) and claims.owner is link:
            self._table.retire(route_id)
        else:
            del claims.by_link[link]
            if claims.owner is link:
                self._exclude_revoked(claims, living={peer.identity for peer in link.peers})
            self._elect(route_id, claims)

    def _exclude_revoked(self, claims: _Claims, living: set[str]) -> None:
        """An owner that hands a route on may have had it from a frozen replica, whose link is still open."""
        for link, claim in claims.by_link.items():
            if link.identity not in living:
                claims.least_epoch, link.synced = max(claims.least_epoch, claim.route.epoch + 1), None
                self._check_coverage()

    def _elect(self, route_id: str, claims: _Claims) -> None:
        now = monotonic()
        claims.orphaned_at = now if claims.owner else claims.orphaned_at
        least = claims.least_epoch if now - claims.orphaned_at < _EPOCH_SECONDS else 0
        eligible = [link for link, claim in claims.by_link.items() if claim.epoch >= least]
        owner = max(reversed(eligible), key=lambda link: claims.by_link[link].epoch, default=None)
        if owner is claims.owner:
            return
        claims.owner = owner
        if entry := self._table.entries.get(route_id):
            entry.route_serial = entry.grant_serial = 0  # Each replica counts its own.
        if owner:
            claims.least_epoch, claim = 0, claims.by_link[owner]
            self._set_route(owner, claim.route)
            if claim.grant:
                self._amend(owner, claim.grant)
        else:
            self._table.reporter.set_owner(route_id, None)

    def _check_coverage(self) -> None:
        said = [link.synced for link in self.links if link.synced]
        covered = {(it.shard_count, shard) for it in said for shard in it.shards}
        is_whole = any(all((it.shard_count, shard) in covered for shard in range(it.shard_count)) for it in said)
        self._table.covered_at = (self._table.covered_at or monotonic()) if is_whole else None
        self._table.synced |= is_whole
