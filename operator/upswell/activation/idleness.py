"""Whether a target may go to sleep or on standby now. Every reason to stay awake is in this file."""

import math
from dataclasses import dataclass, replace

from upswell.api.activation import Standby
from upswell.api.clock import format_duration
from upswell.api.spec import Spec
from upswell.capacity.model import IDLE_SECONDS

START_UP_SECONDS = 600.0
"""A pod that shows no trouble may load its model for this long, even though every client has given up."""
TRIAL_SECONDS = 60.0
"""A pod that was started only to try a new template goes after this long, if no request has come."""
_READING_IS_FRESH = 2.0
_JUST_NOW_SECONDS = 5.0


@dataclass(frozen=True, slots=True, kw_only=True)
class PodActivity:
    """What the pods' own metrics say about their requests, as of the autoscaler's latest sample."""

    quiet_since: float | None = None
    """Every pod's request counter has stood still from then until `read_at`."""
    read_at: float = -math.inf
    busy_at: float = -math.inf
    """When they last showed a request. A first reading shows none, since it has nothing to compare with."""
    problem: str | None = None
    """Why the pods' requests cannot be seen."""
    warning: str | None = None

    def was_just_busy(self, *, now: float) -> bool:
        """One more request would now put sleep off by a few seconds at most."""
        return self.quiet_since is None or now - self.quiet_since < _JUST_NOW_SECONDS

    def quiet_seconds(self, *, now: float) -> float:
        is_known = self.quiet_since is not None and now - self.read_at < _READING_IS_FRESH
        return self.read_at - (self.quiet_since or 0) if is_known else 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """All that bears on whether a target is idle."""

    spec: Spec | None
    """With the bounds of the schedule in force. None if no valid autoscaler acts on the target."""
    pods: PodActivity | None
    """None while the autoscaler takes no samples, or our view of the cluster is stale."""
    obstacle: str | None = None
    """A fault that rules sleep out, such as a Service whose requests cannot be held."""
    unwakeable: str | None = None
    """Why a request would not wake it, or would then fail. A schedule may switch it off all the same."""
    off_reason: str | None = None
    """Set while a schedule has the target switched off, or its RevisionSet has no use for it."""
    refuses_requests: bool = False
    has_no_grant: bool = False
    """Its CapacityPool allows it no pod. So it sleeps without waiting for idleAfter, and does not wake."""
    scalers_permit_sleep: bool = True
    scalers_permit_early_sleep: bool = True
    has_external_load: bool = False
    is_kept_warm: bool = False
    """The schedule in force asks for pods."""
    has_ready_pod: bool = False
    in_trouble: bool = False
    has_lost_readiness: bool = False
    """A pod that runs has lost its readiness, as an overloaded one does."""
    is_rolling_out: bool = False
    """The ready pods are of one template, and a pod of another has yet to become ready."""
    has_selector: bool = False
    """Requests can reach the pods without passing an activator. The fields below come from the activators."""
    all_reported: bool = True
    held: int = 0
    in_flight: int = 0
    has_open_work: bool = False
    """A pod has a request or a TCP connection, even a silent one."""
    idle_seconds: float = 0
    """It counts from this owner's start at the earliest."""
    request_ago: float = math.inf
    """The time since the last request, even if that came under another owner."""

    @property
    def standby(self) -> Standby | None:
        return self.spec.activation.standby if self.spec and self.spec.activation else None

    @property
    def is_work_hidden(self) -> bool:
        is_unreadable = self.has_ready_pod and self.pods is not None and self.pods.problem is not None
        return self.has_selector and (is_unreadable or self.has_lost_readiness)


def idle_blocker(evidence: Evidence, *, awake_for: float, hidden_for: float, is_trial: bool, now: float) -> str | None:
    """Why the target must stay awake, or None if it may sleep.

    `awake_for` counts from the moment that it got its first ready pod or lost its last, or else from the start of the
    wake-up. `hidden_for` is how long its work has been hidden since a schedule switched it off.
    """
    spec, pods = evidence.spec, evidence.pods
    if evidence.obstacle or spec is None or spec.activation is None or pods is None:
        return evidence.obstacle or "the autoscaler is not acting"
    if evidence.off_reason:
        return _switch_off_blocker(evidence, pods, spec.activation.idle_after, hidden_for, now)
    if spec.paused or spec.min_replicas:
        return "it is paused" if spec.paused else f"minReplicas is {spec.min_replicas}"
    if evidence.unwakeable:
        return evidence.unwakeable
    if not evidence.all_reported:
        return "not every activator has reported"
    is_starting = not (evidence.has_ready_pod or evidence.in_trouble)
    if is_starting and awake_for < max(spec.activation.hold_timeout, START_UP_SECONDS):
        return "a pod is starting"
    if evidence.has_lost_readiness and evidence.has_selector:
        return "a pod that lost its readiness may still be at work"
    if evidence.is_rolling_out:  # The next wake-up would get the new template, which may never work.
        return "a rollout has not finished"
    return _traffic_blocker(evidence, spec, spec.activation.idle_after, pods, awake_for, is_trial, now)


