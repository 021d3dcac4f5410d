"""One RevisionSet: make its objects, let `upswell.revisions.rollout` decide, and store the result in status."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from upswell.api.draft import without_nulls
from upswell.api.revision_set import RevisionSetSpec, TrafficEntry, tag_service
from upswell.api.spec import Strategy
from upswell.cache.caches import Caches
from upswell.cache.revision_sets import RevisionSet
from upswell.control.interfaces import SplitView
from upswell.control.revisions import status
from upswell.control.revisions.children import Children, RefusedError
from upswell.control.revisions.observer import Observer
from upswell.control.scalers import MultiScaler
from upswell.kube.client import Json, KubeClient, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.resources import AUTOSCALERS, REVISION_SETS, SERVICES
from upswell.revisions.model import Observed, Plan, Revision, Stored
from upswell.revisions.rollout import Rollout
from upswell.runtime import conditions
from upswell.runtime.conditions import Condition, condition_of
from upswell.runtime.debounce import Debouncer
from upswell.runtime.events import EventRecorder
from upswell.runtime.retry import RepeatFilter

log = logging.getLogger(__name__)

_BUSY_SECONDS, _RESTING_SECONDS = 0.25, 1.0
_REFUSED_SECONDS = 5.0
_ECHO_SECONDS = 30.0
"""By then the watch has shown us our own write, so a stored status that differs is someone else's."""
_OUTAGE_SECONDS = 10.0
"""A new owner or a restarted activator is no reason to stop being Ready."""
_NEW_SERVICE_SECONDS = 2.0
"""The nodes' proxies need a moment for a new Service, and whoever waits for Ready calls it at once."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Asked:
    """What a spec asks for, with every revision named."""

    wanted: Mapping[str, int] | None = None
    """None if the spec cannot be carried out. `problem` then says why."""
    tags: Mapping[str, str] = field(default_factory=dict)
    latest: str | None = None
    problem: Condition | None = None


class RevisionSetReconciler:
    """Drives one RevisionSet's rollout. A new split takes effect only once status holds it."""

    def __init__(
        self,
        revision_set: RevisionSet,
        *,
        client: KubeClient,
        caches: Caches,
        scalers: MultiScaler,
        events: EventRecorder,
        view_split: Callable[[RevisionSet], SplitView],
    ) -> None:
        self.revision_set = revision_set
        self._client, self._caches, self._scalers, self._events = client, caches, scalers, events
        self._view_split, self._sets = view_split, caches.revision_sets
        self._children = Children(revision_set, client, self._sets, self._tell)
        self._observer, self._rollout = Observer(revision_set, caches, scalers), Rollout()
        self._refusal: tuple[int, float, Condition] | None = None
        self._capped_at: dict[str, int] = {}
        """The weight that each revision had when a move began to cap its count."""
        self._debouncer, self._written_at = Debouncer(), time.monotonic()
        self._outage_at, self._is_awake = -math.inf, True
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._task.cancel()
        self._sets.set_status(self.revision_set, None)
        self.revision_set.bounds, self.revision_set.owns_service = {}, False

    async def _run(self) -> None:
        failures, succeeded_at = RepeatFilter(), time.monotonic()
        while True:
            try:
                if self.revision_set.written_status is None:
                    await self._catch_up()
                await self._reconcile()
                failures.is_new(None)
                succeeded_at = time.monotonic()
            except Exception as error:
                if time.monotonic() - succeeded_at > _OUTAGE_SECONDS:  # A move that is stuck must not cap any count.
                    self.revision_set.bounds |= dict.fromkeys(self.revision_set.traffic)
                await failures.back_off(f"the RevisionSet {self.revision_set}", error)
            is_split = len(self.revision_set.traffic) != 1 and self._is_awake
            await asyncio.sleep(_BUSY_SECONDS if is_split or "move" in self.revision_set.status else _RESTING_SECONDS)

    async def _catch_up(self) -> None:
        """The watch may lack the last owner's last write, and the edit that it was carrying out."""
        body = await self._client.get(REVISION_SETS.path(*self.revision_set.identity[:2]))
        if is_same := body["metadata"]["uid"] == self.revision_set.identity.uid:
            self.revision_set.follow_spec(body)
        self._sets.set_status(self.revision_set, body.get("status", {}) if is_same else {})

    async def _reconcile(self) -> None:
        revision_set = self.revision_set
        generation, parsed, stored = revision_set.generation, revision_set.parsed, status.read_stored(revision_set)
        valid = conditions.valid_spec(parsed)
        if refusal := self._view_split(revision_set).refusal:
            revision_set.bounds, revision_set.owns_service = {}, False
            fields = status.stored_fields(replace(stored, move=None), revision_set.tags)
            await self._write(fields, generation, refusal, valid)
            return
        await self._children.refresh()
        asked = await self._carry_out(parsed.spec, generation) if parsed.spec else self._unchanged(valid)
        is_invalid = asked.problem is not None and asked.problem.reason == conditions.INVALID.reason
        spec = parsed.spec if parsed.spec and not is_invalid else status.read_settings(revision_set)
        revision_set.owns_service = revision_set.identity.name in self._sets.children(revision_set, SERVICES)
        made, view, now = self._children.revisions(), self._view_split(revision_set), time.monotonic()
        members = self._members(stored, asked, made)
        unseen = [it for it in members if not self._caches.autoscalers.named(revision_set.identity.namespace, it)]
        revisions = await self._observer.observe(members, made, view, now)
        await self._require_gone(it for it in unseen if it in stored.records and it not in revisions)
        self._is_awake = any(revision.replicas for revision in revisions.values())
        if missing := [name for name in (*(asked.wanted or ()), *asked.tags.values()) if name not in revisions]:
            problem = Condition(False, "UnknownRevision", f"the target of {missing[0]} is missing or cannot be read")
            asked = self._unchanged(asked.problem or problem)
        observed = Observed(
            spec=spec,
            revisions=revisions,
            wanted=asked.wanted,
            tagged=frozenset(asked.tags.values()),
            latest=asked.latest,
            made=frozenset(made),
            is_current=view.is_confirmed and self._caches.pod_watch.synced and self._sets.synced,
        )
        plan = self._rollout.step(stored, observed, now)
        fields = status.stored_fields(plan.stored, asked.tags) | status.settings_fields(spec)
        fields["latestRevision"] = asked.latest
        count = self._children.count()
        is_changed = any(fields[it] != revision_set.status.get(it, []) for it in ("traffic", "revisions"))
        ready = asked.problem or status.ready(plan, asked.tags, self._unserved(view, generation, is_changed, now))
        await self._write(fields | {"revisionCount": count or None}, generation, ready, valid)
        self._apply(stored, plan, now)
        if asked.wanted is not None and observed.is_current:
            await self._prune(spec, plan.stored, asked, {name: revisions[name] for name in made})

    # What the spec asks for.

    def _unchanged(self, problem: Condition) -> _Asked:
        return _Asked(
            tags=self.revision_set.tags, latest=self.revision_set.status.get("latestRevision"), problem=problem
        )

    async def _carry_out(self, spec: RevisionSetSpec, generation: int) -> _Asked:
        if self._refusal and self._refusal[0] == generation and time.monotonic() < self._refusal[1]:
            return self._unchanged(self._refusal[2])
        try:
            return await self._make_objects(spec)
        except RefusedError as error:
            is_ours_to_see = error.condition.reason == "UnknownRevision"  # Looking again then costs no call.
            self._refusal = generation, time.monotonic() + (0 if is_ours_to_see else _REFUSED_SECONDS), error.condition
            return self._unchanged(error.condition)

    async def _make_objects(self, spec: RevisionSetSpec) -> _Asked:
        revision_set, children, view = self.revision_set, self._children, self._view_split(self.revision_set)
        name = revision_set.identity.name

        async def sync_service(service: str, revision: str | None) -> None:
            known = view.revisions.get(revision or "")
            await children.sync_service(service, spec, known.targets if known else {})

        await sync_service(name, revision_set.busiest)
        try:
            latest = await children.make_latest(spec) if spec.template else None
        except RefusedError:  # The revisions that serve meanwhile still need their autoscalers.
            await children.sync_autoscalers(spec, None)
            raise
        await children.sync_autoscalers(spec, latest)
        wanted, tags = dict[str, int](), dict[str, str]()
        for entry in spec.traffic:
            revision = self._resolve(entry, latest, view)
            wanted[revision] = wanted.get(revision, 0) + entry.percent
            if entry.tag:
                tags[entry.tag] = revision
        for tag, revision in tags.items():
            await sync_service(tag_service(name, tag), revision)
        await children.delete_services(keep=[name, *(tag_service(name, tag) for tag in tags)])
        return _Asked(wanted=wanted, tags=tags, latest=latest)

    def _resolve(self, entry: TrafficEntry, latest: str | None, view: SplitView) -> str:
        name, made = entry.revision or latest or "", self._children.revisions()
        if name in made:
            return name
        namespace = self.revision_set.identity.namespace
        autoscaler, rival = self._caches.autoscalers.named(namespace, name), self._sets.set_of(namespace, name)
        spec, known = autoscaler.parsed.spec if autoscaler else None, view.revisions.get(name)
        service = spec.activation.service if spec and spec.activation else self.revision_set.identity.name
        if autoscaler is None:
            problem = (
                f"which does not exist; the revisions are {', '.join(made)}" if made else "which is no PodAutoscaler"
            )
        elif rival not in (None, self.revision_set):
            problem = f"which belongs to the RevisionSet {rival}"
        elif service != self.revision_set.identity.name and self._sets.is_controlled(SERVICES, namespace, service):
            problem = f"whose activation.service, {service}, is a tag's or another RevisionSet's"
        elif spec is None and name not in self.revision_set.traffic:
            problem = "whose own spec is invalid"
        elif spec and (spec.scaling_strategy is Strategy.HPA or spec.sub_target_selector):
            problem = "which uses the HPA strategy or a subTargetSelector, and so cannot follow a move"
        elif known and None in known.targets.values():
            problem = f"whose Service {service} has several ports, and not those that spec.ports names"
        else:
            return name
        raise RefusedError("UnknownRevision", f"spec.traffic names {name}, {problem}")

    def _members(self, stored: Stored, asked: _Asked, made: Collection[str]) -> list[str]:
        """A user's own PodAutoscaler is let go once the spec has dropped it and its traffic has moved."""
        is_kept = stored.move is not None or asked.wanted is None
        named = *made, *(stored.records if is_kept else stored.traffic), *(asked.wanted or ())
        return list(dict.fromkeys(named))

    async def _require_gone(self, names: Iterable[str]) -> None:
        """A new owner's watch can lack a user's own PodAutoscaler, which must not lose its traffic for that."""
        for name in names:
            with ignoring(404):
                await self._client.get(AUTOSCALERS.path(self.revision_set.identity.namespace, name))
                raise KubeError(f"the watch has yet to show the PodAutoscaler {name}")

    async def _prune(self, spec: RevisionSetSpec, stored: Stored, asked: _Asked, made: Mapping[str, Revision]) -> None:
        in_use = {*stored.traffic, *(asked.wanted or ()), asked.latest}
        unused = sorted((name for name in made if name not in in_use), key=lambda name: name == stored.previous)
        for name in unused[: max(0, len(unused) - spec.revision_history_limit)] if stored.move is None else ():
            if not (made[name].replicas or made[name].pods):
                await self._children.delete_revision(name)

    # What comes of it.

    def _unserved(self, view: SplitView, generation: int, is_changed: bool, now: float) -> Condition | None:
        """Why the activators cannot be said to serve the split. If it `is_changed`, it has yet to be stored."""
        before = condition_of(self.revision_set.status, conditions.READY)
        was_ready = (before.get("status"), before.get("observedGeneration")) == ("True", generation)
        unconfirmed = Condition(False, conditions.MOVING, "waiting for the activators to confirm the split")
        obstacle = unconfirmed if is_changed else view.outage or (None if view.is_confirmed else unconfirmed)
        if was_ready:
            return obstacle if self._debouncer.has_lasted("outage", bool(obstacle), _OUTAGE_SECONDS, now=now) else None
        self._debouncer.has_lasted("outage", False, 0, now=now)
        self._outage_at = now if view.outage else self._outage_at
        return obstacle or (unconfirmed if now - self._outage_at < _NEW_SERVICE_SECONDS else None)

    def _apply(self, before: Stored, plan: Plan, now: float) -> None:
        revision_set, traffic = self.revision_set, plan.stored.traffic
        known = {name: it for name, it in revision_set.bounds.items() if name in plan.stored.records}
        revision_set.bounds = known | dict(plan.bounds)
        capped_at, self._capped_at = self._capped_at, {}
        for name, bounds in revision_set.bounds.items():
            autoscaler = self._caches.autoscalers.named(revision_set.identity.namespace, name)
            if bounds and bounds.most is not None:
                self._capped_at[name] = capped_at.get(name, before.traffic.get(name, 0))
            elif name in capped_at and autoscaler and (scalers := self._scalers.sets.get(autoscaler.identity)):
                # Its windows still show the load of the share that it had before.
                if traffic.get(name, 0) < capped_at[name]:
                    scalers.forget_load()
                elif traffic.get(name, 0) > capped_at[name]:
                    scalers.distrust_history(now=now)
        if traffic != before.traffic:
            self._tell("TrafficMoved", f"the traffic now goes to {status.describe(traffic) or 'no revision'}")
        for name, record in plan.stored.records.items():
            was_rejected = name in before.records and before.records[name].rejected
            if record.rejected and not was_rejected and not record.wanted:  # Ready does not speak of it.
                self._tell("RevisionRejected", f"{name} was rejected, since {record.rejected}", is_fault=True)

    async def _write(self, fields: Json, generation: int, ready: Condition, valid: Condition) -> None:
        revision_set, before, now = self.revision_set, self.revision_set.status, time.monotonic()
        fields = fields | {"observedGeneration": generation}
        after = without_nulls(before | fields)
        after["conditions"] = status.condition_list(revision_set, generation, ready, valid)
        is_overwritten = now - self._written_at > _ECHO_SECONDS and revision_set.stored_status != before
        if after == before and not is_overwritten:
            return
        if await self._client.replace_status(REVISION_SETS, revision_set.identity, after):
            self._sets.set_status(revision_set, after)
            self._written_at = now
            if ready.reason != condition_of(before, conditions.READY).get("reason"):
                is_fault = not ready.holds and ready.reason != conditions.MOVING
                self._tell(ready.reason, ready.message, is_fault=is_fault)

    def _tell(self, reason: str, message: str, *, is_fault: bool = False) -> None:
        namespace, name, _ = self.revision_set.identity
        self._events.record(self.revision_set.subject, reason, message, warning=is_fault)
        fields = {"namespace": namespace, "name": name, "event": "revision_set", "reason": reason}
        level = logging.WARNING if is_fault else logging.INFO
        log.log(level, "the RevisionSet %s: %s", self.revision_set, message, extra={"fields": fields})
