"""Which replicas are alive, and which of them leads.

Each replica renews a Lease of its own. It may write for RENEW_DEADLINE seconds from the moment that it *sent* a
renewal. Another revokes that Lease once it has *seen* it unchanged for DURATION, which is longer, and the resource
version makes that fail if there has been a renewal after all. No wall clocks are compared. A revoked identity is never
used again, so all that it held is free from then on.

The installation's own Lease names the leader, and offers a number of shards. A replica takes part only under an offer
of the number that it was started with. Any other waits, as one of the first release does, until that Lease is vacant or
has been unchanged for INSTALLATION_DURATION. So all who take part renew it too, and only the last of them vacates it.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import Gauge

from upswell.api.autoscaler import GROUP
from upswell.control.sharding.leases import Lease, Leases
from upswell.kube.client import ApiError, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.fence import Fence
from upswell.runtime.retry import wait_at_most

log = logging.getLogger(__name__)

WATCHED_NAMESPACES = f"{GROUP}/namespaces"
"""The annotation by which a Lease tells other installations where its holder acts: a list with commas, or `*`."""
_OFFERED_SHARDS, _OFFERED_BY = f"{GROUP}/shards", f"{GROUP}/shards-offered-by"
"""The first release keeps the annotations that it finds, so an offer names the holder that made it."""
DURATION, RENEW_DEADLINE, _RENEW_EVERY = 7, 5.0, 2.0
INSTALLATION_DURATION, _INSTALLATION_RENEW_DEADLINE, _RENEW_INSTALLATION_EVERY = 15, 12.0, 4.0
_LAPSE_SECONDS = 5.0
"""For so long after its deadline, a replica only stops writing. Then it lets go of its activators too."""
_RETRY_SECONDS = 0.5
_CONFLICT_TRIES = 3
_REFUSING = Gauge("upswell_shards_refused", "1 while the leader offers another number of shards than this replica has.")


class Member(NamedTuple):
    """A replica that takes part. `annotations` are what it tells the others."""

    identity: str
    annotations: dict[str, str]


class Membership:
    """This replica's place among the others. `watched` is Options.namespaces."""

    def __init__(self, leases: Leases, shard_count: int, watched: tuple[str, ...]) -> None:
        self.identity = _new_identity()
        self.shard_count = shard_count
        self.fence = Fence(self.allowance)
        """Open while this replica takes part."""
        self.leadership = Fence(self.allowance)
        self._leases = leases
        self._watched = ",".join(watched) or "*"
        self._names = [f"{leases.name}-replica-{number}" for number in range(shard_count)]
        self._own: Lease | None = None
        self._installation: Lease | None = None
        self._annotations: dict[str, str | None] = {}
        self._renewed_at = self._installation_renewed_at = -math.inf
        self._connected_at = time.monotonic()
        """Silence from before this may have been our own, or the API server's."""
        self._has_news = asyncio.Event()
        self._last_report = ""

    def allowance(self) -> float:
        until = min(self._renewed_at + RENEW_DEADLINE, self._installation_renewed_at + _INSTALLATION_RENEW_DEADLINE)
        return until - time.monotonic()

    def members(self) -> list[Member]:
        """As the watch shows them, this replica included. A write that lands late can give one a second Lease."""
        oldest_first = sorted((lease for _, lease in self._held_leases()), key=lambda lease: lease.version)
        return [Member(*it) for it in sorted({lease.holder: lease.annotations for lease in oldest_first}.items())]

    def announce(self, key: str, text: str | None) -> None:
        """Tell the others, at once, through our own Lease."""
        if self._annotations.get(key) != text:
            self._annotations[key] = text
            self._has_news.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_renewing())
            tasks.create_task(self._keep_watching())

    async def leave(self) -> None:
        """Let the others take over at once. Call this after `run` has ended, and after our last other write."""
        had_joined = self._own is not None
        try:
            await self._withdraw()
            for _ in range(_CONFLICT_TRIES if had_joined else 0):
                with ignoring(409):
                    await self._vacate_if_last()
                    break
        except KubeError as error:
            log.warning("cannot hand over the Lease, so it runs out within %d s: %s", INSTALLATION_DURATION, error)

    async def _keep_renewing(self) -> None:
        while True:
            self._has_news.clear()
            try:
                await self._renew()
            except KubeError as error:
                if not (isinstance(error, ApiError) and error.status == 409):
                    self._report(logging.WARNING, f"cannot use the Lease {self._name}: {error}")
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            rest = self._renewed_at + _RENEW_EVERY - time.monotonic()
            await wait_at_most(self._has_news, rest if self._own else _RETRY_SECONDS)

    async def _renew(self) -> None:
        was_held = self.allowance() > 0
        if not was_held:  # After a lapse, as when the process was frozen, our copies prove nothing.
            self._installation = await self._leases.read(self._leases.name, self._installation)
            if not self._may_take_part():
                await self._withdraw()
                return
        await self._renew_own(is_sure=was_held)
        is_due = time.monotonic() - self._installation_renewed_at > _RENEW_INSTALLATION_EVERY - _RETRY_SECONDS
        if self._own and (is_due or not was_held):
            await self._renew_installation()
        if self._own and self.allowance() > 0:
            self.fence.open()
            self._follow_leader()
            if not was_held:
                self._leases.changes.notify()

    async def _renew_own(self, *, is_sure: bool) -> None:
        if self._own and not is_sure:
            await self._check_own()
        if self._own is None:
            if not (free := await self._vacant_lease()):
                message = f"standing by: there are more replicas than the {self.shard_count} shards"
                self._report(logging.INFO, message)
                return
            name, base = free
        else:
            name, base = self._own.body["metadata"]["name"], self._own
        sent_at, identity = time.monotonic(), self.identity
        # What its last holder announced is not ours to repeat.
        annotations = {**dict.fromkeys(base.annotations if base and not self._own else ()), **self._annotations}
        try:
            written = await self._leases.write(name, base, identity, annotations, seconds=DURATION)
        except ApiError as error:
            if error.status in (404, 409) and self._own:
                await self._check_own()
            raise
        if identity == self.identity:
            self._connected_at = self._connected_at if self.allowance() > 0 else time.monotonic()
            self._own, self._renewed_at = written, sent_at

    async def _check_own(self) -> None:
        assert self._own is not None
        lease = await self._leases.read(self._own.body["metadata"]["name"])
        if lease and lease.holder == self.identity:
            self._own = lease
        else:
            log.warning("this replica's Lease has run out, so others have its shards; it joins them again")
            self._end()

    async def _vacant_lease(self) -> tuple[str, Lease | None] | None:
        """One that names us already is from a write whose answer was lost."""
        await self._leases.watch.complete.wait()
        leases = [(name, self._leases.get(name)) for name in self._names]
        ours = (it for it in leases if it[1] and it[1].holder == self.identity)
        return next(ours, None) or next((it for it in leases if not (it[1] and it[1].holder)), None)

    async def _renew_installation(self) -> None:
        name, seen = self._leases.name, self._leases.get(self._leases.name)
        if seen and self._installation and seen.version > self._installation.version:
            self._installation = seen
        for _ in range(_CONFLICT_TRIES):
            if not self._may_take_part():
                await self._withdraw()
                return
            sent_at, lease = time.monotonic(), self._installation
            with ignoring(404, 409):
                await self._write_installation(
                    lease, lease.holder if lease and self._is_offered(lease) else self.identity
                )
                self._installation_renewed_at = sent_at
                return
            self._installation = await self._leases.read(name, lease)

    async def _write_installation(self, base: Lease | None, holder: str) -> None:
        offer = {_OFFERED_SHARDS: str(self.shard_count), _OFFERED_BY: holder}
        offer |= {WATCHED_NAMESPACES: self._watched} if holder == self.identity else {}
        name = self._leases.name
        self._installation = await self._leases.write(name, base, holder, offer, seconds=INSTALLATION_DURATION)

    def _is_offered(self, lease: Lease) -> bool:
        return _offer(lease) == str(self.shard_count)

    def _may_take_part(self) -> bool:
        lease = self._installation
        _REFUSING.set(0)
        if lease is None or not lease.holder or self._is_offered(lease):
            return True
        if time.monotonic() - lease.seen_at > max(
            INSTALLATION_DURATION, lease.body["spec"].get("leaseDurationSeconds", 0)
        ):
            return True
        if offer := _offer(lease):
            _REFUSING.set(1)
            message = (
                f"standing by: this replica has --shards={self.shard_count}, and those that act have {offer:.10}; "
                "it takes over when the last of them has stopped"
            )
            self._report(logging.WARNING, message)
        else:
            self._report(logging.INFO, f"standing by: {lease.holder} is the leader, and offers no shards")
        return False

    def _follow_leader(self) -> None:
        holder = self._installation.holder if self._installation else ""
        if holder == self.identity:
            self.leadership.open()
            self._report(logging.INFO, f"leading as {self.identity}, on the Lease {self._name}")
        else:
            self.leadership.close()
            self._report(logging.INFO, f"taking part as {self.identity}; {holder} is the leader")

    async def _keep_watching(self) -> None:
        changed = self._leases.changes.subscribe()
        while True:
            changed.clear()
            if self.allowance() < -_LAPSE_SECONDS and self.fence.is_open:
                log.warning("this replica has been unable to renew its Lease, and has stopped acting until it can")
                self.leadership.close()
                self.fence.close()
                self._last_report = ""
            rest = _RENEW_EVERY
            with contextlib.suppress(KubeError):  # Another replica was quicker, or the renewals will name the fault.
                rest = await self._replace_the_silent()
            await wait_at_most(changed, rest)

    async def _replace_the_silent(self) -> float:
        """Returns the seconds until a Lease could next run out."""
        waits_for_a_vacancy = self._own is None and self._installation is not None and self._may_take_part()
        if not (self.fence.held or waits_for_a_vacancy):
            return _RENEW_EVERY
        rest = _RENEW_EVERY
        for name, lease in [it for it in self._held_leases() if it[1].holder != self.identity]:
            if (left := max(lease.seen_at, self._connected_at) + DURATION - time.monotonic()) <= 0:
                await self._leases.write(name, lease, "")
                log.warning("the replica %s has been silent for %d s, so its shards are free", lease.holder, DURATION)
            else:
                rest = min(rest, left)
        await self._succeed_the_leader()
        return rest

    async def _succeed_the_leader(self) -> None:
        """Only the first of the living tries, which spares the others a conflict."""
        lease, living = self._leases.get(self._leases.name), [it.identity for it in self.members()]
        if (
            self.fence.held
            and lease
            and self._is_offered(lease)
            and lease.holder not in living
            and living[:1] == [self.identity]
        ):
            await self._write_installation(lease, self.identity)
            self._follow_leader()

    def _held_leases(self) -> Iterator[tuple[str, Lease]]:
        return ((name, lease) for name in self._names if (lease := self._leases.get(name)) and lease.holder)

    def _end(self) -> None:
        self.leadership.close()
        self.fence.close()
        self.identity, self._own = _new_identity(), None
        self._renewed_at = self._installation_renewed_at = -math.inf
        self._leases.changes.notify()

    async def _withdraw(self) -> None:
        if (own := self._own) is None:
            return
        name, identity = own.body["metadata"]["name"], self.identity
        self._end()
        # A renewal that was cancelled in flight can still land, and cause a conflict.
        for _ in range(_CONFLICT_TRIES):
            with ignoring(409):
                if (lease := await self._leases.read(name)) and lease.holder == identity:
                    await self._leases.write(name, lease, "", dict.fromkeys(lease.annotations))
                return

    async def _vacate_if_last(self) -> None:
        """One that joins after our list must renew this Lease before it acts, and then our write fails."""
        lease = await self._leases.read(self._leases.name)
        if lease and self._is_offered(lease) and not any(it.holder for it in await self._leases.list(self._names)):
            await self._leases.write(self._leases.name, lease, "", seconds=INSTALLATION_DURATION)
            log.info("handed over the Lease %s", self._name)

    @property
    def _name(self) -> str:
        return f"{self._leases.namespace}/{self._leases.name}"

    def _report(self, level: int, message: str) -> None:
        if message != self._last_report:
            self._last_report = message
            log.log(level, "%s", message)


def _offer(lease: Lease) -> str | None:
    is_current = lease.holder and lease.annotations.get(_OFFERED_BY) == lease.holder
    return lease.annotations.get(_OFFERED_SHARDS) if is_current else None


def _new_identity() -> str:
    return f"{socket.gethostname()}_{secrets.token_hex(4)}"
