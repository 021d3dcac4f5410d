"""Claiming and releasing shards.

A shard's Lease names the replica that holds it, and is written only when the shard moves. It stays that replica's for
as long as the replica's own Lease does, so more shards bring no more renewals.
"""

import asyncio
import base64
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from upswell.api.autoscaler import GROUP
from upswell.api.text import counted
from upswell.control.sharding.leases import Lease, Leases
from upswell.control.sharding.membership import Member, Membership
from upswell.kube.client import ApiError, KubeError
from upswell.kube.fence import Fence
from upswell.runtime.retry import RepeatFilter, wait_at_most

log = logging.getLogger(__name__)

TAKES_ALL = f"{GROUP}/takes-all-shards"
"""On the Lease of a leader that has an activator of the first release, which can follow only one replica."""
_HISTORY = f"{GROUP}/history"
MAX_HISTORY_BYTES = 180_000
"""In base64, this leaves room within the 256 KiB that an object's annotations may have."""
_WRITES_AT_ONCE = 8
_RETRY_SECONDS, _RESTING_SECONDS = 0.25, 5.0


class HistoryCarrier(Protocol):
    """What the autoscalers have learned, which goes with their shard."""

    def pack(self, shards: Collection[int]) -> Mapping[int, bytes]: ...

    def unpack(self, packed: bytes, *, age: float) -> None: ...


def distribute(holders: Sequence[str | None], members: Sequence[str]) -> list[str]:
    """Who should hold each shard. No share is more than one above another, and as few shards as possible move.

    Every replica works this out for itself. Where two views differ, the resource versions let only one claim succeed.
    """
    least, extra = divmod(len(holders), len(members))
    room = {member: least + (rank < extra) for rank, member in enumerate(sorted(members))}
    kept: list[str | None] = []
    for holder in holders:
        kept.append(holder if holder and room.get(holder) else None)
        if holder and kept[-1]:
            room[holder] -= 1
    takers = (member for member, count in room.items() for _ in range(count))
    return [holder or next(takers) for holder in kept]


@dataclass(slots=True)
class Shards:
    """The shards that this replica holds, each with its fence."""

    count: int
    held: dict[int, Fence] = field(default_factory=dict)


class ShardClaimer:
    """Keeps `shards` at this replica's share. `on_change` is called as soon as one has come or gone."""

    def __init__(
        self,
        shards: Shards,
        leases: Leases,
        membership: Membership,
        histories: HistoryCarrier,
        on_change: Callable[[], None],
    ) -> None:
        self._shards, self._leases, self._membership = shards, leases, membership
        self._histories, self._on_change = histories, on_change
        self._names = [f"{leases.name}-shard-{number}" for number in range(shards.count)]
        self._claims: dict[int, Lease] = {}
        self._overtaken: dict[int, Lease | None] = {}
        """The version of each that we have written over. The watch may show it for a while yet."""

    async def run(self) -> None:
        changed, failures, reported = self._leases.changes.subscribe(), RepeatFilter(), 0
        while True:
            changed.clear()
            try:
                has_moved = await self._step()
                failures.is_new(None)
            except KubeError as error:
                await failures.back_off("claiming or releasing a shard", error)
                continue
            if not has_moved and reported != len(self._claims):
                reported = len(self._claims)
                log.info("this replica holds %d of %s", reported, counted(self._shards.count, "shard"))
            await wait_at_most(changed, _RESTING_SECONDS if self._leases.watch.synced() else _RETRY_SECONDS)

    async def leave(self) -> None:
        """Release every shard. Call this after `run` has ended."""
        with contextlib.suppress(KubeError):  # They are free anyway once our own Lease has ended.
            await self._release(list(self._claims))

    async def _step(self) -> bool:
        identity, members = self._membership.identity, self._membership.members()
        seen = [self._leases.get(name) for name in self._names]
        self._overtaken = {number: lease for number, lease in self._overtaken.items() if lease is seen[number]}
        self._drop([number for number, claim in self._claims.items() if _is_lost(claim, seen[number], identity)])
        living = {it.identity for it in members}
        if not (self._membership.fence.held and self._leases.watch.synced() and identity in living):
            return False
        holders = [identity if number in self._claims else it.holder if it else None for number, it in enumerate(seen)]
        wanted = distribute(holders, _takers(members))
        surplus = [number for number in self._claims if wanted[number] != identity]
        claims = [
            number
            for number, lease in enumerate(seen)
            if number not in self._overtaken
            and self._should_claim(number, lease, is_wanted=wanted[number] == identity, living=living)
        ]
        await self._release(surplus)
        try:
            await _each(claims, lambda number: self._claim(number, seen[number], identity))
        finally:
            if claims:
                self._on_change()
        return bool(surplus or claims)

    def _should_claim(self, number: int, lease: Lease | None, *, is_wanted: bool, living: Collection[str]) -> bool:
        if number in self._claims:
            return lease is not None and lease.is_deleted
        # One that names us is from a write that failed or whose answer was lost, and nobody else can take it.
        return (lease is not None and lease.holder == self._membership.identity) or (
            is_wanted and (lease is None or lease.holder not in living)
        )

    async def _claim(self, number: int, base: Lease | None, identity: str) -> None:
        if (claim := await self._write(number, base, identity, None)) is None:
            return
        self._claims[number] = claim
        if base and (text := base.annotations.get(_HISTORY)):
            # The API server dated both writes, so the replicas' clocks need not agree.
            with contextlib.suppress(ValueError):
                self._histories.unpack(base64.b64decode(text), age=max(0, claim.written_at - base.written_at))
        membership = self._membership
        fence = Fence(lambda: membership.allowance() if membership.identity == identity else 0, is_open=True)
        self._shards.held.setdefault(number, fence)

    async def _release(self, numbers: Sequence[int]) -> None:
        if not numbers:
            return
        await asyncio.gather(*(self._shards.held[number].drain() for number in numbers))
        packed, claims = self._histories.pack(numbers), dict(self._claims)
        self._drop(numbers)

        async def release(number: int) -> None:
            history = base64.b64encode(packed[number]).decode() if number in packed else None
            await self._write(number, claims[number], "", history)

        await _each(numbers, release)

    async def _write(self, number: int, base: Lease | None, holder: str, history: str | None) -> Lease | None:
        """None if someone else has written it meanwhile."""
        seen, written = self._leases.get(name := self._names[number]), None
        try:
            written = await self._leases.write(name, base, holder, {_HISTORY: history})
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        if written or seen is base:
            self._overtaken[number] = seen if holder == "" else base
        return written

    def _drop(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            del self._claims[number]
            self._shards.held.pop(number).close()
        if numbers:
            self._on_change()


def _takers(members: Sequence[Member]) -> list[str]:
    return [it.identity for it in members if TAKES_ALL in it.annotations][:1] or [it.identity for it in members]


def _is_lost(claim: Lease, seen: Lease | None, identity: str) -> bool:
    return claim.holder != identity or (seen is not None and seen.version > claim.version and seen.holder != identity)


async def _each(numbers: Iterable[int], work: Callable[[int], Awaitable[None]]) -> None:
    """A few at a time, so that a renewal never has to queue. The first error is raised once all have been tried."""
    remaining, errors = iter(numbers), list[KubeError]()

    async def worker() -> None:
        for number in remaining:
            try:
                await work(number)
            except KubeError as error:
                errors.append(error)

    await asyncio.gather(*(worker() for _ in range(_WRITES_AT_ONCE)))
    if errors:
        raise errors[0]
