"""The PodAutoscalers that exist, and which of them acts on each target.

kopf's handlers feed it. A metadata watch of our own checks them, because kopf misses deletions across a relist
and can deliver an old object's events after those of its successor.
"""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from upswell.api.autoscaler import KIND, Parsed, parse_autoscaler
from upswell.api.native import LAST_APPLIED
from upswell.api.revision_set import SET_LABEL, applies_to_a_revision
from upswell.api.schedules import Schedule
from upswell.api.spec import Spec
from upswell.api.target import RoleMode, TargetRef
from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.kube.resources import AIBRIX_AUTOSCALERS, AUTOSCALERS, Resource
from upswell.kube.watches import Subscription, Watches
from upswell.runtime.conditions import CONFLICT
from upswell.runtime.events import Subject

_UNCONFIRMED_SECONDS = 60.0
_arrivals = itertools.count()

TargetKey = tuple[str, str, str, str]
"""A target's namespace, group, kind and name."""
ObjectKey = tuple[str, str, str]
"""A PodAutoscaler's API version, namespace and name."""


@dataclass(slots=True, eq=False)
class Autoscaler:
    """One PodAutoscaler. The object stays the same through edits, and `parsed` is replaced by each."""

    resource: Resource
    identity: Identity
    created: str
    generation: int
    parsed: Parsed
    stored_status: Json
    target: TargetRef | None = None
    """What it names, even if the rest of its spec is invalid."""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    deleting: bool = False
    has_namesake: bool = False
    """One of AIBrix's objects, beside one of ours with the same name."""
    history: list[Json] = field(default_factory=list)
    """The latest changes of count, which status shows."""
    changes: dict[str, int] = field(default_factory=lambda: {"up": 0, "down": 0})
    arrival: int = field(default_factory=lambda: next(_arrivals))
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def subject(self) -> Subject:
        return Subject(self.resource.api_version, KIND, *self.identity)

    @property
    def is_aibrix(self) -> bool:
        return self.resource == AIBRIX_AUTOSCALERS

    @property
    def key(self) -> ObjectKey:
        return self.resource.api_version, self.identity.namespace, self.identity.name

    @property
    def distinct_name(self) -> str:
        """For logs and metrics."""
        return f"{self.identity.name}@aibrix" if self.has_namesake else self.identity.name

    @property
    def spec_now(self) -> Spec | None:
        """With the bounds of the schedule in force."""
        spec = self.parsed.spec
        return spec.during(spec.schedule_at(time.time())) if spec and spec.schedules else spec

    @property
    def off_schedule(self) -> Schedule | None:
        """The schedule that has the target switched off now. A pause suspends it."""
        spec = self.parsed.spec
        schedule = spec.schedule_at(time.time()) if spec and spec.schedules and not spec.paused else None
        return schedule if schedule and schedule.switches_off else None

    @property
    def role(self) -> str | None:
        """The only part of its target that it means to scale."""
        part = self.parsed.spec.sub_target_selector if self.parsed.spec else None
        return part.role_name if part and part.mode is RoleMode.POOL else None

    @property
    def target_key(self) -> TargetKey | None:
        return (self.identity.namespace, *self.target.identity) if self.target else None

    @property
    def claims_target(self) -> bool:
        return self.parsed.spec is not None and not self.deleting

    @property
    def precedence(self) -> tuple[str, bool, int]:
        """The lowest wins. Creation times have whole seconds, and in a tie the one that has been acting stays."""
        lost = any(condition.get("reason") == CONFLICT for condition in self.stored_status.get("conditions", ()))
        return self.created, lost, self.arrival

    def __str__(self) -> str:
        return f"{self.identity.namespace}/{self.distinct_name}"


