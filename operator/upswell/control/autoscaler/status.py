"""What a PodAutoscaler's status says."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from upswell.api.clock import timestamp
from upswell.api.draft import without_nulls
from upswell.api.source import MetricKey
from upswell.api.spec import Spec
from upswell.api.text import figure
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.pools import Grant
from upswell.control.interfaces import ActivationView
from upswell.kube.client import Json
from upswell.runtime import conditions
from upswell.runtime.conditions import Condition
from upswell.scaling.recommendation import Rule, Sizing
from upswell.scaling.scaler import Scaler
from upswell.scaling.scaler_set import Decision, ScalerSet


class Mirrored(NamedTuple):
    """What a HorizontalPodAutoscaler says, in place of a decision of ours."""

    desired: int | None
    load: str
    limited: Condition
    last_scale_time: str | None


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one reconciliation of an autoscaler ended."""

    able: Condition
    metrics: Condition = conditions.NOT_DECIDING
    decision: Decision | None = None
    why: str = ""
    replicas: int | None = None
    """The target's replicas afterwards."""
    activation: ActivationView | None = None
    mirrored: Mirrored | None = None
    serving: Condition | None = None
    """None if the pods were not looked at."""
    grant: Grant | None = None

    @property
    def desired(self) -> int | None:
        return self.decision.replicas if self.decision else self.mirrored.desired if self.mirrored else None


def build_status(
    autoscaler: Autoscaler,
    outcome: Outcome,
    scalers: ScalerSet | None,
    before: Json,
    *,
    is_edited: bool,
) -> Json:
    """Unless the object `is_edited` since `before`, the effective spec is taken from there: it is costly to build."""
    parsed, decision = autoscaler.parsed, outcome.decision
    valid = conditions.valid_spec(parsed)
    activation, mirrored = outcome.activation, outcome.mirrored
    serving, history = outcome.serving or conditions.SERVING, autoscaler.history
    standby, sleep = (activation.standby, activation.able) if activation else (None, None)
    # What the cluster cannot do leaves the workload served, but settings that can never work are the user's to mend.
    if standby and standby.reason == conditions.INVALID_STANDBY and sleep and sleep.holds is not False:
        sleep = standby
    ready = conditions.ready(valid, outcome.able, serving, outcome.metrics, sleep)
    message, is_moving = _message(outcome, ready), outcome.desired != outcome.replicas
    status: Json = {
        "observedGeneration": autoscaler.generation,
        "actualScale": outcome.replicas,
        "desiredScale": outcome.desired,
        "message": message,
        "scheduledBounds": _scheduled_bounds(parsed.spec) if parsed.spec and parsed.spec.schedules else None,
        "warnings": [*parsed.warnings, *(activation.warnings if activation else ())] or None,
        "activation": _activation(activation, before.get("activation", {})),
        "capacityPool": _grant(outcome.grant, before.get("capacityPool")),
        "effectiveSpec": (parsed.spec and parsed.spec.to_json()) if is_edited else before.get("effectiveSpec"),
        "lastScaleTime": next(
            (it["timestamp"] for it in history[::-1] if it.get("success")), before.get("lastScaleTime")
        ),
        "scalingHistory": list(history) or None,
        "conditions": conditions.to_json(
            {
                conditions.READY: ready,
                conditions.VALID_SPEC: valid,
                conditions.ABLE_TO_SCALE: outcome.able,
                conditions.METRICS_AVAILABLE: outcome.metrics,
                conditions.SCALING_LIMITED: mirrored.limited
                if mirrored
                else conditions.scaling_limited(decision, outcome.why),
                **(
                    conditions.of_aibrix(outcome.able, is_moving=is_moving, why=message) if autoscaler.is_aibrix else {}
                ),
                **({conditions.ABLE_TO_SERVE: serving} if outcome.serving else {}),
                **({conditions.ABLE_TO_SLEEP: activation.able} if activation else {}),
                **({conditions.ABLE_TO_STAND_BY: standby} if standby else {}),
            },
            before.get("conditions", ()),
            generation=autoscaler.generation,
            now=timestamp(time.time()),
        ),
    }
    if decision and scalers:
        status |= _readings(decision, scalers)
    if mirrored:
        status |= without_nulls({"load": mirrored.load, "lastScaleTime": mirrored.last_scale_time})
    return without_nulls(status)


