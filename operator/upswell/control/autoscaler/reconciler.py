"""One autoscaler at work: a sample every second, and a decision every other second."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from upswell.api.revision_set import SET_LABEL
from upswell.api.spec import Spec, Strategy
from upswell.api.target import ORCHESTRATION_GROUP
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.pools import Demand
from upswell.cache.scales import Scale
from upswell.cache.targets import Target
from upswell.control.autoscaler.collector import MetricCollector
from upswell.control.autoscaler.hpa import HpaReconciler
from upswell.control.autoscaler.pod_health import PodHealth
from upswell.control.autoscaler.scale_down import ScaleDown, ScaleDownSelector
from upswell.control.autoscaler.status import Outcome
from upswell.control.autoscaler.status_writer import StatusWriter
from upswell.control.interfaces import ActivationView
from upswell.control.recorder import Recorder
from upswell.control.replicas import Intent, ReplicaWriter
from upswell.kube.client import ApiError, FencedError, KubeError
from upswell.kube.discovery import NotScalableError
from upswell.runtime import conditions, metrics
from upswell.runtime.conditions import Condition
from upswell.runtime.pacer import Pacer, SampleClock
from upswell.runtime.retry import RepeatFilter
from upswell.scaling.explanation import explain
from upswell.scaling.recommendation import Rule
from upswell.scaling.sampling import sample_size
from upswell.scaling.scaler_set import DECIDE_EVERY, Decision, ScalerSet, ScaleState

log = logging.getLogger(__name__)

_TARGET_GRACE_SECONDS = 5.0
"""One `kubectl apply` may create the autoscaler just before its target."""
_SLEEPING_SAMPLE_EVERY = 3
"""In seconds. A sample stays fresh for a little longer."""
_TARGET_NOT_FOUND = "TargetNotFound"
_ZERO_BY_HAND = (Rule.SWITCHED_OFF.value, "ScalingDisabled")
"""Our reason, and that of an HPA."""


class AutoscalerReconciler:
    """Samples one autoscaler's load, decides on its count, and publishes its status.

    Sampling and deciding are separate tasks, so that a slow API server leaves no gap in the windows.
    """

    def __init__(
        self,
        autoscaler: Autoscaler,
        *,
        caches: Caches,
        writer: ReplicaWriter,
        recorder: Recorder,
        pacer: Pacer,
        selector: ScaleDownSelector,
        status: StatusWriter,
        hpa: HpaReconciler,
        new_collector: Callable[[Autoscaler, str], MetricCollector],
        restore_history: Callable[[Autoscaler, MetricCollector], None],
        view_activation: Callable[[Autoscaler], ActivationView],
    ) -> None:
        self.autoscaler, self.status = autoscaler, status
        self.collector: MetricCollector | None = None
        self.ticked_at = time.monotonic()
        self._caches, self._writer, self._recorder, self._pacer = caches, writer, recorder, pacer
        self._selector, self._hpa = selector, hpa
        self._new_collector, self._view_activation = new_collector, view_activation
        self._restore_history = restore_history
        self._target: Target | None = None
        self._health, self._failures = PodHealth(), RepeatFilter()
        self._zero_is_ours = _zero_was_ours(autoscaler)
        """If the target is at zero, that is our doing, and so it is ours to bring back."""
        self._pages, self._waits_for_request = 1, False
        self._due: asyncio.Queue[float] = asyncio.Queue(1)
        self._due.put_nowait(self.ticked_at)
        self._tasks = [asyncio.create_task(self._keep_sampling()), asyncio.create_task(self._keep_deciding())]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._target = None  # Otherwise the target's next reconciler would share what we wrote, until we are collected.
        self._stop_collecting()

    def decide_soon(self) -> None:
        if self._due.empty():
            self._due.put_nowait(time.monotonic())

    def follow_spec(self) -> None:
        """An edit applies at the next decision, and never causes one. Nothing carries over to another target."""
        spec, target = self.autoscaler.parsed.spec, self._target
        wanted = (spec.scale_target_ref.identity, spec.sub_target_selector) if spec else None
        if target and (target.ref.identity, target.part) != wanted:
            self._target = None
        if self._target is None or (spec and spec.scaling_strategy is Strategy.HPA):
            self._stop_collecting()

    def _stop_collecting(self) -> None:
        if self.collector:
            self.collector.close()
        self.collector = None

    async def _keep_sampling(self) -> None:
        clock, decided_in = SampleClock(self.autoscaler.identity.uid, now=self.ticked_at), -DECIDE_EVERY
        while True:
            due_at, is_urgent = clock.due, False
            await self._pacer.wait(clock, pages=self._pages)
            self.ticked_at = time.monotonic()
            if clock.second % _SLEEPING_SAMPLE_EVERY and self._is_dormant():
                continue
            try:
                is_urgent = await self._sample(clock.moment)
            except Exception as error:
                self._failed(error)
            if is_urgent or clock.second - decided_in >= DECIDE_EVERY:
                decided_in = clock.second
                if self._due.empty():
                    self._due.put_nowait(due_at)

    def _is_dormant(self) -> bool:
        """It sleeps, and only a request can wake it. That brings a pod or a replica, whatever we sample."""
        collector, scale = self.collector, self._target.scale if self._target else None
        if collector is None or scale is None or scale.replicas or not self._waits_for_request:
            return False
        has_external_source = any(key.scrape_target.can_wake for key in collector.scalers.scalers)
        workload = collector.workload(scale)
        return not has_external_source and workload is not None and not workload.pods and self.status.describes_spec

    async def _keep_deciding(self) -> None:
        while True:
            due_at = await self._due.get()
            started = time.monotonic()
            metrics.DECISION_DELAY_SECONDS.observe(started - due_at)
            try:
                if outcome := await self._reconcile():
                    await self.status.publish(outcome, self.collector.scalers if self.collector else None)
                self._failures.is_new(None)
            except FencedError:
                continue
            except Exception as error:
                self._failed(error)
            metrics.DECISION_SECONDS.observe(time.monotonic() - started)

    def _failed(self, error: Exception) -> None:
        metrics.DECISION_ERRORS.inc()
        if not self._failures.is_new(error):
            return
        if isinstance(error, KubeError):
            self._recorder.log(self.autoscaler, logging.WARNING, f"cannot act, trying again: {error}")
        else:
            log.exception("%s met an unexpected error", self.autoscaler)

    async def _sample(self, now: float) -> bool:
        """True if the decision should not wait for its second."""
        collector, scale = self.collector, self._target.scale if self._target else None
        if collector is None or scale is None:
            return False
        activation, state = self._observe(collector, scale)
        self._pages = sample_size(state.ready)
        return await collector.sample(scale, state, activation, now=now) or collector.rounds == 1

    def _observe(self, collector: MetricCollector, scale: Scale) -> tuple[ActivationView | None, ScaleState]:
        spec, schedule = collector.scalers.spec, collector.scalers.schedule
        activation = self._view_activation(self.autoscaler) if spec.activation else None
        self._waits_for_request = activation is not None and activation.waits_for_request
        # A zero that was reached while minReplicas allowed it is ours to leave when minReplicas is raised. So is any
        # zero while a schedule asks for pods.
        is_ours = self._zero_is_ours or spec.min_replicas == 0 or bool(schedule and schedule.min_replicas)
        is_off = activation is not None and activation.able.reason == "NotEnabled"
        bounds = self._caches.revision_sets.bounds_of(self.autoscaler, scale.replicas, is_activation_off=is_off)
        is_ours = is_ours or bounds is not None
        self._zero_is_ours = scale.replicas == 0 and (is_ours or bool(self._target and self._target.written == 0))
        switched_off = scale.replicas == 0 and not self._zero_is_ours
        return activation, collector.scale_state(scale, activation, switched_off=switched_off, bounds=bounds)

    async def _reconcile(self) -> Outcome | None:
        """None if there is nothing to say yet, or what we knew has changed under us."""
        spec = self.autoscaler.parsed.spec
        if not self._caches.autoscalers.is_current(self.autoscaler):
            return None
        if spec is None:
            return Outcome(conditions.INVALID)
        target, part = self._target, spec.sub_target_selector
        if target is None or (target.ref, target.part) != (spec.scale_target_ref, part):
            namespace = self.autoscaler.identity.namespace
            target = self._target = self._caches.targets.get(namespace, spec.scale_target_ref, part)
        reconcile = self._reconcile_hpa if spec.scaling_strategy is Strategy.HPA else self._reconcile_scalers
        outcome = await reconcile(spec, target)
        return outcome if self.autoscaler.parsed.spec is spec else None

    async def _reconcile_scalers(self, spec: Spec, target: Target) -> Outcome | None:
        await self._hpa.delete()
        found = self._rival(spec) or await _look_up(target)
        if isinstance(found, Scale) and self.autoscaler.role != found.role:  # The StormService's own mode has won.
            found = self._rival(spec, by_role=False) or found
        if self.autoscaler.parsed.spec is not spec:
            return None
        if isinstance(found, Condition):
            self._stop_collecting()
            is_new = not self.status.latest and time.monotonic() - self.autoscaler.heard_at < _TARGET_GRACE_SECONDS
            return None if is_new and found.reason == _TARGET_NOT_FOUND else Outcome(found)
        if self.collector is None or self.collector.target_uid != found.uid:
            self._stop_collecting()
            self.collector = self._new_collector(self.autoscaler, found.uid)
            self._restore_learning(self.collector, spec)
            self._restore_history(self.autoscaler, self.collector)
        return await self._decide(self.collector, target, found) if self.collector.rounds else None

    def _restore_learning(self, collector: MetricCollector, spec: Spec) -> None:
        """Status is where it outlasts a restart. It passes to no other target, except to a revision's successor."""
        status = self.status.latest
        if (status.get("effectiveSpec") or {}).get("scaleTargetRef", {}).get("name") == spec.scale_target_ref.name:
            collector.restore(status)
        namespace, sets = self.autoscaler.identity.namespace, self._caches.revision_sets
        revision_set = sets.get(namespace, self.autoscaler.labels.get(SET_LABEL, ""))
        busiest = self._caches.autoscalers.named(namespace, revision_set.busiest or "") if revision_set else None
        if busiest and not any("slots" in metric or "adaptive" in metric for metric in status.get("metrics", ())):
            collector.restore(busiest.stored_status)

    async def _decide(self, collector: MetricCollector, target: Target, scale: Scale) -> Outcome | None:
        collector.follow_spec()
        parsed, scalers = self.autoscaler.parsed, collector.scalers
        activation, state = self._observe(collector, scale)
        decision = scalers.decide(state, now=time.monotonic())
        if await self._selector.rests_on_stale_pods(target, scale, scalers, decision):
            collector.missed_pods(now=time.monotonic())
            return None
        if state.grant:
            await self._tell_pool(scalers, target, decision)
        decision, scale_down = await self._limit_scale_down(collector, target, scale, decision, activation)
        why, replicas, able = explain(decision, scalers), scale.replicas, conditions.ABLE
        # A first pod that is not the target's yet stands for one of the replicas.
        first_pods = state.current - scale.replicas
        wanted = decision.replicas - first_pods
        if scalers.spec.paused:
            able = conditions.IS_PAUSED
        elif decision.step.rule is Rule.SWITCHED_OFF:
            able = Condition(False, Rule.SWITCHED_OFF.value, why)
        elif wanted != replicas and target.contention.allows(replicas, wanted, now=time.monotonic()):
            rule = decision.step.rule
            if (written := await self._apply(target, scale, wanted, rule, why, parsed, first_pods)) is None:
                return None
            able, replicas = written, wanted if written.holds else replicas
            if written.holds and activation and activation.drainer:
                activation.drainer.mark_terminating(scale_down.leaving)
        able = (_contention(target) if able.holds else None) or able
        reading = collector.condition()
        if reading.holds and (remark := self._pacer.overload.remark):
            # Only the message changes. A new reason would cost a write for every autoscaler, at the worst of times.
            reading = reading._replace(message=f"{reading.message}, but {remark}")
        # After a restart the stored status stands until there is something newer to say.
        if reading.holds is None and self.status.describes_spec and replicas == scale.replicas and able.holds:
            return None
        serving = self._health.check(target.ref, scale, collector.workload(scale), activation, now=time.monotonic())
        grant = self._caches.pools.grant_of(self.autoscaler)
        return Outcome(able, reading, decision, why, replicas, activation, serving=serving, grant=grant)

    async def _tell_pool(self, scalers: ScalerSet, target: Target, decision: Decision) -> None:
        state, spec, wanted = decision.state, scalers.spec, decision.wanted
        # The last pod of a target that nothing could wake is as good as a minReplicas.
        floor = max(spec.min_replicas, not (spec.can_wake and state.wakeable))
        needed = scalers.needed_now(wanted, current=state.current, now=time.monotonic())
        needed = min(wanted, max(1, needed) + state.replacing) if state.replacing else needed
        demand = Demand(wanted, needed, min(floor, wanted), state.current, await self._selector.can_choose(target))
        self._caches.pools.note_demand(self.autoscaler, demand)

    async def _limit_scale_down(
        self,
        collector: MetricCollector,
        target: Target,
        scale: Scale,
        decision: Decision,
        activation: ActivationView | None,
    ) -> tuple[Decision, ScaleDown]:
        """A count falls only as far as the pods that are to leave have finished their requests."""
        current, drainer = decision.state.current, activation.drainer if activation else None
        is_frozen = collector.scalers.spec.paused or _contention(target) is not None
        if decision.replicas >= current or is_frozen or (workload := collector.workload(scale)) is None:
            if drainer:
                drainer.cancel_drain()
            return decision, ScaleDown(decision.replicas)
        scale_down = ScaleDown(current)
        if current == scale.replicas:  # Nothing shrinks during a hand-over.
            grant = self._caches.pools.grant_of(self.autoscaler)
            busyness = drainer.requests_by_pod() if drainer else collector.busyness()
            named = {*(grant.leaving if grant else ()), *(activation.retiring if activation else ())}
            scale_down = await self._selector.select(target, workload, decision.replicas, busyness, drainer, named)
        if (allowed := min(scale_down.replicas, current)) > decision.replicas:
            decision = replace(decision, step=decision.step.overruled(allowed, Rule.DRAINING))
        return decision, scale_down

    async def _reconcile_hpa(self, spec: Spec, target: Target) -> Outcome | None:
        if obstacle := self._rival(spec) or (conditions.IS_PAUSED if spec.paused else None):
            await self._hpa.delete()
            return Outcome(obstacle, why="there is no HorizontalPodAutoscaler meanwhile")
        bounded, scale = self.autoscaler.spec_now or spec, await _look_up(target)
        # An HPA can neither reach zero nor leave it, so we do both ourselves.
        if schedule := self.autoscaler.off_schedule:
            await self._hpa.delete()
            self._zero_is_ours = True
            return await self._switch(target, scale, 0, schedule.off_reason)
        if self._zero_is_ours:
            least = max(1, bounded.min_replicas)
            outcome = await self._switch(target, scale, least, "no schedule keeps the target switched off")
            if not (outcome and outcome.replicas):
                return outcome
            self._zero_is_ours = False
        if (outcome := await self._hpa.reconcile(bounded)) is None or isinstance(scale, Condition):
            return outcome
        workload = scale.workload(self._caches.pods, target.namespace, target.ref)
        return replace(outcome, serving=self._health.check(target.ref, scale, workload, None, now=time.monotonic()))

    async def _switch(self, target: Target, scale: Scale | Condition, replicas: int, why: str) -> Outcome | None:
        """Take the target to zero or from it, as a schedule dictates. Any other count is left as it is."""
        if isinstance(scale, Condition):
            return Outcome(scale)
        if bool(scale.replicas) == bool(replicas):
            return Outcome(conditions.ABLE, conditions.NOT_NEEDED, why=why, replicas=scale.replicas)
        parsed = self.autoscaler.parsed
        able = _contention(target) or await self._apply(target, scale, replicas, Rule.SCHEDULE, why, parsed)
        if able and able.holds:
            return Outcome(able, conditions.NOT_NEEDED, why=why, replicas=replicas)
        return able and Outcome(able, why=why, replicas=scale.replicas)

    async def _apply(
        self, target: Target, scale: Scale, replicas: int, rule: Rule, why: str, parsed: object, first_pods: int = 0
    ) -> Condition | None:
        """None if the decision, which was made on `parsed`, has been overtaken."""
        intent = Intent(
            target=target,
            based_on=scale,
            replicas=replicas,
            autoscaler=self.autoscaler,
            rule=rule.value,
            why=why,
            first_pods=first_pods,
            still_wanted=lambda: self.autoscaler.parsed is parsed,
        )
        try:
            return conditions.ABLE if await self._writer.apply(intent) else None
        except ApiError as error:
            if error.status == 429:
                raise
            metrics.DECISION_ERRORS.inc()
            return Condition(False, "FailedUpdateScale", f"cannot scale {target.ref}: {error}")

    def _rival(self, spec: Spec, *, by_role: bool = True) -> Condition | None:
        target = spec.scale_target_ref
        if older := self._caches.autoscalers.older_rival(self.autoscaler, by_role=by_role):
            message = f"the older PodAutoscaler {older.distinct_name} scales {target}; delete one of the two"
            return Condition(False, conditions.CONFLICT, message)
        if hpa := self._caches.hpas.other_on(target, self.autoscaler.identity):
            message = f"the HorizontalPodAutoscaler {hpa} scales {target}; delete it to let Upswell take over"
            return Condition(False, "NativeHPA", message)
        return None


