"""The state machine of one wake-up: a first pod of our own and its hand-over, or else ordinary scaling.

    From      When                                        To        Action
    Creating                                              Creating  create the first pod
    Creating  it was created                              Starting
    Starting  it runs, and a twin would harm nobody       Starting  count it in the target's replicas
    Starting  a twin would, and the target is idle        Retiring
    Starting  it was counted                              Counted   hand it to the ReplicaSet
    Counted   the ReplicaSet has it                       Adopted
    Adopted   the twin is gone                            Done      restore its deletion cost
    any       the pod or a step failed for good           Fallback  scale up in the ordinary way
    Fallback  that is done, or our pod must first go      Retiring  drain the pod, and delete it
    Retiring  the pod is gone                             Done, or Fallback if the scale-up is still to come

The ReplicaSet makes a *twin* when the replicas rise, and deletes it on finding that it has a pod too many. The replicas
do not rise beside our pod if that twin could evict a pod or make a node be provisioned. The one exception is a deleted
pod that outlasts its grace period, as on a dead node.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

ACCEPT_SECONDS = 10.0
"""A kubelet that has not taken the pod by then is not going to."""
PENDING_SECONDS = 30.0
"""A pod that is still pulling or initialising by then is handed over as it is."""
HAZARD_SECONDS = 5.0
"""How long a pod that is not ready waits for a hazard to pass. A ready one serves for as long as it is used."""
DELETION_SECONDS = 60.0
"""How long a twin gets to disappear, and our own pod beyond its grace period."""
BEACON_SECONDS = 600.0
"""A beacon starts after the pod's own images are pulled, so its failure can come this long after the hand-over."""


class Phase(enum.Enum):
    """How far a wake-up has come."""

    CREATING = enum.auto()
    STARTING = enum.auto()
    COUNTED = enum.auto()
    ADOPTED = enum.auto()
    FALLBACK = enum.auto()
    RETIRING = enum.auto()
    DONE = enum.auto()


class Action(enum.Enum):
    """A call to make. Each is asked for until it is observed to have succeeded or failed."""

    CREATE_POD = enum.auto()
    COUNT_POD = enum.auto()
    HAND_OVER = enum.auto()
    RESTORE_COST = enum.auto()
    SCALE_UP = enum.auto()
    DELETE_POD = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class FirstPod:
    """The pod that we created, as the watch shows it."""

    is_ours: bool = True
    """The PodAutoscaler still controls it."""
    is_accepted: bool = False
    is_running: bool = False
    is_ready: bool = False
    is_terminating: bool = False
    trouble: str | None = None
    grace_seconds: float = 0
    has_beacon: bool = False
    beacon_failed: bool = False
    """The beacon alone keeps it from starting."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    """The first pod and its target at one moment, and how the last action ended."""

    pod: FirstPod | None = None
    replicas: int = 0
    succeeded: Action | None = None
    failure: str | None = None
    """Why the last action can never succeed. One that may succeed later leaves both fields None."""
    twin_hazard: str | None = None
    is_hazard_passing: bool = False
    """The hazard is only that we cannot judge yet, so it is no reason to give up the pod."""
    has_twin: bool = False
    has_other_ready_pod: bool = False
    is_needed: bool = True
    """What started the wake-up still holds."""
    is_idle: bool = False
    """The target could go to sleep."""
    hold_timeout: float = 300


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """All that the machine remembers between steps. Times are on the monotonic clock."""

    phase: Phase = Phase.CREATING
    since: float
    is_counted: bool = False
    """Until then our pod, or the attempt at it, stands for a replica that the target's spec lacks."""
    was_seen: bool = False
    hazard_since: float = math.inf
    has_own_cost: bool = False
    deleted_at: float | None = None
    fallback_reason: str | None = None


Step = tuple[State, list[Action]]


def recover(observed: Observed, now: float) -> State:
    """The state for a first pod that an earlier owner left, or whose creation we never heard the answer to."""
    return State(phase=Phase.STARTING, since=now, is_counted=observed.replicas > 0, was_seen=True)


def step(state: State, observed: Observed, now: float) -> Step:
    """The next state, and the next call to make."""
    state = replace(state, was_seen=state.was_seen or observed.pod is not None)
    if observed.failure and state.phase in (Phase.CREATING, Phase.COUNTED):
        return _fall_back(state, observed, observed.failure, now)
    return _PHASES[state.phase](state, observed, now)


def _enter(phase: Phase, state: State, observed: Observed, now: float) -> Step:
    return step(replace(state, phase=phase, since=now), replace(observed, succeeded=None, failure=None), now)


def _fall_back(state: State, observed: Observed, reason: str, now: float) -> Step:
    return _enter(Phase.FALLBACK, replace(state, fallback_reason=reason), observed, now)


def _creating(state: State, observed: Observed, now: float) -> Step:
    if observed.succeeded is Action.CREATE_POD:
        return _enter(Phase.STARTING, state, observed, now)
    return state, [Action.CREATE_POD]