def _scheduled_bounds(spec: Spec) -> Json:
    schedule = spec.schedule_at(time.time())
    bounds = spec.during(schedule)
    active = {"activeSchedule": schedule.name} if schedule else {}
    return active | {"effectiveMinReplicas": bounds.min_replicas, "effectiveMaxReplicas": bounds.max_replicas}


def _message(outcome: Outcome, ready: Condition) -> str:
    if outcome.able.reason == conditions.PAUSED:
        return f"paused; {outcome.why}"
    if not outcome.able.holds:
        return ready.message
    if outcome.serving and not outcome.serving.holds:
        return f"{outcome.serving.message}; {outcome.why}"
    sleep = outcome.activation.status if outcome.activation else None
    return f"waking; {sleep['message']}" if sleep and sleep["state"] == "Waking" else outcome.why


def _activation(view: ActivationView | None, before: Json) -> Json | None:
    """The last wake-up outlives a change of owner."""
    if view is None or view.status is None:
        return before or None if view and view.wakeable else None
    return without_nulls({"lastWake": before.get("lastWake")}) | view.status


def _grant(grant: Grant | None, before: Json | None) -> Json | None:
    if grant is None or grant.pods is None:
        return before if grant else None
    return {"name": grant.pool, "wanted": grant.wanted, "granted": grant.granted}


def _readings(decision: Decision, scalers: ScalerSet) -> Json:
    step, ready = decision.step, decision.state.ready
    metrics = [_metric(key, scaler, ready) for key, scaler in scalers.scalers.items()]
    loads = (f"{figure(it['perPod']) if 'perPod' in it else '?'}/{figure(it['target'])}" for it in metrics)
    hold = without_nulls({"reason": step.rule.value, "until": _wall_time(step.until)})
    return {
        "readyPods": ready,
        "load": ", ".join(loads),
        "hold": None if step.rule is Rule.LOAD else hold,
        "metrics": metrics,
    }


def _metric(key: MetricKey, scaler: Scaler, ready: int) -> Json:
    entry: Json = {"name": str(key.metric), "target": scaler.settings.target, "panicking": scaler.panicking}
    slots = scaler.slots
    if slots.engine:
        entry["engine"] = slots.engine
    if slots.is_known or (slots.count and slots.shows_queue and scaler.settings.learns_target):
        entry |= {"slots": round(slots.count, 2), "slotsBasis": slots.basis.value}
    stable, panic = scaler.stable, scaler.panic
    if stable is None or panic is None or scaler.has_lapsed(now=time.monotonic()):
        return entry
    return entry | {
        "stable": round(stable, 6),
        "panic": round(panic, 6),
        "perPod": round(stable / max(1, ready), 6),
        "time": _wall_time(scaler.sampled_at),
        **({"adaptive": _sizing(scaler.sizing)} if scaler.sizing else {}),
    }


def _sizing(sizing: Sizing) -> Json:
    figures = {
        "offeredLoad": sizing.offered,
        "slotsWanted": sizing.slots,
        "slotsPerPod": sizing.pod_slots,
        "startupSeconds": sizing.startup,
        "serviceSeconds": sizing.service_seconds,
        "lateFraction": sizing.late_fraction,
    }
    return {name: round(value, 4) for name, value in without_nulls(figures).items()} | {"basis": sizing.basis.value}


def _wall_time(monotonic: float | None) -> str | None:
    return None if monotonic is None else timestamp(monotonic - time.monotonic() + time.time())
