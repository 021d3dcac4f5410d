"""What an activation has to report: whether its target can sleep, whether requests are served, and why not."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from upswell.activation.idleness import Evidence
from upswell.activation.lifecycle import Phase, State
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.services import Key, ServiceCache
from upswell.cache.targets import Target
from upswell.control.activation.route import Route
from upswell.control.activation.wake_up import WakeUp
from upswell.control.interfaces import ActivationView
from upswell.control.link.records import Load
from upswell.control.recorder import Recorder
from upswell.kube.client import ApiError, Json
from upswell.runtime.conditions import ABLE_TO_SERVE, Condition, condition_of
from upswell.runtime.debounce import Debouncer
from upswell.sources.load import Traffic
from upswell.sources.owners import Claim
from upswell.sources.pods import Pod, PodIndex, Workload
from upswell.sources.reader import Problem

OTHER_ENDPOINTS = "OtherEndpoints"
_ABLE = Condition(True, "Armed", "requests can be held while the target sleeps")
_UNREACHED_ADVICE = "check the Service's ports, NetworkPolicies and any mesh"
_WAKE_FAILED = "WakeFailed"
_PATIENCE = 5.0
_OUTAGE_WAKES_AFTER = 30.0
_TIME_OUT_COUNTS_FOR = 60.0
_NOT_IN_PATH = Problem(
    "NotInPath", "the Service has a selector, so requests pass no activator; remove the selector, or use a pod source"
)
_UNREPORTED = Problem("ActivatorsMissing", "not every activator has reported")


def service_problem(key: Key, services: ServiceCache, pods: PodIndex, target: Target) -> Condition | None:
    """Why the Service and the target do not go together."""
    (namespace, name), ref, scale = key, target.ref, target.scale
    if (service := services.services.get(key)) is None:
        return Condition(False, "ServiceNotFound", f"the Service {name} does not exist")
    if service.problem or scale is None:
        return service.problem
    if scale.selector is None:
        return Condition(False, "NoSelector", f"the scale of {ref} has no selector, so its pods are unknown")
    if service.selector is None:
        others = ", ".join(services.other_routes(key)[:3])
        message = (
            f"requests bypass the activators through the EndpointSlice {others}; Upswell removes what an old selector "
            "left behind, but endpoints that were written by hand are yours to delete"
        )
        return Condition(False, OTHER_ENDPOINTS, message) if others else None
    # The claim is that of a target that is awake, since its pods stay for a moment after it has gone to zero.
    workload = pods.workload(namespace, scale.selector, Claim(ref.identity))
    own = {pod.uid for pod in workload.pods}
    for pod in pods.workload(namespace, service.selector).pods:
        if pod.uid not in own:
            message = f"the Service {name} also selects {pod.name}, which is not a pod of {ref}; narrow its selector"
            return Condition(False, "SharedService", message)
    if workload.ready and not any(service.selector.matches(pod.labels) for pod in workload.ready):
        return Condition(False, "WrongService", f"the Service {name} does not select the pods of {ref}")
    return None


class ActivationStatus:
    """Remembers what has gone wrong with one activation, and for how long, and puts it into words."""

    def __init__(self, recorder: Recorder, autoscaler: Autoscaler | None) -> None:
        self.trouble: str | None = None
        """Why no pod is coming up."""
        self._recorder, self._debouncer = recorder, Debouncer()
        self._has_pods = self._lacks_pause = False
        self._tcp_connections: dict[str, tuple[str, int]] = {}
        stored = condition_of(autoscaler.stored_status if autoscaler else {}, ABLE_TO_SERVE)
        self._failure: str | None = stored.get("message") if stored.get("reason") == _WAKE_FAILED else None

    def fell_asleep(self, *, has_failed: bool) -> None:
        """Sleep removes the failing pod, but not its cause, so that stays in status until a pod is ready."""
        if self.trouble or has_failed:
            cause = self.trouble or "no pod passed its readiness check in time"
            self._failure = f"the target went back to sleep without a ready pod: {cause}"

    def report_cut_connections(
        self, autoscaler: Autoscaler | None, pods: Sequence[Pod], tcp_per_pod: Mapping[str, int]
    ) -> None:
        """Record an Event for each pod that has begun to stop with TCP connections open. Nothing waits for those."""
        before, self._tcp_connections = (
            self._tcp_connections,
            {it.uid: (it.name, tcp_per_pod.get(it.uid, 0)) for it in pods},
        )
        for uid in before.keys() - self._tcp_connections.keys():
            name, last_count = before[uid]  # A pod that exits at once may have closed them before we hear of it.
            if autoscaler and (count := tcp_per_pod.get(uid, last_count)):
                open_ones = "1 open TCP connection" if count == 1 else f"{count} open TCP connections"
                self._recorder.warn(autoscaler, "ConnectionsCut", f"pod {name} is stopping with {open_ones}")

    async def diagnose_pods(
        self, autoscaler: Autoscaler | None, state: State, target: Target, workload: Workload, wake_up: WakeUp | None
    ) -> None:
        before, pods, self._has_pods = self.trouble, workload.pods, bool(workload.pods)
        if state.has_ready_pod:
            self._failure = None
        if workload.ready:
            self._lacks_pause = not all(pod.lifecycle.pauses_before_stop for pod in workload.ready)
        if wake_up and wake_up.uncounted and wake_up.refusal:
            self.trouble = wake_up.refusal
        elif state.has_ready_pod or not (target.scale and target.scale.replicas):
            self.trouble = None
        elif pods:
            self.trouble = next((f"pod {it.name}: {it.lifecycle.trouble}" for it in pods if it.lifecycle.trouble), None)
        elif time.monotonic() - state.awake_since > 1 and not self.trouble and target.version:
            with contextlib.suppress(ApiError):
                found = condition_of((await target.read_whole()).get("status", {}), "ReplicaFailure")
                self.trouble = found.get("message")
        if self.trouble and not before and autoscaler:
            self._recorder.warn(autoscaler, "WakeStalled", f"no pod is up: {self.trouble}")

    def view(
        self,
        state: State,
        evidence: Evidence,
        problem: Condition | None,
        bypass: Condition | None,
        route: Route | None,
        wake_up: WakeUp | None,
    ) -> ActivationView:
        load, outage, now = route.load() if route else Load(), route.outage() if route else None, time.monotonic()
        is_unserved = self._debouncer.has_lasted("unserved", outage is not None, _OUTAGE_WAKES_AFTER, now=now)
        uncertainty = _NOT_IN_PATH if route and evidence.has_selector else None if load.complete else _UNREPORTED
        nodes = sorted(activator.node for activator in route.chosen) if route else []
        status = self._describe(state, evidence) | {"held": load.held, "activators": nodes}
        # A selector that we gave is about to be taken off again.
        is_direct = route is not None and evidence.has_selector and not route.service.selector_is_ours
        return ActivationView(
            able=problem or bypass or self._sleep_obstacle(evidence, route, outage, now) or _ABLE,
            outage=self._outage(state, evidence, load, now),
            # A schedule that switches it off should still wait for its work, which needs no request to wake it.
            wakeable=not (problem or is_unserved or (bypass and not evidence.off_reason)),
            traffic=Traffic(load.held, load.concurrency, load.rps, uncertainty, state.is_cold),
            uncounted=wake_up.uncounted if wake_up else 0,
            status=status | ({"lastWake": wake_up.timeline.entry} if wake_up else {}),
            warnings=tuple(self._warnings(evidence)) if is_direct else (),
            drainer=None if evidence.has_selector else route,
        )

    def _sleep_obstacle(
        self, evidence: Evidence, route: Route | None, outage: Condition | None, now: float
    ) -> Condition | None:
        """Passing faults, as while an activator restarts, change no condition."""
        unreached = route.unreached() if route and evidence.has_ready_pod and not evidence.off_reason else None
        hidden = evidence.pods.problem if evidence.pods and evidence.has_ready_pod and evidence.has_selector else None
        findings = {
            "outage": outage,
            "unreached": unreached and Condition(False, "PodsUnreachable", f"{unreached}; {_UNREACHED_ADVICE}"),
            "hidden": hidden and Condition(False, "IdlenessUnknown", f"cannot tell if it is idle: {hidden}"),
        }
        has_lasted = self._debouncer.has_lasted
        lasting = [it for name, it in findings.items() if has_lasted(name, bool(it), _PATIENCE, now=now) and it]
        return lasting[0] if lasting else None

    def _outage(self, state: State, evidence: Evidence, load: Load, now: float) -> Condition | None:
        if state.phase is Phase.ASLEEP and evidence.spec and evidence.spec.paused:
            return Condition(False, "PausedAtZero", "the target is asleep and spec.paused is true, so nothing wakes it")
        if self.trouble and not self._has_pods:
            return Condition(False, "PodsNotCreated", f"no pod can be created: {self.trouble}")
        if self._failure and state.is_cold:
            return Condition(False, _WAKE_FAILED, self._failure)
        if load.timed_out_at is not None and now - load.timed_out_at < _TIME_OUT_COUNTS_FOR:
            message = "within the last minute a request was given up, because no pod took it within holdTimeout"
            return Condition(False, "RequestsTimingOut", message)
        return None

    def _describe(self, state: State, evidence: Evidence) -> Json:
        name, message = "Awake", state.why_awake or ""
        if state.phase.is_drowsy:
            name, message = "Drowsy", "idle; the activators are entering the path"
        elif state.phase is Phase.STANDBY:
            name = "Standby"
        elif state.phase is Phase.WAKING:
            name, message = "Waking", "a pod is starting"
        elif state.phase is Phase.ASLEEP:
            name, message = "Asleep", "requests are held, and wake the target"
            if evidence.off_reason:
                message = evidence.off_reason + ("; requests are refused" if evidence.refuses_requests else "")
            elif evidence.has_no_grant and evidence.held:
                message = "requests are held until its CapacityPool has room"
            elif evidence.spec and evidence.spec.paused:
                message = "requests are held until the pause ends"
            elif evidence.spec and evidence.spec.min_replicas:
                message = "requests are held until the target is scaled up"
        return {"state": name, "message": f"no pod is up: {self.trouble}" if self.trouble else message}

    def _warnings(self, evidence: Evidence) -> Iterator[str]:
        """Those for a Service with a selector."""
        if evidence.spec and evidence.spec.activation and evidence.spec.activation.max_concurrency:
            yield "spec.activation.maxConcurrency: is enforced only for a Service without a selector"
        if self._lacks_pause:
            yield (
                "spec.activation: requests reach the pods directly, and one that arrives as a pod stops can fail; "
                "give the pods a preStop sleep of 5 s and a longer terminationGracePeriodSeconds"
            )
        if evidence.pods and evidence.pods.warning:
            yield f"spec.activation: {evidence.pods.warning}"
