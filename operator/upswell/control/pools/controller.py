"""Finds each CapacityPool's members, and keeps dividing the pools in this replica's shards."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from upswell.api.capacity_pool import PoolSpec, overlap_problem
from upswell.api.clock import timestamp
from upswell.api.spec import Strategy
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.pools import Pool
from upswell.cache.targets import Target
from upswell.control.installations import Installations
from upswell.control.interfaces import Placer, SleepView
from upswell.control.pools.division import Division
from upswell.control.pools.members import TrackedMember
from upswell.control.pools.templates import PodShape, Templates
from upswell.control.recorder import Recorder
from upswell.control.sharding.ownership import Ownership
from upswell.kube.client import Json, KubeClient
from upswell.kube.fence import Fence, run_fenced
from upswell.kube.resources import CAPACITY_POOLS
from upswell.runtime import conditions
from upswell.runtime.conditions import Condition
from upswell.runtime.retry import RepeatFilter, wait_at_most

_CONTENDED_SECONDS, _RESTING_SECONDS = 0.25, 1.0
_REST_RATIO = 9
"""After each division we rest this many times as long as it took, so a huge pool takes a tenth of the CPU at most."""
_BLIND_SECONDS = 30.0
_STATUS_SECONDS = 1.0
_MOST_MEMBERS = 1000
_STALE = Condition(False, "StaleView", "the operator's view of the cluster is not current, so no pod is taken")


class PoolController:
    """Acts on a member's count through its grant, which its own autoscaler and lifecycle apply.

    `watched` are the namespaces of this installation, or empty for all.
    """

    def __init__(
        self,
        *,
        client: KubeClient,
        caches: Caches,
        placer: Placer,
        recorder: Recorder,
        installations: Installations,
        ownership: Ownership,
        watched: tuple[str, ...],
        view_sleep: Callable[[Autoscaler], SleepView],
    ) -> None:
        self.divisions: dict[Pool, Division] = {}
        self._client, self._caches, self._pools, self._placer = client, caches, caches.pools, placer
        self._installations, self._ownership, self._watched = installations, ownership, watched
        self._new_division: Callable[[Pool], Division] = lambda pool: Division(
            pool, caches, placer.cluster, recorder, view_sleep
        )
        self._templates = Templates(client, caches)
        self._targets: dict[Autoscaler, Target] = {}
        self._members: dict[tuple[Pool, Autoscaler], TrackedMember] = {}
        self._has_new_target = asyncio.Event()
        self._divided_at = -math.inf
        caches.autoscalers.subscribe(self._pools.forget)
        ownership.subscribe(self._drop_others)

    async def run(self) -> None:
        """Runs for as long as this replica takes part."""
        self._divided_at = time.monotonic()
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in self._keep_dividing, self._keep_reading, self._keep_writing:
                    tasks.create_task(loop())
        finally:
            for pool in list(self.divisions):
                self._drop(pool)
            self._targets, self._members = {}, {}
            self._templates.retain(())
            for autoscaler in self._caches.autoscalers:
                self._pools.forget(autoscaler)

    def _drop_others(self) -> None:
        """At once, or a grant could outlast the divisions of another replica."""
        for pool in [it for it in self.divisions if not self._is_ours(it)]:
            self._drop(pool)
        for key in [key for key in self._members if key[0] not in self.divisions]:
            del self._members[key]
            self._pools.forget(key[1])
        # The next owner may change their counts, so they are read again if they come back.
        for autoscaler in [it for it in self._targets if not self._ownership.of_autoscaler(it)]:
            del self._targets[autoscaler]
            self._pools.forget(autoscaler)
        self._templates.retain(self._targets.values())
        self._pools.changed.set()

    def _drop(self, pool: Pool) -> None:
        del self.divisions[pool]
        pool.status = {}  # Another replica will write a newer one.

    async def _keep_dividing(self) -> None:
        failures = RepeatFilter()
        while True:
            self._pools.changed.clear()
            began = time.monotonic()
            try:
                self._divide_all(began)
            except Exception as error:
                self._go_on_blind(began)
                await failures.back_off("dividing the CapacityPools", error)
            await asyncio.sleep(_REST_RATIO * (time.monotonic() - began))
            is_contended = any(division.is_contended for division in self.divisions.values())
            await wait_at_most(self._pools.changed, _CONTENDED_SECONDS if is_contended else _RESTING_SECONDS)

    def _divide_all(self, now: float) -> None:
        pools = [pool for pool in self._pools if self._is_ours(pool)]
        for pool in self.divisions.keys() - {*pools}:
            self._drop(pool)
        if not (pools or self._targets):
            self._divided_at = now
            return
        problems = {pool: self._problem(pool, pools) for pool in pools}
        sound = [(it, it.parsed.spec) for it in pools if it.parsed.spec and not problems[it]]
        members = self._find_members(sound, now)
        is_current = self._placer.synced and self._caches.pod_watch.synced and self._pools.synced
        for pool in pools:
            division = self.divisions[pool] = self.divisions.get(pool) or self._new_division(pool)
            if (problem := problems[pool]) or pool.parsed.spec is None:
                division.skip(is_sound=False)
                self._describe(pool, {}, problem or _STALE)
            elif not is_current:
                division.skip(is_sound=True)
                if now - self._divided_at > _BLIND_SECONDS:
                    self._describe(pool, pool.status or pool.stored_status, _STALE)
            elif not self._awaits_members(division, pool.parsed.spec, now):
                self._describe(pool, *division.divide(pool.parsed.spec, members[pool], now))
        if is_current:
            self._divided_at = now
        else:
            self._go_on_blind(now)

    def _go_on_blind(self, now: float) -> None:
        """Yields are called off. If that lasts, the scheduler alone must decide, unless a limit is at stake."""
        for pool, autoscaler in self._members:
            grant, is_limited = (
                self._pools.grant_of(autoscaler),
                pool.parsed.spec and pool.parsed.spec.limit is not None,
            )
            if now - self._divided_at > _BLIND_SECONDS and not is_limited:
                self._pools.set_grant(autoscaler, None)
            elif grant and grant.pods is not None:
                why = f"the CapacityPool {grant.pool} waits for a current view of the cluster"
                self._pools.set_grant(
                    autoscaler, replace(grant, pods=None, why=why, leaving=frozenset(), interrupts=False)
                )

    # Pools and their members.

    def _is_ours(self, pool: Pool) -> bool:
        """A pool of namespaces that are all another installation's is left to that one."""
        spec = pool.parsed.spec
        is_served = spec is None or any(self._acts_in(namespace) for namespace in spec.namespaces)
        return is_served and self._fence_of(pool) is not None

    def _fence_of(self, pool: Pool) -> Fence | None:
        return self._ownership.of_pool(pool.identity.name, pool.parsed.spec.namespaces if pool.parsed.spec else ())

    def _acts_in(self, namespace: str) -> bool:
        return (not self._watched or namespace in self._watched) and self._installations.acts_in(namespace)

    def _problem(self, pool: Pool, pools: Sequence[Pool]) -> Condition | None:
        """With any of these, its members scale by themselves."""
        if (spec := pool.parsed.spec) is None:
            return Condition(False, conditions.INVALID.reason, "; ".join(pool.parsed.errors))
        if not all(map(self._acts_in, spec.namespaces)):
            return Condition(False, "NotWatched", "one installation must serve all of the pool's namespaces")
        for other in pools:
            if other is not pool and other.parsed.spec and (namespace := spec.overlap(other.parsed.spec)):
                return Condition(False, "Overlap", overlap_problem(other.identity.name, spec.resource, namespace))
        return None

    def _find_members(self, pools: Sequence[tuple[Pool, PoolSpec]], now: float) -> dict[Pool, list[TrackedMember]]:
        """An autoscaler that could be in several pools is in the oldest."""
        before, self._members, targets = self._members, {}, dict[Autoscaler, Target]()
        found: dict[Pool, list[TrackedMember]] = {pool: [] for pool, _ in pools}
        by_namespace: dict[str, list[tuple[Pool, PoolSpec]]] = {}
        for pool, spec in pools:
            for namespace in spec.namespaces:
                by_namespace.setdefault(namespace, []).append((pool, spec))
        stored_sizes = dict(entry for pool, spec in pools for entry in _stored_sizes(pool, spec))
        for autoscaler in self._caches.autoscalers:
            # kopf can deliver a new one before our own watch does, and it must not be exempt when that catches up.
            namespace = autoscaler.identity.namespace
            is_ours = self._pools.covers(namespace) and self._ownership.of_autoscaler(autoscaler)
            if not (is_ours and self._caches.autoscalers.exists(autoscaler)):
                self._pools.forget(autoscaler)
                continue
            if namespace in by_namespace and (target := self._target_of(autoscaler)):
                targets[autoscaler] = target
                if target not in self._templates:
                    self._has_new_target.set()
                if self._templates.is_unknown(target):
                    self._pools.forget(autoscaler)
                    continue
                shape = self._templates.get(target)
                if shape is None and (size := stored_sizes.get(str(autoscaler))):
                    shape = PodShape.asking_for(namespace, *size)
                if shape and (
                    home := next((it for it, spec in by_namespace[namespace] if shape.belongs_to(spec)), None)
                ):
                    member = before.get((home, autoscaler)) or TrackedMember(autoscaler, target, shape)
                    member.follow(target, shape, has_caught_up=self._templates.has_caught_up(target), now=now)
                    found[home].append(self._members.setdefault((home, autoscaler), member))
                    continue
            self._pools.set_grant(autoscaler, None)
        self._targets = targets
        return found

    def _awaits_members(self, division: Division, spec: PoolSpec, now: float) -> bool:
        """After a change of owner or of spec, a member that was left out would lose its pods' share to the others.

        A target that cannot be read, or whose controller may still create pods for an earlier count, holds the pool
        up only if status has it as a member.
        """
        if not division.may_wait_for_members(now):
            return False
        earlier = {member["name"] for member in division.pool.stored_status.get("members", ())}
        return any(
            target not in self._templates or (str(autoscaler) in earlier and self._templates.will_read_again(target))
            for autoscaler, target in self._targets.items()
            if autoscaler.identity.namespace in spec.namespaces
        )

    def _target_of(self, autoscaler: Autoscaler) -> Target | None:
        """None if it does not set its target's count in whole pods, so that a grant could do nothing."""
        spec, cache = autoscaler.parsed.spec, self._caches.autoscalers
        if spec is None or spec.paused or spec.scaling_strategy is Strategy.HPA or spec.sub_target_selector:
            return None
        target = self._targets.get(autoscaler)
        if target is None or target.ref != spec.scale_target_ref:
            target = self._caches.targets.get(autoscaler.identity.namespace, spec.scale_target_ref)
        has_rival = cache.older_rival(autoscaler) or self._caches.hpas.other_on(target.ref, autoscaler.identity)
        is_grouped = target.scale is not None and target.scale.pods_per_replica > 1
        return None if has_rival or is_grouped else target

    async def _keep_reading(self) -> None:
        while True:
            self._has_new_target.clear()
            await self._templates.refresh(list(self._targets.values()))
            await wait_at_most(self._has_new_target, _RESTING_SECONDS)

    # Status.

    def _describe(self, pool: Pool, figures: Json, ready: Condition) -> None:
        # Those that are short of pods matter most, so they are the ones that are kept in a list that is cut.
        members = sorted(figures.get("members", ()), key=lambda it: (it["granted"] >= it["wanted"], it["name"]))
        before = (pool.status or pool.stored_status).get("conditions", ())
        now = timestamp(time.time())
        pool.status = figures | {
            "observedGeneration": pool.generation,
            "members": sorted(members[:_MOST_MEMBERS], key=lambda it: it["name"]),
            "conditions": conditions.to_json({conditions.READY: ready}, before, generation=pool.generation, now=now),
        }

    async def _keep_writing(self) -> None:
        failures = RepeatFilter()
        while True:
            for pool in list(self.divisions):
                if pool.status and pool.status != pool.stored_status:
                    write = partial(self._client.replace_status, CAPACITY_POOLS, pool.identity, pool.status)
                    try:
                        await run_fenced(partial(self._fence_of, pool), write)
                    except Exception as error:
                        await failures.back_off(f"the status of the CapacityPool {pool.identity.name}", error)
            await asyncio.sleep(_STATUS_SECONDS)


def _stored_sizes(pool: Pool, spec: PoolSpec) -> Iterator[tuple[str, tuple[str, float]]]:
    """Status is all that a new owner has of a member that has neither a template nor a pod."""
    for member in pool.stored_status.get("members", ()):
        if size := member.get("podSize"):
            yield member["name"], (spec.resource, size)
