"""The RevisionSets that exist, the objects that they control, and what each asks of its revisions."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import KIND, SET_LABEL, ParsedSet, parse_revision_set, tag_service
from upswell.cache.autoscalers import Autoscaler
from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, REVISION_SETS, SERVICES, Resource
from upswell.kube.watches import Watches
from upswell.runtime.events import Subject
from upswell.scaling.recommendation import Bounds

_NO_TRAFFIC = Bounds(0, 0, "it has no traffic")
_UNPLANNED = Bounds(0, None, "its RevisionSet has yet to be looked at")


class Child(NamedTuple):
    """An object that a RevisionSet controls."""

    uid: str
    generation: int
    annotations: dict[str, str]
    is_deleted: bool
    spec: Json
    """Only a Service's is known."""
    owner_name: str

    @classmethod
    def of(cls, resource: Resource, body: Json, owner_uid: str) -> "Child":
        metadata = body["metadata"]
        return cls(
            metadata["uid"],
            metadata.get("generation", 0),
            metadata.get("annotations") or {},
            "deletionTimestamp" in metadata,
            body["spec"] if resource == SERVICES else {},
            next(it["name"] for it in metadata["ownerReferences"] if it["uid"] == owner_uid),
        )


@dataclass(slots=True, eq=False)
class RevisionSet:
    """One RevisionSet. The object stays the same through edits, and `parsed` is replaced by each."""

    identity: Identity
    generation: int
    parsed: ParsedSet
    stored_status: Json
    deleting: bool = False
    written_status: Json | None = None
    """What this owner wrote last, which the watch may not show yet."""
    owns_service: bool = False
    bounds: dict[str, Bounds | None] = field(default_factory=dict)

    def follow_spec(self, body: Json) -> None:
        if (generation := body["metadata"]["generation"]) > self.generation:
            self.generation, self.parsed = generation, parse_revision_set(body)

    @property
    def status(self) -> Json:
        return self.stored_status if self.written_status is None else self.written_status

    @property
    def subject(self) -> Subject:
        return Subject(API_VERSION, KIND, *self.identity)

    @property
    def revisions(self) -> list[str]:
        return [entry["name"] for entry in self.status.get("revisions", ())]

    @property
    def traffic(self) -> dict[str, int]:
        return {entry["revision"]: entry["percent"] for entry in self.status.get("traffic", ()) if entry["percent"]}

    @property
    def tags(self) -> dict[str, str]:
        return {entry["tag"]: entry["revision"] for entry in self.status.get("traffic", ()) if "tag" in entry}

    @property
    def splits(self) -> dict[str, dict[str, int]]:
        """The weights in force behind each of its Services."""
        name = self.identity.name
        return {name: self.traffic} | {tag_service(name, tag): {revision: 100} for tag, revision in self.tags.items()}

    @property
    def busiest(self) -> str | None:
        traffic = self.traffic
        return max(traffic, key=traffic.__getitem__, default=None)

    def __str__(self) -> str:
        return "/".join(self.identity[:2])