def idle_for_a_pool(evidence: Evidence, *, awake_for: float, now: float) -> float | None:
    """For how long the target has been idle, if it would go to sleep were its pool to take its grant away."""
    ungranted = replace(evidence, has_no_grant=True, off_reason=None)
    if evidence.pods is None or idle_blocker(ungranted, awake_for=awake_for, hidden_for=0, is_trial=False, now=now):
        return None
    return _idle_seconds(evidence, evidence.pods, awake_for, now)


def needs_full_pod(evidence: Evidence, *, now: float) -> bool:
    """Whether something shows that the target must not be on standby. Missing evidence shows nothing."""
    spec, standby = evidence.spec, evidence.standby
    if spec and (standby is None or spec.paused):
        return True
    if evidence.off_reason:  # Its pod is about to go, and gets no more requests.
        return False
    busy_ago = now - evidence.pods.busy_at if evidence.pods and evidence.has_selector else math.inf
    is_called = min(evidence.request_ago, busy_ago) < (standby.after if standby else _JUST_NOW_SECONDS)
    is_busy = is_called or evidence.held or evidence.in_flight or evidence.has_external_load
    is_unsettled = evidence.is_rolling_out or not evidence.has_ready_pod
    return bool(is_busy or is_unsettled or evidence.is_kept_warm or evidence.obstacle or evidence.unwakeable)


def idle_for_standby(evidence: Evidence, *, awake_for: float, now: float) -> float | None:
    """For how long the target has been idle, or None if a request could have gone unseen."""
    pods = evidence.pods
    if evidence.spec is None or pods is None or not (evidence.all_reported and evidence.scalers_permit_early_sleep):
        return None
    is_unread = evidence.has_selector and not pods.quiet_seconds(now=now)
    return None if is_unread else _idle_seconds(evidence, pods, awake_for, now)


def _idle_seconds(evidence: Evidence, pods: PodActivity, awake_for: float, now: float) -> float:
    is_read = evidence.has_ready_pod and evidence.has_selector
    return min(evidence.idle_seconds, awake_for, pods.quiet_seconds(now=now) if is_read else math.inf)


def _traffic_blocker(
    evidence: Evidence, spec: Spec, idle_after: float, pods: PodActivity, awake_for: float, is_trial: bool, now: float
) -> str | None:
    idle, idle_after = _idle_seconds(evidence, pods, awake_for, now), max(idle_after, spec.behavior.scale_down_delay)
    # idleAfter is what covers a silent connection, and work that the pods' page does not show.
    is_early = evidence.has_no_grant and not (evidence.has_open_work or (evidence.has_selector and pods.warning))
    if is_early:
        idle_after = min(idle_after, IDLE_SECONDS)
    if is_trial and evidence.has_ready_pod:
        idle_after = min(idle_after, TRIAL_SECONDS)
    if evidence.held or evidence.in_flight or idle < idle_after:
        return f"it sleeps after {format_duration(idle_after)} without a request"
    if not (evidence.scalers_permit_early_sleep if is_early else evidence.scalers_permit_sleep):
        return "the scalers are warming up, or an external source is busy or blind"
    return None


def _switch_off_blocker(
    evidence: Evidence, pods: PodActivity, idle_after: float, hidden_for: float, now: float
) -> str | None:
    """A schedule that switches the target off waits for running work, but not for an idle period."""
    if evidence.is_work_hidden and hidden_for < idle_after:
        return f"it is to be {evidence.off_reason}, but its work cannot be seen and gets {format_duration(idle_after)}"
    is_read = evidence.has_selector and evidence.has_ready_pod and not evidence.is_work_hidden
    is_drained = evidence.all_reported and (not evidence.has_open_work or evidence.idle_seconds >= idle_after)
    if (is_read and not pods.quiet_seconds(now=now)) or not is_drained:
        return f"it is to be {evidence.off_reason} once no request is running"
    return None
