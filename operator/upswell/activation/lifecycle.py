"""The state machine of a target that can sleep.

    From       When                                       To         Action
    Awake      it is idle for standby.after               Standby    once `upswell.activation.standby` has got there
    Standby    a request, or any other need for the pod   Awake      that machine restores the pod
    either     it is idle for idleAfter                   Diverting  choose the activators, and proxy through them
    Diverting  the slice has propagated, pods reachable   Draining   the activators hold new requests
    Draining   they have confirmed, and it is still idle  Draining   scale to zero
    Draining   they are slow to confirm                   Diverting  they forward again
    either     a request, or any reason to stay awake     Awake      they forward again
    any        the replicas are 0                         Asleep
    Asleep     a request is held, or the template changed Waking     wake
    Asleep     the same, but its pool has no room         Asleep
    Asleep     someone raised the replicas                Waking
    Waking     a pod is ready                             Awake      serve directly, once that route has propagated
    Waking     no pod came, and it is idle                Diverting
    any        the activation is removed                  Releasing  wake, restore the selector, delete the slice
    Releasing  our slice is gone                          Released

Beside the phase there is a mode, which says whether our EndpointSlice lists the activators. `_mode` has its rules.

`step` is called again after every change and every second or two, so an action that failed is simply asked for
again. Nothing here outlives an owner: `recover` reads the state back from the cluster.
"""

import enum
from dataclasses import dataclass, replace

from upswell.activation.idleness import Evidence, idle_blocker, idle_for_standby, needs_full_pod

CONFIRM_SECONDS = 1.0
"""How long the activators get to confirm that they have stopped forwarding."""
SUCCESSOR_SECONDS = 5.0
"""An autoscaler that is being replaced has a successor by then, and its target and Service can stay as they are."""
_FIRST_READING_SECONDS = 30.0
"""A new pod that is quiet has been read as quiet by then."""
UNSEEN_SECONDS = 15.0
"""Standby outlasts so long a gap in the evidence, as at a change of owner. After that the pod might be in use."""
RELEASE_SECONDS = 600.0
"""After this long the slice is deleted, even though no pod is ready or a connection is still open."""


class Phase(enum.Enum):
    """Where a target stands between serving and sleeping."""

    AWAKE = enum.auto()
    STANDBY = enum.auto()
    DIVERTING = enum.auto()
    DRAINING = enum.auto()
    ASLEEP = enum.auto()
    WAKING = enum.auto()
    RELEASING = enum.auto()
    RELEASED = enum.auto()

    @property
    def is_drowsy(self) -> bool:
        """The target is idle, and on its way to zero."""
        return self in (Phase.DIVERTING, Phase.DRAINING)


class Mode(enum.Enum):
    """Whether our EndpointSlice sends requests to the activators, or leaves them to go straight to the pods."""

    PROXY = enum.auto()
    SERVE = enum.auto()


class Action(enum.Enum):
    """Something for the reconciler to do."""

    CHOOSE_ACTIVATORS = enum.auto()
    SCALE_TO_ZERO = enum.auto()
    WAKE_FOR_REQUEST = enum.auto()
    WAKE_FOR_TEMPLATE = enum.auto()
    WAKE_FOR_RELEASE = enum.auto()
    RESTORE_SELECTOR = enum.auto()
    REMOVE_SELECTOR = enum.auto()
    CLEAR_ENDPOINTS = enum.auto()
    DELETE_SLICE = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    """What is known of a target, its Service and its activators at one moment."""

    evidence: Evidence
    replicas: int | None
    """None if the target does not exist."""
    propagation_delay: float
    is_wanted: bool = True
    """An autoscaler still asks for this activation."""
    is_waking: bool = False
    """A wake-up is under way."""
    is_on_standby: bool = False
    """Its pod has shrunk or is suspended, and nothing is being done to it."""
    is_restoring: bool = False
    """It has a pod that must get no request yet, or that we are still growing back or replacing."""
    template_changed: bool = False
    selector_is_ours: bool = False
    """We gave the Service its selector when we last released it."""
    selector_refused: bool = False
    """We have found that the Service cannot be given a selector."""
    has_other_endpoints: bool = False
    """The Service has no selector, yet slices other than ours have endpoints."""
    is_routed_directly: bool = False
    """Slices other than ours lead to a ready pod."""
    slice_mode: Mode | None = None
    """As stored. None if we have no slice."""
    has_leaving_activators: bool = False
    has_propagated: bool = False
    """Every proxy should by now send requests to the chosen activators."""
    are_pods_reachable: bool = False
    is_confirmed: bool = False
    """Every activator has reported since it applied the latest route."""


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """All that the machine remembers between steps. Times are on the monotonic clock."""

    phase: Phase
    mode: Mode
    since: float
    awake_since: float
    has_ready_pod: bool
    is_cold: bool
    """No pod has been ready since the target was at zero."""
    is_trial: bool = False
    """It woke only to try a new template, and no request has come since."""
    standby_confirmed_at: float | None = None
    """Set while its pod should be on standby: when the evidence last showed it idle."""
    direct_since: float | None = None
    hidden_since: float | None = None
    is_idle: bool = False
    why_awake: str | None = None
    """An idle target may yet have to wait, as for the end of its wake-up."""

    @property
    def wants_standby(self) -> bool:
        return self.standby_confirmed_at is not None


