"""The caches that every controller reads. Every replica has them whole, so it can take any shard at once."""

import asyncio
import functools
import time

from upswell.cache.autoscalers import AutoscalerCache
from upswell.cache.hpas import HpaCache
from upswell.cache.network import NetworkCache
from upswell.cache.pools import PoolCache
from upswell.cache.revision_sets import RevisionSetCache
from upswell.cache.targets import TargetCache
from upswell.kube.client import KubeClient
from upswell.kube.informer import Identity
from upswell.kube.resources import DEPLOYMENTS, PODS, STATEFUL_SETS
from upswell.kube.watches import Watches
from upswell.runtime.changes import Changes
from upswell.sources.owners import DEPLOYMENT, STATEFUL_SET
from upswell.sources.pods import PodIndex

_PRUNE_EVERY = 10


class Caches:
    """The autoscalers, RevisionSets, pools, targets, HPAs, pods and addresses of the watched namespaces."""

    def __init__(
        self,
        client: KubeClient,
        watches: Watches,
        namespaces: tuple[str, ...],
        network: NetworkCache,
        *,
        aibrix: bool,
        pools: bool,
    ) -> None:
        self.listed = asyncio.Event()
        """Set once every first list is complete. Nothing is decided before."""
        self.changes = changes = Changes()
        """Of which autoscalers, RevisionSets, pools and Services there are, of their specs, and of whose they are."""
        self.autoscalers = AutoscalerCache(watches, namespaces, aibrix=aibrix, on_change=changes.notify)
        self.revision_sets = RevisionSetCache(watches, namespaces, on_change=changes.notify)
        self.pools = PoolCache(watches if pools else None, on_change=changes.notify)
        self.network = network
        self.pods = pods = PodIndex()
        self._owner_watches = [
            watches.subscribe(
                resource,
                functools.partial(pods.update_owner, kind),
                functools.partial(self._owner_deleted, kind),
                namespaces=namespaces,
                metadata_only=True,
            )
            for kind, resource in ((DEPLOYMENT, DEPLOYMENTS), (STATEFUL_SET, STATEFUL_SETS))
        ]
        self.targets = TargetCache(client, watches, namespaces)
        self.hpas = HpaCache(watches, namespaces)
        self.pod_watch = watches.subscribe(
            PODS,
            lambda body: pods.update(body, now=time.monotonic()),
            lambda identity: pods.delete(identity, now=time.monotonic()),
            namespaces=namespaces,
        )

    async def run(self) -> None:
        others = *self._owner_watches, *self.network.subscriptions, *self.revision_sets.subscriptions
        for watch in self.pod_watch, self.hpas.watch, *others, *self.pools.subscriptions:
            await watch.completed()
        while not self.autoscalers.complete:  # noqa: ASYNC110 (kopf has no signal for the end of its list)
            await asyncio.sleep(0.05)
        self.listed.set()
        while True:
            await asyncio.sleep(_PRUNE_EVERY)
            self.autoscalers.prune()
            self.pods.prune(now=time.monotonic())

    def _owner_deleted(self, kind: tuple[str, str], identity: Identity) -> None:
        self.pods.delete_owner(kind, identity, now=time.monotonic())
