"""One autoscaler at work: what it does for a sample, and for a decision."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from upswell.api.activation import Activation
from upswell.api.clock import format_duration
from upswell.api.spec import Spec, Strategy
from upswell.api.target import ORCHESTRATION_GROUP
from upswell.control import conditions, metrics
from upswell.control.activation_view import ActivationView
from upswell.control.census import has_unseen_pods
from upswell.control.conditions import Condition
from upswell.control.delegation import Delegation
from upswell.control.events import EventRecorder
from upswell.control.hpas import Hpas
from upswell.control.meter import Meter
from upswell.control.pacer import Pacer
from upswell.control.registry import Autoscaler, Registry
from upswell.control.reporter import Reporter
from upswell.control.scales import Scale
from upswell.control.sparing import Shrinkage, Sparing
from upswell.control.status import Outcome
from upswell.control.status_pace import StatusPace
from upswell.control.targets import Target, Targets
from upswell.control.ticker import Ticker
from upswell.kube.client import ApiError, KubeClient, KubeError
from upswell.kube.discovery import NotScalableError
from upswell.kube.watches import Subscription
from upswell.scaling.explanation import explain
from upswell.scaling.recommendation import Rule
from upswell.scaling.revision import Decision, Fleet
from upswell.scaling.sampling import sample_size
from upswell.sources.load import LoadReader
from upswell.sources.pods import PodIndex

log = logging.getLogger(__name__)

_TARGET_GRACE_SECONDS = 5.0
"""One `kubectl apply` may create the autoscaler just before its target."""
_TARGET_NOT_FOUND = "TargetNotFound"


@dataclass(frozen=True, slots=True, kw_only=True)
class Surroundings:
    """What all autoscalers share."""

    client: KubeClient
    registry: Registry
    targets: Targets
    hpas: Hpas
    pods: PodIndex
    pod_watch: Subscription
    events: EventRecorder
    pacer: Pacer
    pace: StatusPace
    sparing: Sparing
    view_activation: Callable[[Autoscaler, Activation], ActivationView]
    new_reader: Callable[[str], LoadReader]


class Loop:
    def __init__(self, autoscaler: Autoscaler, shared: Surroundings) -> None:
        self.autoscaler = autoscaler
        self.reporter = Reporter(autoscaler, shared.client, shared.events, shared.pace)
        self.meter: Meter | None = None
        self.pages = 1
        self._shared = shared
        self._target: Target | None = None
        self._delegation = Delegation(autoscaler, self.reporter, shared.client, shared.hpas)
        self._last_failure = ""
        stored = autoscaler.stored_status
        reasons = [it.get("reason") for it in (stored.get("hold", {}), *stored.get("conditions", ()))]
        self._rests = stored.get("actualScale") == 0 and Rule.SWITCHED_OFF not in reasons
        self.ticker = Ticker(self, autoscaler.identity.uid, shared.pacer)

    def stop(self) -> None:
        self.ticker.stop()
        self._target = None  # Or the next Loop on this target would share what we wrote, until we are collected.
        self._stop_metering()

    def reconfigure(self) -> None:
        """An edit applies at the next decision. It never causes one."""
        spec = self.autoscaler.parsed.spec
        old = (self._target.ref.identity, self._target.part) if self._target else None
        if (
            spec is None
            or spec.scaling_strategy is Strategy.HPA
            or (spec.scale_target_ref.identity, spec.sub_target_selector) != old
        ):
            self._target = None
            self._stop_metering()
        elif self.meter:
            self.meter.configure(spec)

    @property
    def is_current(self) -> bool:
        return self._shared.registry.is_current(self.autoscaler)

    def fell_asleep(self, replicas: int) -> None:
        if self.meter and (activation := self.meter.revision.spec.activation):
            self.meter.revision.fell_asleep()
            why = f"no request for {format_duration(activation.idle_after)}; activators now hold the Service's requests"
            self.reporter.scaled(replicas, 0, Rule.ASLEEP.value, why)

    def _view_activation(self, spec: Spec) -> ActivationView | None:
        return self._shared.view_activation(self.autoscaler, spec.activation) if spec.activation else None

    def _fleet(self, meter: Meter, scale: Scale, activation: ActivationView | None) -> Fleet:
        # A zero that was reached while minReplicas allowed it is ours to leave when minReplicas is raised.
        is_ours = self._target is not None and self._target.written == 0
        self._rests = scale.replicas == 0 and (self._rests or is_ours or meter.revision.spec.min_replicas == 0)
        if (schedule := meter.revision.schedule) and schedule.min_replicas:  # It asks for pods at this very time.
            self._rests = scale.replicas == 0
        return meter.fleet(scale, activation, switched_off=scale.replicas == 0 and not self._rests)

    def _stop_metering(self) -> None:
        if self.meter:
            self.meter.close()
        self.meter = None

    async def sample(self, now: float) -> bool:
        meter, scale = self.meter, self._target.scale if self._target else None
        if meter is None or scale is None:
            return False
        activation = self._view_activation(meter.revision.spec)
        fleet, pods_are_current = self._fleet(meter, scale, activation), self._shared.pod_watch.current
        self.pages = sample_size(fleet.ready)
        urgent = await meter.sample(scale, fleet, activation, now=now, pods_are_current=pods_are_current)
        return urgent or meter.rounds == 1

    async def decide(self) -> None:
        if outcome := await self._turn():
            await self.reporter.publish(outcome, self.meter.revision if self.meter else None)
        self._last_failure = ""

    def failed(self, error: Exception) -> None:
        metrics.DECISION_ERRORS.inc()
        if str(error) != self._last_failure:
            self._last_failure = str(error)
            if isinstance(error, KubeError):
                self.reporter.log(logging.WARNING, f"cannot act, trying again: {error}")
            else:
                log.exception("%s met an unexpected error", self.autoscaler)

    async def _turn(self) -> Outcome | None:
        """None if there is nothing to say yet, or what we knew has changed under us."""
        spec = self.autoscaler.parsed.spec
        if not self.is_current:
            return None
        if spec is None:
            return Outcome(conditions.INVALID)
        outcome = await (self._delegate(spec) if spec.scaling_strategy is Strategy.HPA else self._scale(spec))
        return outcome if self.autoscaler.parsed.spec is spec else None

    async def _delegate(self, spec: Spec) -> Outcome | None:
        if hindrance := self._rival(spec) or (conditions.IS_PAUSED if spec.paused else None):
            await self._delegation.end()
            return Outcome(hindrance, why="there is no HorizontalPodAutoscaler meanwhile")
        return await self._delegation.keep(self.autoscaler.spec_now or spec)

    async def _scale(self, spec: Spec) -> Outcome | None:
        await self._delegation.end()
        namespace, shared = self.autoscaler.identity.namespace, self._shared
        if self._target is None or (self._target.ref, self._target.part) != (
            spec.scale_target_ref,
            spec.sub_target_selector,
        ):
            self._target = shared.targets.get(namespace, spec.scale_target_ref, spec.sub_target_selector)
        target = self._target
        found = self._rival(spec) or await _look_up(target)
        if isinstance(found, Scale) and self.autoscaler.role != found.role:  # The StormService's own mode has won.
            found = self._rival(spec, by_role=False) or found
        if self.autoscaler.parsed.spec is not spec:
            return None
        if isinstance(found, Condition):
            self._stop_metering()
            is_new = not self.reporter.status and time.monotonic() - self.autoscaler.heard_at < _TARGET_GRACE_SECONDS
            return None if is_new and found.reason == _TARGET_NOT_FOUND else Outcome(found)
        if self.meter is None or self.meter.target_uid != found.uid:
            self._stop_metering()
            self.meter = Meter(spec, namespace, found.uid, shared.new_reader(namespace), shared.pods)
        if not self.meter.rounds:
            return None
        return await self._decide(self.meter, target, found)

    def _rival(self, spec: Spec, *, by_role: bool = True) -> Condition | None:
        target = spec.scale_target_ref
        if senior := self._shared.registry.senior_to(self.autoscaler, by_role=by_role):
            message = f"the older PodAutoscaler {senior.distinct_name} scales {target}; delete one of the two"
            return Condition(False, conditions.CONFLICT, message)
        if hpa := self._shared.hpas.stranger_on(target, self.autoscaler.identity):
            message = f"the HorizontalPodAutoscaler {hpa} scales {target}; delete it to let Upswell take over"
            return Condition(False, "NativeHPA", message)
        return None

    async def _decide(self, meter: Meter, target: Target, scale: Scale) -> Outcome | None:
        meter.follow_schedules()
        spec, parsed = meter.revision.spec, self.autoscaler.parsed
        activation = self._view_activation(spec)
        decision = meter.revision.decide(self._fleet(meter, scale, activation), now=time.monotonic())
        if await self._falls_on_a_stale_view(meter, scale, decision):
            meter.missed_pods(now=time.monotonic())
            return None
        decision, shrinkage = await self._spare_busy_pods(meter, scale, decision, activation)
        why, replicas, able = explain(decision, meter.revision), scale.replicas, conditions.ABLE
        # A first pod that is not the target's yet stands for one of the replicas.
        wanted = decision.replicas - (decision.fleet.current - scale.replicas)
        if spec.paused:
            able = conditions.IS_PAUSED
        elif decision.step.rule is Rule.SWITCHED_OFF:
            able = Condition(False, Rule.SWITCHED_OFF.value, why)
        elif wanted != replicas and target.contention.allows(replicas, wanted, now=time.monotonic()):
            try:
                if not await target.resize(scale, wanted, still_wanted=lambda: self.autoscaler.parsed is parsed):
                    return None
                replicas = wanted
                self.reporter.scaled(scale.replicas, wanted, decision.step.rule.value, why)
                if activation and activation.drainer:
                    activation.drainer.condemn(shrinkage.leaving)
            except ApiError as error:
                if error.status == 429:
                    raise
                metrics.DECISION_ERRORS.inc()
                self.reporter.scaling_failed(scale.replicas, wanted, why, str(error))
                able = Condition(False, "FailedUpdateScale", f"cannot scale {target.ref}: {error}")
        able = (_fight(target) if able.holds else None) or able
        reading = meter.condition()
        if reading.holds and (remark := self._shared.pacer.shortfall.remark):
            # Only the message changes. A new reason would cost a write for every autoscaler, at the worst of times.
            reading = reading._replace(message=f"{reading.message}, but {remark}")
        # After a restart the stored status stands until there is something newer to say.
        described = (
            conditions.condition_of(self.reporter.status, conditions.READY).get("observedGeneration")
            == self.autoscaler.generation
        )
        if reading.holds is None and described and replicas == scale.replicas and able.holds:
            return None
        return Outcome(able, reading, decision, why, replicas, activation)

    async def _falls_on_a_stale_view(self, meter: Meter, scale: Scale, decision: Decision) -> bool:
        spec = meter.revision.spec
        falls = decision.replicas < min(scale.replicas, spec.max_replicas) and not spec.paused
        if not (falls and any(key.page.is_per_pod for key in meter.revision.scalers)):
            return False
        seen = meter.workload(scale)
        namespace = self.autoscaler.identity.namespace
        return seen is not None and await has_unseen_pods(self._shared.client, namespace, scale, seen)

    async def _spare_busy_pods(
        self, meter: Meter, scale: Scale, decision: Decision, activation: ActivationView | None
    ) -> tuple[Decision, Shrinkage]:
        spec, current = meter.revision.spec, decision.fleet.current
        drainer = activation.drainer if activation else None
        held_back = spec.paused or (self._target is not None and _fight(self._target) is not None)
        if decision.replicas >= current or held_back or (workload := meter.workload(scale)) is None:
            if drainer:
                drainer.drain_nothing()
            return decision, Shrinkage(decision.replicas)
        if current != scale.replicas:  # Nothing shrinks during a hand-over.
            shrinkage = Shrinkage(current)
        else:
            namespace, target = self.autoscaler.identity.namespace, spec.scale_target_ref
            shrinkage = await self._shared.sparing.prepare(
                namespace, target, workload.ready, decision.replicas, meter.busyness(), drainer
            )
        if (allowed := min(shrinkage.replicas, current)) > decision.replicas:
            decision = replace(decision, step=decision.step.overruled(allowed, Rule.DRAINING))
        return decision, shrinkage


def _fight(target: Target) -> Condition | None:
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
