"""The state machine of one pod's standby: suspending and shrinking it, and bringing it back or replacing it.

    From        When                                        To          Action
    Planning    there is something to do                    Marking     write on the pod how to restore it
    Marking     the mark shows, and there are hooks         Holding     the activators hold new requests
    Holding     they confirm that nothing is in flight      Suspending  call suspend
    Suspending  that has answered                           Shrinking   resize down
    Marking     the mark shows, and there are no hooks      Shrinking   resize down
    Shrinking   the kubelet has done so, or it is refused   Standby     time the probes
    any         the pod is needed, or a step went wrong     Restoring   call resume, and resize up beside that
    Restoring   both are done                               Done        remove the mark
    Restoring   its node has no room for it to grow         Replacing   the autoscaler adds a pod, or else we do
    Replacing   that pod is ready                           Retiring    drain ours, and have it deleted
    Restoring   a hook's effect is unknown, or resume fails Retiring
    Retiring    the pod is gone                             Done

Suspend is always waited for, so a request that comes during it is held until resume has answered too. Each action is
started once, and `Observed.outcomes` says what has become of it. `recover` reads those back from the mark.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from upswell.activation.lifecycle import CONFIRM_SECONDS
from upswell.sources.standby_mark import PodStandby

RESIZE_SECONDS = 30.0
"""A kubelet that has not carried out a resize by then is not going to."""
OBSTACLE_SECONDS = 2.0
"""A kubelet's refusal may be about the resize before, or may pass at once."""
_DELETION_SECONDS = 5.0
"""A lower count removes our pod within this time, unless its controller has chosen another."""
_SUCCESSOR_SECONDS = 600.0


class Phase(enum.Enum):
    """How far a pod has come into standby, or out of it."""

    PLANNING = enum.auto()
    MARKING = enum.auto()
    HOLDING = enum.auto()
    SUSPENDING = enum.auto()
    SHRINKING = enum.auto()
    STANDBY = enum.auto()
    RESTORING = enum.auto()
    REPLACING = enum.auto()
    RETIRING = enum.auto()
    DONE = enum.auto()


class Action(enum.Enum):
    """A call to make, beside any others that are under way."""

    PLAN = enum.auto()
    MARK = enum.auto()
    SUSPEND = enum.auto()
    MARK_SUSPENDED = enum.auto()
    SHRINK = enum.auto()
    TIME_PROBES = enum.auto()
    RESUME = enum.auto()
    MARK_RESUMED = enum.auto()
    GROW = enum.auto()
    UNMARK = enum.auto()
    SCALE_UP = enum.auto()
    DRAIN = enum.auto()
    SCALE_DOWN = enum.auto()
    DELETE = enum.auto()


class Outcome(enum.Enum):
    """What has become of an action."""

    RUNNING = enum.auto()
    DONE = enum.auto()
    REFUSED = enum.auto()
    """It changed nothing."""
    FAILED = enum.auto()
    """It has ended, and may have changed something."""
    UNKNOWN = enum.auto()
    """It may still be going on in the pod."""


Outcomes = Mapping[Action, Outcome]


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    """The pod and its target at one moment."""

    exists: bool = True
    standby: PodStandby | None = None
    """None while the watch shows no mark."""
    is_wanted: bool = True
    """The lifecycle wants the target on standby, with the settings that the pod has."""
    is_ready: bool = True
    outcomes: Outcomes = field(default_factory=dict)
    is_drained: bool = False
    """Every activator holds new requests, and none has any on the pod."""
    is_over_quota: bool = False
    """A quota refuses the growth, and so would refuse another pod all the more."""
    has_autoscaler: bool = True
    has_replacement: bool = False
    """The target's other replicas are all ready, and there is at least one."""
    are_all_ready: bool = False
    heeds_cost: bool = True
    """The target's controller can be told which pod a scale-down removes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """All that the machine remembers between steps. Times are on the monotonic clock."""

    phase: Phase = Phase.PLANNING
    since: float


Step = tuple[State, list[Action]]


def recover(found: PodStandby, now: float) -> tuple[State, dict[Action, Outcome]]:
    """The state for a pod that an earlier owner has marked, and what must be assumed of that owner's actions."""
    mark, outcomes = found.mark, {Action.TIME_PROBES: Outcome.DONE}
    if mark.resume:
        outcomes[Action.SUSPEND] = Outcome.UNKNOWN if mark.suspending else Outcome.DONE
    if mark.cpu:
        outcomes[Action.SHRINK] = Outcome.DONE
    is_halfway = mark.suspending or not (mark.resume or found.asks_for_less)
    return State(phase=Phase.RESTORING if is_halfway else Phase.STANDBY, since=now), outcomes


