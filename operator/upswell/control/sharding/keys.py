"""Which shard each object belongs to.

A target's shard comes from its namespace and name, and its autoscalers and its Service go with it. Two things need
several targets on one replica. A RevisionSet has its revisions in its own shard, and a CapacityPool has all that is in
its namespaces in one. Where the object itself does not show that, as the label on a revision does,
it is an *override*.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from upswell.api.revision_set import SET_LABEL
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches

Overrides = Mapping[str, int]
"""The shard for a whole `namespace`, or for the target at `namespace/name`."""
_MOST_BYTES_PER_NAMESPACE, _MOST_BYTES = 2_000, 32_000
"""Past these, a namespace has one override as a whole, since every replica repeats them all in each of its renewals."""


def hashed(key: str, count: int) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=4).digest()) % count


def find_overrides(caches: Caches, count: int) -> dict[str, int]:
    pools = ((pool.identity.name, pool.parsed.spec.namespaces) for pool in caches.pools if pool.parsed.spec)
    overrides = {namespace: hashed(pool, count) for namespace, pool in first_of_linked(pools).items()}
    by_namespace = defaultdict[str, dict[str, int]](dict)
    for autoscaler, revision_set in _unmarked_revisions(caches):
        namespace = autoscaler.identity.namespace
        key = f"{namespace}/{(autoscaler.target or autoscaler.identity).name}"
        by_namespace[namespace].setdefault(key, hashed(f"{namespace}/{revision_set}", count))
    room = _MOST_BYTES
    for size, namespace in sorted((sum(map(len, it)), key) for key, it in by_namespace.items() if key not in overrides):
        room -= size
        is_listed = size <= _MOST_BYTES_PER_NAMESPACE and room >= 0
        overrides |= by_namespace[namespace] if is_listed else {namespace: hashed(namespace, count)}
    return overrides


def first_of_linked(pools: Iterable[tuple[str, Iterable[str]]]) -> dict[str, str]:
    """For each namespace, the first of the pools that are linked to it through shared namespaces."""
    first, order = dict[str, str](), dict[str, int]()
    for name, namespaces in pools:
        order[name] = len(order)
        linked = {name, *(first.setdefault(namespace, name) for namespace in namespaces)}
        if len(linked) > 1:
            oldest = min(linked, key=order.__getitem__)
            first = {namespace: oldest if pool in linked else pool for namespace, pool in first.items()}
    return first


def _unmarked_revisions(caches: Caches) -> Iterator[tuple[Autoscaler, str]]:
    """Each with its RevisionSet, in an order that is the same on every replica."""
    sets, found = caches.revision_sets, dict[Autoscaler, str]()
    everything = sorted(sets, key=lambda it: it.identity)
    listed = [(it, name) for it in everything for name in it.revisions]
    asked = [(it, entry.revision) for it in everything if it.parsed.spec for entry in it.parsed.spec.traffic]
    for revision_set, name in *listed, *asked:
        if autoscaler := caches.autoscalers.named(revision_set.identity.namespace, name or ""):
            found.setdefault(autoscaler, revision_set.identity.name)
    for autoscaler in caches.autoscalers:
        spec = autoscaler.parsed.spec
        if label := autoscaler.labels.get(SET_LABEL):
            found.setdefault(autoscaler, label)
        if spec and spec.activation and sets.get(autoscaler.identity.namespace, spec.activation.service):
            found.setdefault(autoscaler, spec.activation.service)
    # The label of a revision whose RevisionSet is gone may be removed at any moment, so it proves nothing.
    own = (
        (it, name)
        for it, name in found.items()
        if it.labels.get(SET_LABEL) != name or not sets.get(it.identity.namespace, name)
    )
    return iter(sorted(own, key=lambda entry: entry[0].identity))
