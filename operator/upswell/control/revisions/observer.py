"""Gathering what a rollout needs to know of each revision."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import replace

from upswell.api.spec import Spec, Strategy
from upswell.api.target import TargetRef
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.revision_sets import RevisionSet
from upswell.cache.targets import Target
from upswell.control.interfaces import RevisionView, SplitView
from upswell.control.scalers import MultiScaler
from upswell.kube.client import ApiError
from upswell.kube.discovery import NotScalableError
from upswell.kube.errors import ignoring
from upswell.revisions.model import IDLE_SECONDS, Revision
from upswell.runtime.conditions import condition_of
from upswell.runtime.debounce import Debouncer
from upswell.scaling.scaler_set import ScalerSet
from upswell.sources.pod_lifecycle import usual_startup
from upswell.sources.pods import Pod, Workload

_NO_ROOM = re.compile(
    r"insufficient|too little|too many pods|exceeded quota|free ports|host port|anti-affinity|topology spread"
    r"|cannot allocate|ReadWriteOncePod|volume count|attach another",
    re.IGNORECASE,
)
"""How kube-scheduler, our own scheduler and a quota word the obstacles that another pod's leaving can remove."""
_STOPPING_SECONDS = 60.0
"""A pod on a dead node never finishes stopping, and must not hold up a move for ever."""
_UNPLACED_SECONDS = 30.0
"""A new pod may be unschedulable for a while, as until its volume is bound."""
_MISSING_SECONDS = 2.0
_WAY_BACK_SECONDS = 10.0
"""What it takes to stop a new pod and schedule the old one again, beside their own start-up and grace."""