def step(state: State, observed: Observed, now: float) -> Step:
    """The next state, and the actions to start."""
    if not observed.exists and state.phase is not Phase.RETIRING:
        return replace(state, phase=Phase.DONE), []
    state, actions = _PHASES[state.phase](state, observed, now)
    return state, [action for action in actions if action not in observed.outcomes]


def is_held(state: State, outcomes: Outcomes) -> bool:
    """Whether the pod must get no request."""
    may_be_suspended = outcomes.get(Action.SUSPEND, Outcome.REFUSED) is not Outcome.REFUSED
    return state.phase is Phase.HOLDING or (may_be_suspended and outcomes.get(Action.RESUME) is not Outcome.DONE)


def needs_extra_pod(state: State, outcomes: Outcomes) -> bool:
    """Whether the target should have one replica more than its load calls for."""
    is_replaced = state.phase is Phase.RETIRING and not _is_broken(outcomes) and Action.SCALE_DOWN not in outcomes
    return state.phase is Phase.REPLACING or is_replaced


def _is_broken(outcomes: Outcomes) -> bool:
    has_resume_failed = outcomes.get(Action.RESUME) in (Outcome.REFUSED, Outcome.FAILED, Outcome.UNKNOWN)
    return has_resume_failed or outcomes.get(Action.SUSPEND) is Outcome.UNKNOWN


def _has_ended(observed: Observed, action: Action) -> bool:
    return observed.outcomes.get(action, Outcome.RUNNING) is not Outcome.RUNNING


def _enter(phase: Phase, observed: Observed, now: float) -> Step:
    return _PHASES[phase](State(phase=phase, since=now), observed, now)


def _planning(state: State, observed: Observed, now: float) -> Step:
    if not observed.is_wanted or observed.outcomes.get(Action.PLAN) is Outcome.REFUSED:
        return _enter(Phase.DONE, observed, now)
    return _enter(Phase.MARKING, observed, now) if _has_ended(observed, Action.PLAN) else (state, [Action.PLAN])


def _marking(state: State, observed: Observed, now: float) -> Step:
    """Even if standby is no longer wanted it waits for the mark, which would otherwise pass for another owner's."""
    if observed.standby:
        if not observed.is_wanted:
            return _enter(Phase.RESTORING, observed, now)
        return _enter(Phase.HOLDING if observed.standby.mark.resume else Phase.SHRINKING, observed, now)
    is_lost = _has_ended(observed, Action.MARK) and now - state.since > RESIZE_SECONDS
    if is_lost or observed.outcomes.get(Action.MARK) is Outcome.REFUSED:
        return _enter(Phase.DONE, observed, now)
    return state, [Action.MARK]


def _holding(state: State, observed: Observed, now: float) -> Step:
    if not observed.is_wanted or now - state.since > CONFIRM_SECONDS:
        return _enter(Phase.RESTORING, observed, now)
    return _enter(Phase.SUSPENDING, observed, now) if observed.is_drained else (state, [])


def _suspending(state: State, observed: Observed, now: float) -> Step:
    if not _has_ended(observed, Action.SUSPEND):
        return state, [Action.SUSPEND]
    goes_on = observed.is_wanted and observed.outcomes[Action.SUSPEND] is Outcome.DONE
    return _enter(Phase.SHRINKING if goes_on else Phase.RESTORING, observed, now)


def _noted_suspension(observed: Observed) -> list[Action]:
    has_answered = observed.outcomes.get(Action.SUSPEND) in (Outcome.DONE, Outcome.FAILED)
    return [Action.MARK_SUSPENDED] if has_answered and observed.standby and observed.standby.mark.suspending else []


