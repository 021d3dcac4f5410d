"""What the next pod of each target would ask for, and where it could run."""

import asyncio
import math
import time
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from upswell.api.capacity_pool import PoolSpec
from upswell.cache.caches import Caches
from upswell.cache.targets import Target, is_observed
from upswell.kube.client import ApiError, Json, KubeClient, KubeError
from upswell.kube.discovery import NotScalableError
from upswell.kube.resources import PODS
from upswell.placement.cluster import Cluster
from upswell.placement.constraints import Constraints, read_constraints
from upswell.placement.filters import Filter
from upswell.placement.pods import PodRecord, read_pod
from upswell.placement.taints import Toleration
from upswell.placement.verdicts import Fit

HAVE_TEMPLATES = (("apps", "Deployment"), ("apps", "StatefulSet"))
_AT_ONCE = 8
_PATIENCE_SECONDS = 10.0
"""A target whose template we are refused may be a member, and keeps its count for this long.

An API server that has just started refuses everything until it has loaded its roles.
"""


@dataclass(frozen=True, slots=True)
class PodShape:
    """A pod that does not exist yet."""

    record: PodRecord
    constraints: Constraints
    priority_class: str | None
    key: Hashable
    """Equal for pods that fit the same nodes."""
    is_ordered: bool = False
    """Each pod is created only once the one before it is ready."""

    @classmethod
    def of(cls, namespace: str, template: Json, *, is_ordered: bool = False) -> Self:
        metadata = {"labels": template.get("metadata", {}).get("labels"), "namespace": namespace, "name": "", "uid": ""}
        body = {"metadata": metadata, "spec": template["spec"]}
        # What only kube-scheduler can judge is left to it. A pod that it then refuses makes its member stuck.
        record, constraints = read_pod(body), replace(read_constraints(body), unchecked=None, images=())
        # The ExtendedResourceToleration admission plugin adds these, and managed clusters taint their GPU nodes for it.
        added = (Toleration(name, None, "NoSchedule") for name in record.usage.requests if "/" in name)
        constraints = replace(constraints, tolerations=(*constraints.tolerations, *added))
        key = repr((record.usage, constraints, namespace if record.usage.affects_other_nodes else ""))
        return cls(record, constraints, template["spec"].get("priorityClassName"), key, is_ordered)

    @classmethod
    def asking_for(cls, namespace: str, resource: str, amount: float) -> Self:
        """A pod of which nothing else is known, so that no node is ruled out for it."""
        container = {"name": "", "resources": {"requests": {resource: str(amount)}}}
        return cls.of(namespace, {"spec": {"containers": [container], "tolerations": [{"operator": "Exists"}]}})

    def belongs_to(self, spec: PoolSpec) -> bool:
        affinity = self.constraints.node_affinity
        is_allowed = spec.allows(self.constraints.node_labels) and (
            affinity is None or affinity.could_match(spec.node_selector)
        )
        return is_allowed and bool(self.record.usage.requests.get(spec.resource))

    def filter(self, cluster: Cluster) -> Filter:
        found = Filter(cluster, self.record, self.constraints)
        if found.prefilter_verdict and found.prefilter_verdict.fit is Fit.CANNOT_TELL:
            found.prefilter_verdict = None
        return found


class _Reading(NamedTuple):
    version: object
    shape: PodShape | None
    unknown_until: float = -math.inf
    """Until then, the lack of a shape does not show that it is no member."""
    refused_since: float | None = None
    retry_at: float = math.inf
    is_observed: bool = False
    """The target's controller had acted on this version."""


class Templates:
    """Reads the targets' pod templates, and again after each change. Other kinds are known by one of their pods."""

    def __init__(self, client: KubeClient, caches: Caches) -> None:
        self._client, self._caches = client, caches
        self._known: dict[Target, _Reading] = {}

    def __contains__(self, target: Target) -> bool:
        return target in self._known

    def get(self, target: Target) -> PodShape | None:
        return self._known[target].shape if target in self._known else None

    def is_unknown(self, target: Target) -> bool:
        """Whether it is too soon to say what its pods ask for."""
        reading = self._known.get(target)
        return reading is None or (reading.shape is None and time.monotonic() < reading.unknown_until)

    def will_read_again(self, target: Target) -> bool:
        """True if it could not be read, or its controller had not caught up."""
        reading = self._known[target]
        return math.isfinite(reading.retry_at) and (reading.shape is not None or self.is_unknown(target))

    def has_caught_up(self, target: Target) -> bool:
        """Whether the target's controller has acted on the latest count. Only the kinds with templates show that."""
        reading = self._known.get(target)
        return reading is not None and reading.is_observed and reading.version == self._version(target)

    def retain(self, targets: Iterable[Target]) -> None:
        self._known = {target: self._known[target] for target in targets if target in self._known}

    async def refresh(self, targets: Collection[Target]) -> None:
        self.retain(targets)
        due = filter(self._is_due, targets)

        async def work() -> None:
            for target in due:
                await self._read(target)

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    def _is_due(self, target: Target) -> bool:
        reading = self._known.get(target)
        return reading is None or reading.version != self._version(target) or time.monotonic() >= reading.retry_at

    def _version(self, target: Target) -> object:
        if target.scale is None or target.ref.identity[:2] in HAVE_TEMPLATES:
            return target.scale and (target.scale.uid, target.version, target.writes)
        return min((pod.name for pod in target.workload(self._caches.pods).pods), default="")

    async def _read(self, target: Target) -> None:
        before, was_unknown = self._known.get(target, _Reading(None, None)), self.is_unknown(target)
        try:
            await target.refresh()
            version = self._version(target)
            if target.scale is None:  # It may be created at any moment, and must not then grow unasked.
                reading = _Reading(version, None, unknown_until=math.inf)
            else:
                shape, has_caught_up = await self._shape(target, version)
                retry_at = math.inf if has_caught_up else time.monotonic()
                reading = _Reading(version, shape or before.shape, retry_at=retry_at, is_observed=has_caught_up)
        except KubeError as error:
            now = time.monotonic()
            if _is_refusal(error):
                since = before.refused_since or now
                retry_at = now + min(now - since, 3 * _PATIENCE_SECONDS)
                reading = _Reading(self._version(target), before.shape, since + _PATIENCE_SECONDS, since, retry_at)
            else:  # However long an outage lasts, it does not show that the target is no member.
                reading = _Reading(self._version(target), before.shape, unknown_until=math.inf, retry_at=now)
        self._known[target] = reading
        if reading.shape != before.shape or was_unknown != self.is_unknown(target):
            self._caches.pools.changed.set()

    async def _shape(self, target: Target, version: object) -> tuple[PodShape | None, bool]:
        """With whether its controller has caught up."""
        if target.ref.identity[:2] in HAVE_TEMPLATES:
            spec = (body := await target.read_whole())["spec"]
            is_ordered = spec.get("podManagementPolicy") == "OrderedReady"
            return PodShape.of(target.namespace, spec["template"], is_ordered=is_ordered), is_observed(body)
        if not (isinstance(version, str) and version):
            return None, True
        pod = await self._client.get(PODS.path(target.namespace, version), timeout=3)
        return PodShape.of(target.namespace, pod | {"spec": pod["spec"] | {"nodeName": None}}), True


def _is_refusal(error: KubeError) -> bool:
    """Whether the same answer is to be expected until someone changes the cluster."""
    return isinstance(error, NotScalableError) or (isinstance(error, ApiError) and error.status in (403, 405))