class Observer:
    """Reads one RevisionSet's revisions from the caches."""

    def __init__(self, revision_set: RevisionSet, caches: Caches, scalers: MultiScaler) -> None:
        self._namespace, self._service, _ = revision_set.identity
        self._caches, self._scalers = caches, scalers
        self._targets: dict[str, Target] = {}
        self._stopping_since: dict[str, dict[str, float]] = {}
        self._debouncers: dict[str, Debouncer] = {}
        self._creation_failures: dict[str, tuple[float, str | None]] = {}

    async def observe(
        self, names: Collection[str], made: Collection[str], view: SplitView, now: float
    ) -> dict[str, Revision]:
        """One whose autoscaler or target does not exist is left out, unless that is ours to make."""
        revisions, sizes = {}, {}
        for name in names:
            autoscaler = self._caches.autoscalers.named(self._namespace, name)
            if revision := await self._revision(name, autoscaler, name in made, view.revisions.get(name), now):
                scalers = self._scalers.sets.get(autoscaler.identity) if autoscaler else None
                revisions[name] = _with_load(revision, scalers, now)
                if scalers and (size := _pod_size(scalers.spec)):
                    sizes[name] = size
        for table in self._targets, self._stopping_since, self._debouncers, self._creation_failures:
            for name in table.keys() - revisions.keys():
                del table[name]
        for name, (metric, amount) in sizes.items():
            share = amount / max(other for its_metric, other in sizes.values() if its_metric == metric)
            if share != 1:
                load, external = revisions[name].load, revisions[name].external_load
                revisions[name] = replace(
                    revisions[name], size=share, load=load * share, external_load=external and external * share
                )
        return revisions

    async def _revision(
        self, name: str, autoscaler: Autoscaler | None, is_made: bool, view: RevisionView | None, now: float
    ) -> Revision | None:
        spec, view = autoscaler.spec_now if autoscaler else None, view or RevisionView()
        ref = spec.scale_target_ref if spec else TargetRef(kind="Deployment", name=name) if is_made else None
        if ref is None and autoscaler and name not in self._targets:  # Its spec turned invalid under an earlier owner.
            ref = autoscaler.target
        if ref:
            self._targets[name] = self._caches.targets.get(self._namespace, ref)
        if (target := self._targets.get(name)) is None or not (autoscaler or is_made):
            return None
        with contextlib.suppress(NotScalableError), ignoring(403):  # Its own autoscaler reports that.
            await target.refresh()
        if (scale := target.scale) is None:
            return Revision() if is_made else None
        workload = target.workload(self._caches.pods)
        trouble, no_room = await self._obstacles(name, target, workload, scale.replicas, now)
        activation, grant = spec.activation if spec else None, autoscaler and self._caches.pools.grant_of(autoscaler)
        placed = sum(pod.lifecycle.node is not None for pod in workload.pods)
        if grant and grant.granted <= placed < grant.wanted:
            no_room = no_room or grant.why
        return Revision(
            replicas=scale.replicas,
            pods=len(workload.pods),
            placed=placed,
            ready=len(workload.ready),
            serving=view.serving,
            stopping=self._stopping(name, workload, now),
            min_replicas=spec.min_replicas if spec else 0,
            max_replicas=spec.max_replicas if spec else max(1, scale.replicas),
            is_paused=bool(spec and spec.paused),
            unreached=view.unreached,
            trouble=trouble,
            no_room=no_room,
            can_stop=activation.service == self._service if activation else is_made,
            can_sleep=activation is not None or is_made,
            has_standby=bool(activation and activation.standby),
            hold_seconds=_hold_seconds(activation.hold_timeout if activation else 0, workload),
            held=view.held,
            is_active=view.active_at is not None and now - view.active_at < IDLE_SECONDS,
            tally=view.tally,
        )

    def _stopping(self, name: str, workload: Workload, now: float) -> int:
        before = self._stopping_since.get(name, {})
        since = self._stopping_since[name] = {pod.uid: before.get(pod.uid, now) for pod in workload.stopping}
        return sum(now - began < _STOPPING_SECONDS for began in since.values())

    async def _obstacles(
        self, name: str, target: Target, workload: Workload, replicas: int, now: float
    ) -> tuple[str | None, str | None]:
        """Why a pod cannot start, and why one has no room."""
        has_lasted = self._debouncers.setdefault(name, Debouncer()).has_lasted
        placed = [(pod, cause) for pod in workload.pods if pod.lifecycle.node and (cause := _trouble(pod))]
        causes = [it.lifecycle.trouble for it in workload.pods if it.lifecycle.trouble and not it.lifecycle.node]
        if has_lasted("missing", len(workload.pods) < replicas, _MISSING_SECONDS, now=now):
            causes += filter(None, [await self._creation_failure(name, target, now)])
        no_room = next((cause for cause in causes if _NO_ROOM.search(cause)), None)
        is_unplaceable = has_lasted("unplaced", bool(causes) and not no_room, _UNPLACED_SECONDS, now=now)
        trouble = f"pod {placed[0][0].name}: {placed[0][1]}" if placed else causes[0] if is_unplaceable else None
        return trouble, no_room

    async def _creation_failure(self, name: str, target: Target, now: float) -> str | None:
        """Only the Deployment's status says why a pod that it asks for does not exist."""
        read_at, message = self._creation_failures.get(name, (-_MISSING_SECONDS, None))
        if now - read_at >= _MISSING_SECONDS:
            with contextlib.suppress(ApiError):
                message = condition_of((await target.read_whole()).get("status", {}), "ReplicaFailure").get("message")
            self._creation_failures[name] = now, message
        return message


def _with_load(revision: Revision, scalers: ScalerSet | None, now: float) -> Revision:
    if scalers is None:
        return replace(revision, is_load_known=False)
    external = [it.load_in_pods(now=now) for key, it in scalers.scalers.items() if key.scrape_target.can_wake]
    load, is_blind = scalers.load_in_pods(now=now), any(it.is_blind(now=now) for it in scalers.scalers.values())
    # Until an engine's slots are known, its requests count as no load. Adaptive also keeps pods for bursts.
    is_counted = bool(load or external or not revision.is_active)
    is_known = is_counted and not is_blind and scalers.spec.scaling_strategy is not Strategy.ADAPTIVE
    return replace(revision, load=load, external_load=max(external, default=None), is_load_known=is_known)


def _hold_seconds(timeout: float, workload: Workload) -> float:
    startup = usual_startup(pod.lifecycle for pod in workload.ready)
    return timeout / 2 if startup is None else max(timeout / 2, timeout - 2 * startup - _WAY_BACK_SECONDS)


def _trouble(pod: Pod) -> str | None:
    has_lost_readiness = pod.ready_since is None and pod.lost_readiness_at is not None
    return pod.lifecycle.trouble or ("it has lost its readiness" if has_lost_readiness else None)


def _pod_size(spec: Spec) -> tuple[object, float] | None:
    """The metric that a pod's size is given in, and that size. Revisions with the same metric can be compared."""
    source = spec.metrics_sources[0]
    return None if source.target_value is None else ((source.key.metric, source.target_type), source.target)
