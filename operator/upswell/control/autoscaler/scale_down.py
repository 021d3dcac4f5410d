"""Before a scale-down: see to it that the idlest pods go, and that they have finished."""

import asyncio
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from upswell.cache.scales import HEED_COST, Scale
from upswell.cache.targets import Target
from upswell.control.interfaces import Drainer
from upswell.control.preflight import Permission, is_granted
from upswell.kube.client import Json, KubeClient, KubeError
from upswell.kube.resources import PODS
from upswell.scaling.scaler_set import Decision, ScalerSet
from upswell.sources.owners import Ownership
from upswell.sources.pod_lifecycle import DELETION_COST, OUR_COST
from upswell.sources.pods import Pod, PodIndex, Workload, is_serving

_STATEFUL_SET = ("apps", "StatefulSet")
_ASK_AGAIN_AFTER = 300.0
_LOW_COST = "-1000"


@dataclass(frozen=True, slots=True)
class ScaleDown:
    """How far a count may fall now, and which pods then leave."""

    replicas: int
    leaving: Sequence[Pod] = ()


def idlest(pods: Sequence[Pod], busyness: Mapping[str, float], count: int, named: Collection[str] = ()) -> list[Pod]:
    """A pod that was not read counts as average. Among equals, the one that was ready last goes first."""
    known = [busyness[pod.uid] for pod in pods if pod.uid in busyness]
    average = sum(known) / len(known) if known else 0
    ranked = sorted(pods, key=lambda pod: (busyness.get(pod.uid, average), -(pod.ready_since or 0), pod.name))
    return sorted(ranked, key=lambda pod: pod.uid not in named)[:count]


class ScaleDownSelector:
    """Chooses the pods that a scale-down removes, by their deletion cost, and waits for their requests to end."""

    def __init__(self, client: KubeClient, pods: PodIndex) -> None:
        self._client = client
        self._pods = pods
        self._may_patch: dict[str, tuple[float, bool]] = {}

    async def rests_on_stale_pods(self, target: Target, scale: Scale, scalers: ScalerSet, decision: Decision) -> bool:
        """Whether a scale-down overlooks ready pods that our watch has not shown us.

        A watch that stalls in silence passes for synced for up to 20 s. Pods that start meanwhile take load from those
        we read, which looks like a fall in load. This costs a call only while fewer pods are ready than are asked for.
        """
        spec, pods, namespace = scalers.spec, self._pods, target.namespace
        falls = decision.replicas < min(scale.replicas, spec.max_replicas) and not spec.paused
        if not (falls and scale.selector and any(key.scrape_target.is_per_pod for key in scalers.scalers)):
            return False
        seen = scale.workload(pods, namespace, target.ref)
        if seen is None or len(seen.ready) >= scale.replicas * scale.pods_per_replica:
            return False
        known = {pod.uid for pod in pods.workload(namespace, scale.selector).ready}
        listed = await self._client.get(PODS.path(namespace), {"labelSelector": str(scale.selector)}, retry=False)
        unseen = (pod for pod in listed.get("items") or () if is_serving(pod) and pod["metadata"]["uid"] not in known)
        return any(pods.ownership(target.ref.identity, pod) is not Ownership.FOREIGN for pod in unseen)

    async def select(
        self,
        target: Target,
        workload: Workload,
        wanted: int,
        busyness: Mapping[str, float],
        drainer: Drainer | None,
        named: Collection[str] = (),
    ) -> ScaleDown:
        """Controllers delete pods that are not ready first, so only ready ones beyond `wanted` need choosing.

        The pods with the `named` UIDs go before the idlest, as when a pool is waiting for their room.
        """
        namespace, ready, kind = target.namespace, workload.ready, target.ref.identity[:2]
        if kind == _STATEFUL_SET and drainer:
            first = (await target.read_whole())["spec"].get("ordinals", {}).get("start", 0)
            return await drain_highest(ready, wanted, first, drainer)
        surplus = len(ready) - wanted
        has_own_costs = any(pod.lifecycle.cost is not None and not pod.lifecycle.cost_is_ours for pod in ready)
        if surplus <= 0 or kind not in HEED_COST or has_own_costs or not await self._is_allowed(namespace):
            return ScaleDown(wanted)
        if drainer:
            busyness = {pod.uid: busyness.get(pod.uid, 0) for pod in ready}
        leaving = idlest(ready, busyness, surplus if (busyness or named) and (wanted or drainer) else 0, named)
        if drainer:
            leaving = await drainer.drain(leaving)
        # Without a drainer there is no promise to keep, and a failed patch is no reason to keep paying for pods.
        if leaving and not await self._set_costs(namespace, ready, {pod.uid for pod in leaving}) and drainer:
            leaving = []
        return ScaleDown(len(ready) - len(leaving) if drainer else wanted, leaving)

    async def can_choose(self, target: Target) -> bool:
        """Whether it is known which pod a scale-down will remove."""
        kind = target.ref.identity[:2]
        return kind == _STATEFUL_SET or (kind in HEED_COST and await self._is_allowed(target.namespace))

    async def _set_costs(self, namespace: str, pods: Sequence[Pod], leaving: set[str]) -> bool:
        patches: list[tuple[str, Json]] = []
        for pod in pods:
            if (cost := _LOW_COST if pod.uid in leaving else None) != pod.lifecycle.cost:
                metadata = {"uid": pod.uid, "annotations": {DELETION_COST: cost, OUR_COST: cost}}
                patches.append((PODS.path(namespace, pod.name), {"metadata": metadata}))
        writes = (self._client.patch(*patch, timeout=2) for patch in patches)
        return not any(isinstance(it, Exception) for it in await asyncio.gather(*writes, return_exceptions=True))

    async def _is_allowed(self, namespace: str) -> bool:
        asked_at, allowed = self._may_patch.get(namespace, (-math.inf, False))
        if (now := time.monotonic()) - asked_at > _ASK_AGAIN_AFTER:
            try:
                allowed = await is_granted(self._client, Permission("patch", PODS, namespace))
            except KubeError:
                return allowed
            self._may_patch = {name: it for name, it in self._may_patch.items() if now - it[0] < _ASK_AGAIN_AFTER}
            self._may_patch[namespace] = now, allowed
        return allowed


async def drain_highest(ready: Sequence[Pod], wanted: int, first_ordinal: int, drainer: Drainer) -> ScaleDown:
    """A StatefulSet always loses its highest ordinals. They need not start at 0."""
    numbers = {pod.uid: pod.name.rpartition("-")[2] for pod in ready}
    ranks = {uid: int(number) - first_ordinal for uid, number in numbers.items() if number.isdecimal()}
    going = [pod for pod in ready if ranks.get(pod.uid, -1) >= wanted]
    drained = {pod.uid for pod in await drainer.drain(going)}
    replicas = max((ranks[pod.uid] + 1 for pod in going if pod.uid not in drained), default=wanted)
    return ScaleDown(replicas, [pod for pod in going if ranks[pod.uid] >= replicas])
