"""The addresses of the pods that policies admit, kept up to date as pods and namespaces change."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from weakref import WeakSet, WeakValueDictionary

from upswell.api.selectors import Selector
from upswell.network.addresses import Address
from upswell.network.directory import Directory, PodEntry
from upswell.network.policies import Sources, describe


class SourceSet:
    """Sources, with the addresses that their pods have now. Routes that admit the same sources share one."""

    def __init__(self, key: str, sources: Sources) -> None:
        self.key, self.sources = key, sources
        self.addresses: set[Address] = set()
        self.selectors: dict[str, list[Selector]] = {}
        """The selectors of pods, for each namespace that a peer covers."""

    def selects(self, pod: PodEntry) -> bool:
        return any(selector.matches(pod.labels) for selector in self.selectors.get(pod.namespace, ()))


class SourceSets:
    """Makes SourceSets, and keeps each up to date for as long as anyone holds it."""

    def __init__(self, directory: Directory, prefix: str = "") -> None:
        """The keys begin with `prefix`, so that two replicas never change one copy in an activator."""
        self.directory, self._prefix = directory, prefix
        self._sets = WeakValueDictionary[str, SourceSet]()
        self._covering: defaultdict[str, WeakSet[SourceSet]] = defaultdict(WeakSet)
        self._subscribers: list[Callable[[SourceSet, Address], None]] = []
        directory.subscribe(self._pod_changed, self._namespace_changed)

    def subscribe(self, on_change: Callable[[SourceSet, Address], None]) -> None:
        """It is told of each address that joins or leaves a set, after the set has been made."""
        self._subscribers.append(on_change)

    def __getitem__(self, key: str) -> SourceSet:
        return self._sets[key]

    def of(self, sources: Sources) -> SourceSet:
        digest = hashlib.sha256(repr((sorted(map(describe, sources.peers)), sources.ranges)).encode()).hexdigest()
        key = self._prefix + digest[:32]
        if (found := self._sets.get(key)) is None:
            found = self._sets[key] = SourceSet(key, sources)
            named = {peer.namespaces for peer in sources.peers if isinstance(peer.namespaces, str)}
            for namespace in named | self.directory.namespace_labels.keys():
                self._cover(found, namespace)
            found.addresses = {it for it in self._addresses_in(found.selectors) if self._admits(found, it)}
        return found

    def _cover(self, source_set: SourceSet, namespace: str) -> None:
        labels = self.directory.namespace_labels.get(namespace)
        if selectors := [peer.pods for peer in source_set.sources.peers if peer.covers(namespace, labels)]:
            source_set.selectors[namespace] = selectors
            self._covering[namespace].add(source_set)
        elif source_set.selectors.pop(namespace, None):
            self._covering[namespace].discard(source_set)

    def _addresses_in(self, namespaces: Iterable[str]) -> list[Address]:
        pods = (pod for namespace in namespaces for pod in self.directory.pods.get(namespace, {}).values())
        return [address for pod in pods for address in pod.addresses]

    def _admits(self, source_set: SourceSet, address: Address) -> bool:
        """While two pods show one address, either could be the caller, so both must be admitted."""
        holders = self.directory.holders(address)
        return bool(holders) and all(map(source_set.selects, holders))

    def _pod_changed(self, pod: PodEntry) -> None:
        for address in pod.addresses:
            for namespace in {pod.namespace, *(it.namespace for it in self.directory.pods_at[address])}:
                for source_set in self._covering.get(namespace, ()):
                    self._refresh(source_set, address)

    def _namespace_changed(self, namespace: str) -> None:
        addresses = self._addresses_in([namespace])
        for source_set in list(self._sets.values()):
            before = source_set.selectors.get(namespace)
            self._cover(source_set, namespace)
            for address in addresses if source_set.selectors.get(namespace) != before else ():
                self._refresh(source_set, address)
        if not self._covering.get(namespace):
            self._covering.pop(namespace, None)

    def _refresh(self, source_set: SourceSet, address: Address) -> None:
        if self._admits(source_set, address) != (address in source_set.addresses):
            source_set.addresses ^= {address}
            for on_change in self._subscribers:
                on_change(source_set, address)