def _starting(state: State, observed: Observed, now: float) -> Step:
    pod, waited = observed.pod, now - state.since
    if observed.succeeded is Action.COUNT_POD:
        return _enter(Phase.COUNTED, replace(state, is_counted=True), observed, now)
    if state.was_seen and (pod is None or pod.is_terminating):
        return _fall_back(state, observed, "the first pod was deleted", now)
    if pod and pod.trouble:
        return _fall_back(state, observed, f"the first pod did not start: {pod.trouble}", now)
    if not (pod and (pod.is_accepted or pod.is_running)):
        reason = f"the kubelet did not take the first pod within {ACCEPT_SECONDS:.0f} s"
        return _fall_back(state, observed, reason, now) if waited > ACCEPT_SECONDS else (state, [])
    if not pod.is_running and waited <= PENDING_SECONDS:
        return state, []
    return _enter(Phase.COUNTED, state, observed, now) if state.is_counted else _count(state, observed, pod, now)


def _count(state: State, observed: Observed, pod: FirstPod, now: float) -> Step:
    if observed.twin_hazard is None:
        return replace(state, hazard_since=math.inf), [Action.COUNT_POD]
    if observed.is_idle:  # No replica is wanted in its place.
        return _enter(Phase.RETIRING, replace(state, is_counted=True), observed, now)
    if pod.is_ready or observed.is_hazard_passing:
        return replace(state, hazard_since=math.inf), []
    if now - state.hazard_since > HAZARD_SECONDS:
        return _fall_back(state, observed, observed.twin_hazard, now)
    return replace(state, hazard_since=min(state.hazard_since, now)), []


def _counted(state: State, observed: Observed, now: float) -> Step:
    pod = observed.pod
    if observed.succeeded is Action.HAND_OVER or (pod and not pod.is_ours):
        return _enter(Phase.ADOPTED, state, observed, now)
    if pod is None or pod.is_terminating:
        return _enter(Phase.DONE, state, observed, now)
    return state, [Action.HAND_OVER]


def _adopted(state: State, observed: Observed, now: float) -> Step:
    pod, waited = observed.pod, now - state.since
    state = replace(state, has_own_cost=state.has_own_cost or observed.succeeded is Action.RESTORE_COST)
    if pod is None or pod.is_terminating:
        return _enter(Phase.DONE, state, observed, now)
    # A pod whose beacon cannot start never turns Ready, and its ReplicaSet would keep it all the same.
    if pod.beacon_failed:
        return _fall_back(state, observed, f"the first pod did not start: {pod.trouble}", now)
    if not state.has_own_cost:
        is_settled = not (pod.is_ours or observed.has_twin) or waited > DELETION_SECONDS
        return state, [Action.RESTORE_COST] if is_settled else []
    is_undecided = pod.has_beacon and not (pod.is_running or pod.trouble)
    if is_undecided and waited < max(BEACON_SECONDS, observed.hold_timeout):
        return state, []
    return _enter(Phase.DONE, state, observed, now)


def _fallback(state: State, observed: Observed, now: float) -> Step:
    if state.is_counted or observed.succeeded is Action.SCALE_UP:
        return _enter(Phase.RETIRING, replace(state, is_counted=True), observed, now)
    if observed.pod and observed.twin_hazard and state.deleted_at is None:
        return _enter(Phase.RETIRING, state, observed, now)
    if observed.failure and not observed.is_needed:
        return _enter(Phase.RETIRING, replace(state, is_counted=True), observed, now)
    return state, [Action.SCALE_UP]


def _retiring(state: State, observed: Observed, now: float) -> Step:
    pod = observed.pod
    if state.deleted_at is None and (observed.succeeded is Action.DELETE_POD or (pod and pod.is_terminating)):
        state = replace(state, deleted_at=now)
    if pod and state.deleted_at is None:
        # A pod that could be serving stays until its replacement can, unless it holds the replacement's room.
        is_replaced = observed.has_other_ready_pod or observed.is_idle or not state.is_counted
        is_useful = pod.is_running and not (pod.trouble or is_replaced)
        return state, [] if is_useful and now - state.since < observed.hold_timeout else [Action.DELETE_POD]
    if pod and state.deleted_at is not None:
        is_in_the_way = observed.twin_hazard is not None and not state.is_counted
        patience = pod.grace_seconds + DELETION_SECONDS if pod.is_accepted else ACCEPT_SECONDS
        if (is_in_the_way or not pod.is_terminating) and now - state.deleted_at < patience:
            return state, []
    return _enter(Phase.DONE if state.is_counted else Phase.FALLBACK, state, observed, now)


_PHASES: dict[Phase, Callable[[State, Observed, float], Step]] = {
    Phase.CREATING: _creating,
    Phase.STARTING: _starting,
    Phase.COUNTED: _counted,
    Phase.ADOPTED: _adopted,
    Phase.FALLBACK: _fallback,
    Phase.RETIRING: _retiring,
    Phase.DONE: lambda state, observed, now: (state, []),
}