def _shrinking(state: State, observed: Observed, now: float) -> Step:
    pod, waited = observed.standby, now - state.since
    if pod is None or not (observed.is_wanted and observed.is_ready):
        return _enter(Phase.RESTORING, observed, now)
    if not pod.mark.cpu or observed.outcomes.get(Action.SHRINK) is Outcome.REFUSED:
        return _enter(Phase.STANDBY if pod.mark.resume else Phase.RESTORING, observed, now)
    if pod.asks_for_less and pod.is_applied:
        return _enter(Phase.STANDBY, observed, now)
    if waited > (OBSTACLE_SECONDS if pod.obstacle else RESIZE_SECONDS):
        return _enter(Phase.RESTORING, observed, now)
    return state, [*_noted_suspension(observed), Action.SHRINK]


def _standby(state: State, observed: Observed, now: float) -> Step:
    is_starved = not observed.is_ready or observed.outcomes.get(Action.TIME_PROBES) is Outcome.FAILED
    if observed.standby is None or is_starved or not observed.is_wanted:
        return _enter(Phase.RESTORING, observed, now)
    return state, [*_noted_suspension(observed), Action.TIME_PROBES]


def _restoring(state: State, observed: Observed, now: float) -> Step:
    """It serves Replacing too, since the kubelet may yet find room for the pod."""
    pod, outcomes, waited = observed.standby, observed.outcomes, now - state.since
    if _is_broken(outcomes):
        return _enter(Phase.RETIRING, observed, now)
    actions = [Action.RESUME, *_noted_suspension(observed)] if is_held(state, outcomes) else []
    was_shrunk = outcomes.get(Action.SHRINK) is Outcome.DONE or (pod is not None and pod.asks_for_less)
    has_grown = outcomes.get(Action.GROW) is Outcome.DONE and (pod is None or pod.is_full_size)
    if outcomes.get(Action.SHRINK) is Outcome.RUNNING:
        return state, actions
    # Nobody else would take away a replica that we have added ourselves.
    if (was_shrunk and not has_grown) or Action.SCALE_UP in outcomes:
        is_resumed = outcomes.get(Action.RESUME) is Outcome.DONE
        # The mark may now stay for long, and whoever finds it must not take the pod for a suspended one.
        actions += [Action.MARK_RESUMED] if is_resumed and waited > OBSTACLE_SECONDS else []
        return _growing(state, observed, [*actions, Action.GROW], now)
    if actions:
        return state, actions
    return _enter(Phase.DONE, observed, now) if pod is None else (state, [Action.UNMARK])


def _growing(state: State, observed: Observed, actions: list[Action], now: float) -> Step:
    if state.phase is Phase.REPLACING:
        if observed.has_replacement:
            return _enter(Phase.RETIRING, observed, now)
        return state, actions if observed.has_autoscaler or not observed.heeds_cost else [*actions, Action.SCALE_UP]
    is_refused = observed.outcomes.get(Action.GROW) is Outcome.REFUSED
    is_blocked = is_refused or (observed.standby is not None and observed.standby.obstacle is not None)
    if now - state.since > (OBSTACLE_SECONDS if is_blocked else RESIZE_SECONDS) and not observed.is_over_quota:
        return _enter(Phase.REPLACING, observed, now)
    return state, actions


def _retiring(state: State, observed: Observed, now: float) -> Step:
    """A controller that cannot be told which pod to remove keeps the extra one until ours has been made anew."""
    is_broken = _is_broken(observed.outcomes)
    lowers_count = observed.heeds_cost and not is_broken
    if not observed.exists:
        is_over = is_broken or lowers_count or observed.are_all_ready or now - state.since > _SUCCESSOR_SECONDS
        return _enter(Phase.DONE, observed, now) if is_over else (state, [])
    if not _has_ended(observed, Action.DRAIN):
        return replace(state, since=now), [Action.DRAIN]
    return state, [Action.SCALE_DOWN if lowers_count and now - state.since < _DELETION_SECONDS else Action.DELETE]


_PHASES: dict[Phase, Callable[[State, Observed, float], Step]] = {
    Phase.PLANNING: _planning,
    Phase.MARKING: _marking,
    Phase.HOLDING: _holding,
    Phase.SUSPENDING: _suspending,
    Phase.SHRINKING: _shrinking,
    Phase.STANDBY: _standby,
    Phase.RESTORING: _restoring,
    Phase.REPLACING: _restoring,
    Phase.RETIRING: _retiring,
    Phase.DONE: lambda state, observed, now: (state, []),
}