Transition = tuple[Phase, list[Action]]


def recover(observed: Observed, now: float) -> State:
    """The state for a new owner. It never resumes a drain, because it cannot know what the activators were told."""
    evidence, mode = observed.evidence, observed.slice_mode or Mode.SERVE
    # A Service with a selector is proxied only around sleep, so without a ready pod it must have slept.
    has_slept = observed.replicas == 0 or (mode is Mode.PROXY and evidence.has_selector)
    is_cold = has_slept and not evidence.has_ready_pod
    phase = Phase.ASLEEP if is_cold and observed.replicas == 0 else Phase.WAKING if is_cold else Phase.AWAKE
    return State(
        phase=phase,
        mode=mode,
        since=now,
        awake_since=now,
        has_ready_pod=evidence.has_ready_pod,
        is_cold=is_cold,
        standby_confirmed_at=now if observed.is_on_standby else None,
    )


def step(state: State, observed: Observed, now: float) -> tuple[State, list[Action]]:
    """The next state, and what to do once its route has been published."""
    state = _with_timers(state, observed, now)
    state = _with_idleness(state, observed, now)
    state = replace(state, standby_confirmed_at=_standby_confirmed_at(state, observed, now))
    if observed.is_wanted:
        phase, actions = _sleep_or_wake(state, observed, now)
        actions += _take_over_service(observed)
    else:
        phase, actions = _release(state, observed, now)
    state = replace(
        state,
        phase=phase,
        since=state.since if phase is state.phase else now,
        mode=_mode(state, phase, observed, now),
        is_trial=Action.WAKE_FOR_TEMPLATE in actions or (state.is_trial and phase is not Phase.ASLEEP),
    )
    return state, actions


def _with_timers(state: State, observed: Observed, now: float) -> State:
    evidence = observed.evidence
    is_empty = observed.replicas == 0 and not evidence.has_ready_pod
    is_hidden = evidence.off_reason is not None and evidence.is_work_hidden
    is_direct = observed.is_routed_directly and not state.phase.is_drowsy
    awake_since = now if is_empty or evidence.has_ready_pod != state.has_ready_pod else state.awake_since
    return replace(
        state,
        awake_since=awake_since,
        has_ready_pod=evidence.has_ready_pod,
        is_cold=is_empty or (state.is_cold and not evidence.has_ready_pod),
        is_trial=state.is_trial and not _has_had_request(evidence, awake_since, now),
        # A blip in the evidence can interrupt a diversion. The slice must then stay, or its wait would begin again.
        direct_since=_first(state.direct_since, now) if is_direct else None,
        hidden_since=_first(state.hidden_since, now) if is_hidden else None,
    )


def _has_had_request(evidence: Evidence, since: float, now: float) -> bool:
    if evidence.held or evidence.in_flight or evidence.idle_seconds < now - since:
        return True
    is_read = evidence.has_selector and evidence.has_ready_pod and evidence.pods is not None
    quiet_since = evidence.pods.quiet_since if evidence.pods else None
    return is_read and _first(quiet_since, now) - since > _FIRST_READING_SECONDS


def _first(since: float | None, now: float) -> float:
    return now if since is None else since


def _with_idleness(state: State, observed: Observed, now: float) -> State:
    evidence, hidden_for = observed.evidence, now - _first(state.hidden_since, now)
    awake_for = now - state.awake_since
    blocker = idle_blocker(evidence, awake_for=awake_for, hidden_for=hidden_for, is_trial=state.is_trial, now=now)
    # With no ready pod and no proxy, a request that is on its way could be neither seen nor held.
    could_miss_request = not (evidence.has_ready_pod or state.mode is Mode.PROXY or evidence.off_reason)
    starting = "a pod is starting" if observed.is_waking or could_miss_request else None
    return replace(state, is_idle=blocker is None, why_awake=blocker or starting)


def _standby_confirmed_at(state: State, observed: Observed, now: float) -> float | None:
    """It takes full evidence to go on standby, and either a need or a long gap in the evidence to end it."""
    evidence, standby = observed.evidence, observed.evidence.standby
    if observed.is_waking or not observed.is_wanted:
        return None
    if observed.replicas == 0:  # A pod that is about to be deleted is left as it is.
        return state.standby_confirmed_at if observed.is_on_standby else None
    if observed.replicas != 1 or needs_full_pod(evidence, now=now):
        return None
    idle = idle_for_standby(evidence, awake_for=now - state.awake_since, now=now)
    if (confirmed_at := state.standby_confirmed_at) is not None:
        return now if idle is not None else confirmed_at if now - confirmed_at < UNSEEN_SECONDS else None
    # Our slice is how a later owner finds a target whose autoscaler has gone.
    if standby is None or idle is None or idle < standby.after or evidence.off_reason or observed.slice_mode is None:
        return None
    is_in_path = observed.has_propagated and observed.are_pods_reachable and not evidence.has_selector
    can_hold = is_in_path and not evidence.has_open_work
    return now if can_hold or not standby.has_hooks else None