class AutoscalerCache:
    """Every PodAutoscaler that kopf has delivered and that still exists."""

    def __init__(
        self,
        watches: Watches,
        namespaces: tuple[str, ...],
        *,
        aibrix: bool = False,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_change = on_change
        self._on_drop: list[Callable[[Autoscaler], None]] = []
        self._by_uid: dict[str, Autoscaler] = {}
        self._by_target: dict[TargetKey, set[Autoscaler]] = {}
        self._listed: dict[ObjectKey, tuple[str, int]] = {}
        self._has_all = False
        subscriptions = [
            watches.subscribe(
                resource,
                functools.partial(self._list, resource),
                functools.partial(self._unlist, resource),
                namespaces=namespaces,
                metadata_only=True,
                # Uninstalling AIBrix deletes its CRD, and that must not stop our own objects.
                optional=resource == AIBRIX_AUTOSCALERS,
            )
            for resource in ((AUTOSCALERS, AIBRIX_AUTOSCALERS) if aibrix else (AUTOSCALERS,))
        ]
        self.watch = Subscription(tuple(watch for it in subscriptions for watch in it.watches))

    def __iter__(self) -> Iterator[Autoscaler]:
        return iter(list(self._by_uid.values()))

    def subscribe(self, on_drop: Callable[[Autoscaler], None]) -> None:
        """Deletions have a callback, because either kopf or our own watch may be the first to see one."""
        self._on_drop.append(on_drop)

    def observe(self, resource: Resource, body: Json) -> Autoscaler:
        identity, metadata = Identity.of(body), body["metadata"]
        generation, status = metadata.get("generation", 0), body.get("status") or {}
        labels = metadata.get("labels") or {}
        annotations = {key: text for key, text in (metadata.get("annotations") or {}).items() if key != LAST_APPLIED}
        autoscaler = self._by_uid.get(identity.uid)
        # Labels and annotations hold settings, but an edit of them makes no new generation.
        if autoscaler and (
            generation < autoscaler.generation
            or (generation, labels, annotations) == (autoscaler.generation, autoscaler.labels, autoscaler.annotations)
        ):
            autoscaler.stored_status = status
            return autoscaler
        parsed = parse_autoscaler(body)
        if SET_LABEL in labels:
            parsed = replace(parsed, warnings=tuple(filter(applies_to_a_revision, parsed.warnings)))
        if autoscaler is None:
            autoscaler = Autoscaler(resource, identity, metadata["creationTimestamp"], generation, parsed, status)
            self._by_uid[identity.uid] = autoscaler
            self._note_namesakes(identity)
        else:
            self._release(autoscaler)
            autoscaler.generation, autoscaler.parsed = generation, parsed
        autoscaler.target = parsed.spec.scale_target_ref if parsed.spec else _named_target(body)
        autoscaler.labels, autoscaler.annotations = labels, annotations
        autoscaler.stored_status, autoscaler.deleting = status, "deletionTimestamp" in metadata
        if key := autoscaler.target_key:
            self._by_target.setdefault(key, set()).add(autoscaler)
        self._on_change()
        return autoscaler

    def drop(self, uid: str) -> None:
        if autoscaler := self._by_uid.pop(uid, None):
            self._release(autoscaler)
            for on_drop in self._on_drop:
                on_drop(autoscaler)
            self._on_change()

    def prune(self) -> None:
        """Drop what kopf delivered only after our own watch had seen it go."""
        if self.watch.synced:
            for autoscaler in self:
                if not self.exists(autoscaler) and time.monotonic() - autoscaler.heard_at > _UNCONFIRMED_SECONDS:
                    self.drop(autoscaler.identity.uid)

    @property
    def complete(self) -> bool:
        """Whether kopf has delivered the first list. Until then the oldest claim on a target is unknown."""
        if not self._has_all and self.watch.complete:
            self._has_all = all(uid in self._by_uid for uid, _ in self._listed.values())
        return self._has_all

    def is_current(self, autoscaler: Autoscaler) -> bool:
        """False if it is gone, or has an edit that kopf has yet to deliver."""
        uid, generation = self._listed.get(autoscaler.key, ("", 0))
        return uid == autoscaler.identity.uid and generation <= autoscaler.generation and not autoscaler.deleting

    def older_rival(self, autoscaler: Autoscaler, *, by_role: bool = True) -> Autoscaler | None:
        """The other autoscaler that acts on this one's target, if there is one. Roles can have one each."""
        naming = self._by_target.get(autoscaler.target_key, ()) if autoscaler.target_key else ()
        if len(naming) < 2 or not autoscaler.claims_target:
            return None
        rivals = (it for it in naming if it.claims_target and self.exists(it))
        acting: list[Autoscaler] = []
        for rival in sorted({autoscaler, *rivals}, key=lambda it: it.precedence):
            is_role = by_role and rival.role is not None
            senior = next((it for it in acting if not is_role or it.role in (None, rival.role)), None)
            if rival is autoscaler:
                return senior
            if senior is None:
                acting.append(rival)
        return None

    def of_target(self, namespace: str, target: TargetRef) -> Collection[Autoscaler]:
        """Including those that are invalid or being deleted."""
        return self._by_target.get((namespace, *target.identity), ())

    def named(self, namespace: str, name: str) -> Autoscaler | None:
        """Only one of our own kind."""
        uid, _ = self._listed.get((AUTOSCALERS.api_version, namespace, name), ("", 0))
        return self._by_uid.get(uid)

    def exists(self, autoscaler: Autoscaler) -> bool:
        return self._listed.get(autoscaler.key, ("", 0))[0] == autoscaler.identity.uid

    def _release(self, autoscaler: Autoscaler) -> None:
        if key := autoscaler.target_key:
            self._by_target[key].discard(autoscaler)
            if not self._by_target[key]:
                del self._by_target[key]

    def _note_namesakes(self, identity: Identity) -> None:
        their_uid, _ = self._listed.get((AIBRIX_AUTOSCALERS.api_version, *identity[:2]), ("", 0))
        if theirs := self._by_uid.get(their_uid):
            theirs.has_namesake = (AUTOSCALERS.api_version, *identity[:2]) in self._listed

    def _list(self, resource: Resource, body: Json) -> None:
        identity = Identity.of(body)
        key = resource.api_version, *identity[:2]
        replaced, _ = self._listed.get(key, (identity.uid, 0))
        if key not in self._listed or replaced != identity.uid:
            self._on_change()
        self._listed[key] = identity.uid, body["metadata"].get("generation", 0)
        self._note_namesakes(identity)
        if replaced != identity.uid:
            self.drop(replaced)

    def _unlist(self, resource: Resource, identity: Identity) -> None:
        self._listed.pop((resource.api_version, *identity[:2]), None)
        self._note_namesakes(identity)
        self.drop(identity.uid)


def _named_target(body: Json) -> TargetRef | None:
    try:
        return TargetRef.model_validate((body.get("spec") or {}).get("scaleTargetRef"))
    except ValueError:
        return None