class RevisionSetCache:
    """Every RevisionSet of the watched namespaces. Its CRD may be missing, as after an upgrade that left CRDs alone."""

    def __init__(
        self, watches: Watches, namespaces: tuple[str, ...], on_change: Callable[[], None] = lambda: None
    ) -> None:
        self._on_change = on_change
        self._sets: dict[tuple[str, str], RevisionSet] = {}
        self._set_of: dict[tuple[str, str], RevisionSet] = {}
        self._children: defaultdict[tuple[Resource, str], dict[str, Child]] = defaultdict(dict)
        self._owner_of: dict[tuple[Resource, str, str], str] = {}
        self.subscriptions = [
            watches.subscribe(REVISION_SETS, self._changed, self._deleted, namespaces=namespaces, optional=True)
        ]
        # Other caches have these watches already, so they cost nothing more.
        for resource in DEPLOYMENTS, AUTOSCALERS, SERVICES:
            changed, deleted = (functools.partial(it, resource) for it in (self.note_child, self.forget_child))
            self.subscriptions.append(
                watches.subscribe(resource, changed, deleted, namespaces=namespaces, metadata_only=resource != SERVICES)
            )

    def __iter__(self) -> Iterator[RevisionSet]:
        return iter(list(self._sets.values()))

    @property
    def synced(self) -> bool:
        return all(subscription.synced for subscription in self.subscriptions)

    def get(self, namespace: str, name: str) -> RevisionSet | None:
        return self._sets.get((namespace, name))

    def set_of(self, namespace: str, revision: str) -> RevisionSet | None:
        """The one whose status lists the revision."""
        return self._set_of.get((namespace, revision))

    def children(self, revision_set: RevisionSet, resource: Resource) -> dict[str, Child]:
        return dict(self._children.get((resource, revision_set.identity.uid), {}))

    def controller_of(self, resource: Resource, namespace: str, name: str) -> str | None:
        """The name of the object's RevisionSet, even if that has been deleted."""
        uid = self._owner_of.get((resource, namespace, name))
        return self._children[resource, uid][name].owner_name if uid else None

    def is_controlled(self, resource: Resource, namespace: str, name: str) -> bool:
        return (resource, namespace, name) in self._owner_of

    def orphans(self) -> list[tuple[Resource, str, str, str]]:
        """The kind, namespace, name and owner's UID of each object whose RevisionSet we do not know."""
        known = {it.identity.uid for it in self._sets.values()}
        return [(*key, owner) for key, owner in self._owner_of.items() if owner not in known]

    def bounds_of(self, autoscaler: Autoscaler, replicas: int, *, is_activation_off: bool = False) -> Bounds | None:
        """Until there is a plan, neither minReplicas nor a fault may start a revision that has no traffic."""
        (namespace, name, _), spec = autoscaler.identity, autoscaler.parsed.spec
        service = spec.activation.service if spec and spec.activation else ""
        if autoscaler.is_aibrix:
            return None
        if (revision_set := self.set_of(namespace, name)) is None:
            is_unlisted = (named := self.get(namespace, service)) is not None and named.owns_service
            return _NO_TRAFFIC if (not replicas if SET_LABEL in autoscaler.labels else is_unlisted) else None
        if is_activation_off and not replicas and service == revision_set.identity.name:
            # The split is no longer served, and the Services have selectors for these revisions only.
            return None if name in (revision_set.busiest, *revision_set.tags.values()) else _NO_TRAFFIC
        if name in revision_set.bounds:
            return revision_set.bounds[name]
        move = revision_set.status.get("move")
        # The requests that a swap holds must not wake the revision that has made way.
        if move is not None and (replicas or ("room" in move and name in revision_set.traffic)):
            return Bounds(replicas, replicas, "a new owner is taking up a move")
        if name in revision_set.traffic or not service:
            return None
        is_unused = service == revision_set.identity.name and name not in revision_set.tags.values()
        return _NO_TRAFFIC if is_unused and not replicas else _UNPLANNED

    def set_status(self, revision_set: RevisionSet, written: Json | None) -> None:
        self._unindex(revision_set)
        revision_set.written_status = written
        self._index(revision_set)

    def note_child(self, resource: Resource, body: Json) -> None:
        self.forget_child(resource, identity := Identity.of(body))
        if owner := controlling_set(body):
            if resource == SERVICES:
                self._on_change()
            self._owner_of[resource, *identity[:2]] = owner
            self._children[resource, owner][identity.name] = Child.of(resource, body, owner)

    def forget_child(self, resource: Resource, identity: Identity) -> None:
        if owner := self._owner_of.pop((resource, *identity[:2]), None):
            del self._children[resource, owner][identity.name]
            if not self._children[resource, owner]:
                del self._children[resource, owner]

    def _changed(self, body: Json) -> None:
        identity, generation, status = Identity.of(body), body["metadata"]["generation"], body.get("status") or {}
        known = self._sets.get(identity[:2])
        if known:
            self._unindex(known)
        if known is None or known.identity != identity:
            known = self._sets[identity[:2]] = RevisionSet(identity, generation, parse_revision_set(body), status)
        known.follow_spec(body)
        known.stored_status, known.deleting = status, "deletionTimestamp" in body["metadata"]
        self._index(known)

    def _deleted(self, identity: Identity) -> None:
        if known := self._sets.pop(identity[:2], None):
            self._unindex(known)

    def _index(self, revision_set: RevisionSet) -> None:
        self._on_change()
        if self._sets.get(revision_set.identity[:2]) is revision_set:
            for name in revision_set.revisions:
                self._set_of.setdefault((revision_set.identity.namespace, name), revision_set)

    def _unindex(self, revision_set: RevisionSet) -> None:
        self._on_change()
        for name in revision_set.revisions:
            if self._set_of.get(key := (revision_set.identity.namespace, name)) is revision_set:
                del self._set_of[key]


def controlling_set(body: Json) -> str | None:
    """The UID of the RevisionSet that controls the object, if one does."""
    owners = body["metadata"].get("ownerReferences") or ()
    ours = (it for it in owners if it.get("controller") and (it["apiVersion"], it["kind"]) == (API_VERSION, KIND))
    return next((owner["uid"] for owner in ours), None)
