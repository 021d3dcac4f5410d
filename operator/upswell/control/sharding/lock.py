"""A Lease that lets one replica at a time use room on the nodes."""

import asyncio
import contextlib
import math
import time
from collections.abc import Hashable, Iterator
from typing import Protocol

from upswell.api.autoscaler import GROUP
from upswell.control.sharding.leases import Lease, Leases
from upswell.control.sharding.membership import Membership
from upswell.kube.client import ApiError, KubeError
from upswell.runtime.retry import RepeatFilter, wait_at_most

_PODS_VERSION = f"{GROUP}/pods-version"
_MUST_LIST = f"{GROUP}/bindings-unseen"
"""A binding's answer has no version. If our watch has yet to show one, the next holder lists the bound pods."""
_SETTLE_SECONDS = 5.0
"""How long we wait for our watch before we release it. By then a write whose answer was lost has been looked up."""
_POLL_SECONDS, _RESTING_SECONDS = 0.01, 5.0
_STALEST_SECONDS = 40.0
"""No watch that counts as current is further behind. After a restore of etcd, a version might never be reached."""


class PodView(Protocol):
    """What this replica knows of the pods."""

    @property
    def version(self) -> int:
        """That of the latest pod that it has seen or created."""

    @property
    def awaits_own_pods(self) -> bool:
        """Whether the watch has yet to show a pod that we have placed."""

    def has_reached(self, version: int) -> bool: ...

    async def reserve_bound_pods(self) -> None: ...


class Lock:
    """A lock that is held on behalf of this replica's users. Where there are no other replicas, it is always held."""

    def __init__(self) -> None:
        self._users: dict[Hashable, float] = {}
        self._changed = asyncio.Event()

    @property
    def held(self) -> bool:
        return True

    def want(self, user: Hashable, seconds: float = math.inf) -> None:
        self._users[user] = time.monotonic() + seconds
        self._changed.set()

    def release(self, user: Hashable) -> None:
        if self._users.pop(user, None):
            self._changed.set()

    @contextlib.contextmanager
    def wanted(self) -> Iterator[None]:
        self.want(user := object())
        try:
            yield
        finally:
            self.release(user)

    async def wait(self, seconds: float) -> bool:
        """Whether it is held within so many seconds."""
        deadline = time.monotonic() + seconds
        while not self.held and time.monotonic() < deadline:  # noqa: ASYNC110 (a watch's progress has no signal)
            await asyncio.sleep(_POLL_SECONDS / 5)
        return self.held

    async def run(self, pods: PodView) -> None:
        return


class LeaseLock(Lock):
    """Whoever releases it notes how far it has seen the pods, and the next holder waits until it has seen as much.

    So each knows of the pods that the others have placed, and no replica depends on the leader for a wake-up.
    """

    def __init__(self, leases: Leases, membership: Membership, purpose: str) -> None:
        super().__init__()
        self._leases, self._membership, self._name = leases, membership, f"{leases.name}-{purpose}"
        self._changed = leases.changes.subscribe()
        self._own: Lease | None = None
        self._has_caught_up = self._must_list = False
        self._unwanted_since = math.inf

    @property
    def held(self) -> bool:
        return self._has_caught_up and self._is_ours and self._membership.fence.held

    @property
    def _is_ours(self) -> bool:
        return self._own is not None and self._own.holder == self._membership.identity

    async def run(self, pods: PodView) -> None:
        failures = RepeatFilter()
        while True:
            self._changed.clear()
            self._users = {user: until for user, until in self._users.items() if until > time.monotonic()}
            try:
                is_waiting = self._membership.fence.held and await self._step(pods)
            except KubeError as error:
                if not (isinstance(error, ApiError) and error.status in (404, 409)):
                    await failures.back_off(f"the Lease {self._name}", error)
                await wait_at_most(self._changed, 10 * _POLL_SECONDS)
                continue
            expiry = min(self._users.values(), default=math.inf) - time.monotonic()
            await wait_at_most(self._changed, _POLL_SECONDS if is_waiting else min(expiry, _RESTING_SECONDS))

    async def _step(self, pods: PodView) -> bool:
        """True if it waits for the watch of pods."""
        identity, living = self._membership.identity, {it.identity for it in self._membership.members()}
        is_wanted = bool(self._users) or living == {identity}
        if self._own and self._is_ours:
            return await self._keep_or_release(self._own, pods, is_wanted=is_wanted)
        seen = self._leases.get(self._name)
        holder = seen.holder if seen else ""
        # One that names us is from a write that failed or whose answer was lost, and nobody else can take it.
        should_acquire = holder == identity or (is_wanted and holder not in living)
        if not (should_acquire and identity in living and self._leases.watch.synced()):
            return False
        await self._acquire(seen, pods)
        return True

    async def _acquire(self, seen: Lease | None, pods: PodView) -> None:
        self._has_caught_up, self._unwanted_since = False, math.inf
        self._must_list = seen is not None and (bool(seen.holder) or _MUST_LIST in seen.annotations)
        self._own = await self._leases.write(self._name, seen, self._membership.identity)
        await self._catch_up(self._own, pods)

    async def _keep_or_release(self, own: Lease, pods: PodView, *, is_wanted: bool) -> bool:
        if not self._has_caught_up:
            await self._catch_up(own, pods)
        if is_wanted:
            self._unwanted_since = math.inf
            return not self._has_caught_up
        self._unwanted_since = min(self._unwanted_since, time.monotonic())
        if pods.awaits_own_pods and time.monotonic() - self._unwanted_since < _SETTLE_SECONDS:
            return True
        self._own = None
        version = pods.version if self._has_caught_up else max(pods.version, _version_in(own))
        must_list = pods.awaits_own_pods or self._must_list
        notes = {_PODS_VERSION: str(version), _MUST_LIST: "true" if must_list else None}
        await self._leases.write(self._name, own, "", notes)
        return False

    async def _catch_up(self, own: Lease, pods: PodView) -> None:
        if self._must_list:
            await pods.reserve_bound_pods()
            self._must_list = False
        self._has_caught_up = pods.has_reached(_version_in(own)) or time.monotonic() - own.seen_at > _STALEST_SECONDS


def _version_in(lease: Lease) -> int:
    return int(text) if (text := lease.annotations.get(_PODS_VERSION, "")).isdecimal() else 0