def _zero_was_ours(autoscaler: Autoscaler) -> bool:
    """Whether a zero that we find at the start is of an earlier owner's making."""
    stored, spec = autoscaler.stored_status, autoscaler.parsed.spec
    reasons = {it.get("reason") for it in (stored.get("hold", {}), *stored.get("conditions", ()))}
    # It may have stopped between switching the target off and saying so.
    is_scheduled = bool(stored and spec and any(schedule.switches_off for schedule in spec.schedules or ()))
    return (stored.get("actualScale") == 0 or is_scheduled) and reasons.isdisjoint(_ZERO_BY_HAND)


def _contention(target: Target) -> Condition | None:
    if (count := target.contention.reset_to(now=time.monotonic())) is None:
        return None
    message = f"{target.other_writer} keeps setting {target.ref} back to {count}; remove replicas from the manifest"
    return Condition(False, "OtherWriter", message)


async def _look_up(target: Target) -> Scale | Condition:
    """A passing fault of the API server is raised instead, so that the windows survive it."""
    try:
        scale = await target.refresh()
    except NotScalableError as error:
        return Condition(False, "TargetNotScalable", f"cannot scale {target.ref}: {error}")
    except ApiError as error:
        if error.status in (401, 429) or (error.status >= 500 and target.scale):
            raise
        is_aibrix = error.status == 403 and target.ref.identity[0] == ORCHESTRATION_GROUP
        hint = "; the chart grants that with aibrix.enabled=true" if is_aibrix else ""
        return Condition(False, "FailedGetScale", f"cannot read the scale of {target.ref}: {error}{hint}")
    return scale or Condition(False, _TARGET_NOT_FOUND, f"{target.ref} does not exist; scaling starts when it does")