def _sleep_or_wake(state: State, observed: Observed, now: float) -> Transition:
    if observed.replicas == 0 and not observed.is_waking:
        return (Phase.ASLEEP, []) if observed.evidence.has_no_grant else _wake_if_needed(observed)
    if state.why_awake or observed.replicas is None:
        is_on_standby = observed.is_on_standby and state.wants_standby
        return Phase.WAKING if state.is_cold else Phase.STANDBY if is_on_standby else Phase.AWAKE, []
    if not state.phase.is_drowsy:
        return Phase.DIVERTING, [Action.CHOOSE_ACTIVATORS]
    if not (state.mode is Mode.PROXY and observed.has_propagated and _can_deliver(observed)):
        return Phase.DIVERTING, []
    if state.phase is Phase.DIVERTING:
        return Phase.DRAINING, []
    if observed.is_confirmed:
        return Phase.DRAINING, [Action.SCALE_TO_ZERO]
    return Phase.DRAINING if now - state.since < CONFIRM_SECONDS else Phase.DIVERTING, []


def wants_pod(observed: Observed) -> bool:
    """Whether a target at zero would be woken now, if it had the room."""
    return observed.replicas == 0 and bool(_wake_if_needed(observed)[1])


def _wake_if_needed(observed: Observed) -> Transition:
    """With no valid spec a request still wakes the target. With minReplicas above 0, the autoscaler raises it."""
    spec = observed.evidence.spec
    if spec and (spec.paused or spec.min_replicas or spec.max_replicas == 0):
        return Phase.ASLEEP, []
    if observed.evidence.held:
        return Phase.WAKING, [Action.WAKE_FOR_REQUEST]
    # An autoscaler that is not acting could not put the target back to sleep.
    if observed.template_changed and spec and observed.evidence.pods:
        return Phase.WAKING, [Action.WAKE_FOR_TEMPLATE]
    return Phase.ASLEEP, []


def _take_over_service(observed: Observed) -> list[Action]:
    """Other routes go only once ours works. Those that lead to no pod need not wait for it to propagate."""
    if observed.slice_mode is not Mode.PROXY or not _can_deliver(observed):
        return []
    if observed.is_routed_directly and not observed.has_propagated:
        return []
    if observed.selector_is_ours:
        return [Action.REMOVE_SELECTOR]
    return [Action.CLEAR_ENDPOINTS] if observed.has_other_endpoints else []


def _release(state: State, observed: Observed, now: float) -> Transition:
    waited = now - state.since if state.phase is Phase.RELEASING else 0
    if observed.replicas == 0:
        is_due = observed.evidence.held or waited > SUCCESSOR_SECONDS
        return Phase.RELEASING, [Action.WAKE_FOR_RELEASE] if is_due and not observed.is_waking else []
    # A selector would send requests straight to a suspended pod, and after the release nobody replaces a small one.
    if observed.is_restoring and waited <= RELEASE_SECONDS:
        return Phase.RELEASING, []
    if observed.slice_mode is None:
        return Phase.RELEASED, []
    # Hand-written endpoints rule a selector out, and keep the Service reachable without one.
    if observed.replicas is None or (observed.has_other_endpoints and observed.selector_refused):
        return Phase.RELEASING, [Action.DELETE_SLICE]
    if not observed.evidence.has_selector:
        return Phase.RELEASING, [Action.RESTORE_SELECTOR] if waited > SUCCESSOR_SECONDS else []
    is_unused = observed.slice_mode is state.mode is Mode.SERVE and not observed.has_leaving_activators
    return Phase.RELEASING, [Action.DELETE_SLICE] if is_unused or waited > RELEASE_SECONDS else []


def _mode(state: State, phase: Phase, observed: Observed, now: float) -> Mode:
    """Proxy if there is no other route, or soon will be none. Serve once the direct route has propagated."""
    if not observed.evidence.has_selector or (observed.replicas == 0 and not observed.is_routed_directly):
        return Mode.PROXY
    is_ending = phase.is_drowsy or observed.evidence.off_reason is not None
    if is_ending or (observed.selector_is_ours and observed.is_wanted):
        return Mode.PROXY if _can_deliver(observed) else state.mode
    is_direct = state.direct_since is not None and now - state.direct_since >= observed.propagation_delay
    return Mode.SERVE if is_direct and not (state.is_trial and observed.is_wanted) else state.mode


def _can_deliver(observed: Observed) -> bool:
    """A NetworkPolicy that keeps an activator from the pods would make the target unwakeable."""
    evidence = observed.evidence
    return observed.are_pods_reachable or not evidence.has_ready_pod or evidence.off_reason is not None
