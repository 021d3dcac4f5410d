"""Takes a RevisionSet's traffic from the split in force to the one that its spec asks for.

    While                                    The revisions' counts are
    the split is at its goal                 their own autoscalers', except that a revision at 0% goes to zero,
                                             or to standby if it served last
    a move surges                            `planner.surge_counts`
    a move swaps, for lack of room           `planner.swap_counts`

The *goal* is what the spec wants, less the revisions that `Health` rules out. A move begins when that differs from the
split in force. It ends when they agree, the new revisions have passed their test, and the counts have followed.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from upswell.api.text import counted
from upswell.revisions import planner
from upswell.revisions.canary import ENOUGH_ANSWERS
from upswell.revisions.health import Health
from upswell.revisions.model import Move, Observed, Plan, Record, Revision, Stored
from upswell.revisions.need import Demand, fleet
from upswell.revisions.planner import Share, gaining
from upswell.revisions.swap import Swap
from upswell.scaling.recommendation import Bounds, pods_for

_BLIND_SECONDS = 10.0

Weights = Mapping[str, int]


class Rollout:
    """One RevisionSet's state machine. `step` is called a few times a second, with what status holds."""

    def __init__(self) -> None:
        self._health, self._demand, self._swap = Health(), Demand(), Swap()
        self._has_moved = False
        self._progress: tuple[object, float] = None, 0.0
        """The weights and the records, and since when they have stood still."""
        self._current_at: float | None = None
        self._emptied: str | None = None
        """The revision that has traffic, and has no pod while its successor starts."""

    def step(self, stored: Stored, observed: Observed, now: float) -> Plan:
        self._demand.record(observed.revisions, stored.traffic, now)
        records, before = self._health.records(stored, observed, now), stored.traffic
        unfit = {name for name, record in records.items() if record.rejected} | self._health.unfit
        traffic = _without(before, unfit, records, stored.previous)
        goal = _goal(records, traffic, unfit)
        if not traffic and all(records[name].started for name in goal):
            traffic = dict(sorted(goal.items(), key=lambda entry: -entry[1]))
        stored = replace(stored, records=records, traffic=traffic)
        if stored.move is None and traffic and (goal != traffic or (before and traffic != before)):
            stored = self._begin(stored, before, observed)
        self._has_moved |= traffic != before or len(traffic) > 1
        if stored.move is None or not traffic:
            return self._at_rest(replace(stored, move=None), goal, observed)
        self._current_at = now if observed.is_current or self._current_at is None else self._current_at
        if traffic != before or not observed.is_current:
            # A move cannot go on blind, but those that have traffic must still be able to grow.
            blind = traffic if now - self._current_at > _BLIND_SECONDS else ()
            floors = {it: Bounds(observed.revisions[it].replicas, None, "a move has been interrupted") for it in blind}
            return self._plan(stored, floors, "the activators to confirm the split")
        return self._continue(stored, stored.move, goal, observed, now)

    def _plan(self, stored: Stored, bounds: Mapping[str, Bounds | None], waiting_for: str | None) -> Plan:
        return Plan(stored=stored, bounds=bounds, waiting_for=waiting_for, failing=dict(self._health.failing))

    def _at_rest(self, stored: Stored, goal: Weights, observed: Observed) -> Plan:
        self._demand.forget_peaks()
        bounds = {name: self._own_bounds(name, stored, observed) for name in observed.revisions}
        untried = (name for name in observed.revisions if _must_start(name, stored, observed))
        first = next((name for name in (*goal.keys() - stored.traffic.keys(), *untried)), None)
        return self._plan(stored, bounds, first and _starting(first, observed.revisions[first]))

    def _own_bounds(self, name: str, stored: Stored, observed: Observed) -> Bounds | None:
        """Those of a revision that has no part in a move."""
        revision, record = observed.revisions[name], stored.records[name]
        if name in stored.traffic or not revision.can_sleep:
            return None
        # An external source shows the load of the others, which must not size one that only its tag calls.
        most_for_tag = None if revision.external_load is None else 1
        most = None if not revision.can_stop else most_for_tag if name in observed.tagged else 0
        if name in self._health.failing:
            return Bounds(1, None if most is None else 1, "it keeps one pod, and gets traffic once that is ready")
        if record.wanted and not record.rejected:
            return Bounds(max(1, revision.min_replicas), None, "it gets its traffic once a pod is ready")
        if most != 0 or _must_start(name, stored, observed):
            if revision.can_stop and (stranded := self._stranded(stored.traffic, observed, record)):
                return Bounds(0, 0, f"it has no traffic, and {stranded} needs room")
            if _must_start(name, stored, observed):
                return Bounds(1, None if most is None else 1, "a new revision is started once, to try it")
        if most == 0 and _stays_on_standby(name, stored, observed):
            return Bounds(0, 1, "it has no traffic, and keeps one pod for a rollback until it sleeps")
        return Bounds(0, most, "it was rejected" if record.rejected else "it has no traffic")

    def _stranded(self, traffic: Weights, observed: Observed, rival: Record) -> str | None:
        """A revision with traffic that waits for room for its first pod, or for any pod if the `rival` is rejected."""
        for name in traffic:
            revision = observed.revisions[name]
            if revision.no_room and name not in self._health.failing and (rival.rejected or not revision.placed):
                return name
        return None

    def _begin(self, stored: Stored, before: Weights, observed: Observed) -> Stored:
        self._has_moved, self._swap, self._emptied = False, Swap(), None
        self._progress, self._current_at = (None, 0.0), None
        return replace(stored, move=Move(need=fleet(before, observed.revisions)))

    def _continue(self, stored: Stored, move: Move, goal: Weights, observed: Observed, now: float) -> Plan:
        traffic, revisions = stored.traffic, observed.revisions
        self._has_moved |= move.room is not None
        if not self._has_moved:  # A model may load for minutes, while the old revision still follows the load.
            move = replace(move, need=fleet(traffic, revisions))
        if losing := [name for name in traffic if goal.get(name, 0) < traffic[name]]:
            stored = replace(stored, previous=max(losing, key=traffic.__getitem__))
        is_overdue = self._stands_still(stored, now) > observed.spec.progress_deadline
        if is_overdue and self._has_moved and self._demand.is_known:  # It must not keep a day's pods for the night.
            move = replace(move, need=min(move.need, math.ceil(self._demand.pods)))
        shares = self._shares(stored, move, goal, observed, overlooks_draining=is_overdue)
        weights = {name: percent for name, percent in planner.next_weights(shares).items() if percent}
        if weights != traffic:
            self._has_moved = True
            self._swap.note_progress()
            return self._plan(replace(stored, traffic=weights, move=move), {}, "the activators to confirm the split")
        counts = self._counts(shares, move, observed)
        if goal == traffic and not self._health.on_trial() and (is_overdue or _have_followed(counts, stored, observed)):
            self._health.note_replaced(None)
            return self._at_rest(replace(stored, move=None), goal, observed)
        room, refusal = self._swap.make_room(move.room, shares, counts, observed, now)
        move = replace(move, room=room)
        counts = self._counts(shares, move, observed)
        refusal = refusal or self._watch_last_pod(shares, counts, observed, now)
        stored = replace(stored, move=move)
        if refusal and observed.spec.auto_rollback:
            rejected = {name: replace(stored.records[name], rejected=refusal) for name in gaining(shares)}
            return self._plan(replace(stored, records={**stored.records, **rejected}), {}, "a revision to stop")
        bounds = {name: self._bounds(name, shares, counts, stored, observed) for name in revisions}
        return self._plan(stored, bounds, self._waiting_for(shares, counts, observed))

    def _need(self, move: Move, goal: Weights, revisions: Mapping[str, Revision]) -> float:
        """Load that the goal's maxReplicas rule out adds no pods, but those that a split has already are kept."""
        wanted = [revisions[name] for name in goal]
        most = sum(revision.max_replicas * revision.size for revision in wanted)
        least = max(revision.min_replicas * revision.size for revision in wanted)
        return max(move.need, least, min(self._demand.pods, most))

    def _stands_still(self, stored: Stored, now: float) -> float:
        if self._progress[0] != (state := (stored.traffic, stored.records)):
            self._progress = state, now
        return now - self._progress[1]

    def _shares(
        self, stored: Stored, move: Move, goal: Weights, observed: Observed, *, overlooks_draining: bool
    ) -> dict[str, Share]:
        """Those that have traffic come first, so that the weights keep their order."""
        traffic, revisions, shares = stored.traffic, observed.revisions, {}
        in_play = [*traffic, *(name for name in goal if name not in traffic)]
        need = self._need(move, goal, revisions)
        is_replaceable = any(revisions[name].serving and goal.get(name, 0) < traffic[name] for name in traffic)
        stopping = [
            name for name in revisions if (bounds := self._own_bounds(name, stored, observed)) and bounds.is_zero
        ]
        # The pod that stays on standby has no part in the move. Any others of its revision have yet to stop.
        if (kept := stored.previous) and kept not in in_play and _stays_on_standby(kept, stored, observed):
            whole = revisions[kept]
            rest = replace(whole, replicas=whole.replicas - 1, pods=whole.pods - 1, placed=whole.placed - 1, serving=0)
            revisions, stopping = {**revisions, kept: rest}, [*stopping, kept]
        for name in (*in_play, *(name for name in stopping if name not in in_play)):
            revision, percent, target = revisions[name], traffic.get(name, 0), goal.get(name, 0)
            limit = self._health.limit(name, percent) if is_replaceable else 100
            replicas = revision.serving if overlooks_draining and target <= percent else revision.replicas
            shares[name] = Share(
                percent=percent,
                goal=target,
                need=max(1, pods_for(need, revision.size)),
                ready=revision.serving if percent or not revision.unreached else 0,
                placed=revision.placed,
                replicas=replicas,
                surplus=max(0, revision.pods - revision.replicas) + revision.stopping,
                limit=percent if percent and revision.ready and revision.unreached else limit,
                least=max(1, min(revision.min_replicas, revision.replicas)) if 0 < target <= percent else 1,
                most=revision.max_replicas,
                can_stop=revision.can_stop,
            )
        return shares

    def _counts(self, shares: Mapping[str, Share], move: Move, observed: Observed) -> dict[str, int]:
        if move.room is not None and gaining(shares):
            return self._swap.counts(shares, move.room)
        return planner.surge_counts(shares, observed.spec.surge_for(planner.need_of(shares)))

    def _watch_last_pod(
        self, shares: Mapping[str, Share], counts: Mapping[str, int], observed: Observed, now: float
    ) -> str | None:
        takers = gaining(shares)
        # One that slept has lost its room without a swap.
        crowded_out = _without_room(observed.revisions) if any(shares[name].placed for name in takers) else ()
        emptied = (name for name, it in shares.items() if it.percent and (not counts[name] or name in crowded_out))
        before, self._emptied = self._emptied, next(emptied, None) if takers else None
        if self._emptied and self._emptied != before:
            self._health.note_replaced(self._emptied)
        # One that cannot start would not answer the held requests either, so its successor is their best hope.
        way_back = None if self._emptied in self._health.failing else self._emptied
        return self._swap.watch_held_requests(way_back, observed.revisions, now)

    def _bounds(
        self, name: str, shares: Mapping[str, Share], counts: Mapping[str, int], stored: Stored, observed: Observed
    ) -> Bounds | None:
        share = shares.get(name)
        if share is None or not (share.percent or share.goal) or (share.percent == 100 and not self._has_moved):
            return self._own_bounds(name, stored, observed)
        count = counts[name]
        if share.is_gaining and not count:
            return Bounds(0, 0, "it gets a pod once there is room for one")
        if share.is_gaining:
            return Bounds(count, count, f"its traffic is rising from {share.percent}% to {share.goal}%")
        is_swapped = count < share.pods_for(share.percent)
        why = "it makes way for a new pod" if is_swapped else f"it has {share.percent}% of the traffic during a move"
        # One that sleeps is left for a request to wake.
        return Bounds(count if observed.revisions[name].replicas else 0, count, why)

    def _waiting_for(self, shares: Mapping[str, Share], counts: Mapping[str, int], observed: Observed) -> str:
        for name, tally in self._health.on_trial().items():
            if name not in shares or shares[name].is_losing:
                continue
            answered = tally.succeeded + tally.failed
            return f"{name} to pass its first step" + (
                f", which takes up to {ENOUGH_ANSWERS} answers" if answered < ENOUGH_ANSWERS else ""
            )
        for name, share in shares.items():
            if not share.is_gaining and (share.replicas > counts[name] or share.surplus):
                return f"pods of {name} to finish their requests and stop"
        for name in gaining(shares):
            return _starting(name, observed.revisions[name], counts[name])
        return "the revisions' counts to follow their traffic"


def _without_room(revisions: Mapping[str, Revision]) -> set[str]:
    return {name for name, revision in revisions.items() if revision.no_room and not revision.placed}


def _must_start(name: str, stored: Stored, observed: Observed) -> bool:
    record = stored.records[name]
    return name == observed.latest and not (record.started or record.rejected)


def _starting(name: str, revision: Revision, count: int = 1) -> str:
    if revision.max_replicas == 0:
        return f"a schedule to switch {name} on"
    if revision.is_paused and revision.ready < max(1, count):
        return f"the autoscaler of {name} to be unpaused"
    if revision.ready and revision.unreached:
        return f"the activators to reach {name}: {revision.unreached}"
    obstacle = revision.no_room or revision.trouble
    return f"{name} to have {counted(max(1, count), 'ready pod')}" + (f": {obstacle}" if obstacle else "")


def _have_followed(counts: Mapping[str, int], stored: Stored, observed: Observed) -> bool:
    """A pool may keep a revision below its count for as long as it likes."""
    kept = {name: 1 for name in counts if not counts[name] and _stays_on_standby(name, stored, observed)}
    due = ((observed.revisions[name], count) for name, count in {**counts, **kept}.items())
    return all(it.replicas in (0, count) or (it.no_room and it.replicas < count) for it, count in due)


def _stays_on_standby(name: str, stored: Stored, observed: Observed) -> bool:
    """The revision that served last keeps the pod that it has, unless another needs the room."""
    if name != stored.previous or (revision := observed.revisions.get(name)) is None or name in observed.tagged:
        return False
    record, is_swapping = stored.records[name], stored.move is not None and stored.move.room is not None
    is_crowded = is_swapping or any(it.no_room for it in observed.revisions.values())
    # An external source shows the load of the others, so the pod would never count as idle.
    can_rest = revision.has_standby and revision.can_stop and revision.external_load is None
    return (
        can_rest and bool(revision.replicas and revision.ready) and not (is_crowded or record.rejected or record.wanted)
    )


def _without(traffic: Weights, unfit: set[str], records: Mapping[str, Record], previous: str | None) -> dict[str, int]:
    """The traffic of a revision that is unfit or gone goes to the others at once, if there are any."""
    present = {name: percent for name, percent in traffic.items() if name in records}
    kept = {name: percent for name, percent in present.items() if name not in unfit}
    # A revision that fails long after it took over is no reason to bring back an old one. Only a rejection is.
    if not kept and any(records[name].rejected for name in present) and previous in records.keys() - unfit:
        kept = {previous: 100}
    return planner.apportion(100, kept or present) if present else {}


def _goal(records: Mapping[str, Record], traffic: Weights, unfit: set[str]) -> dict[str, int]:
    """An unfit revision's share stays with those that were to give it up, or else goes to the other wanted ones."""
    goal = {name: record.wanted for name, record in records.items() if record.wanted and name not in unfit}
    if missing := 100 - sum(goal.values()):
        leaving = {name: percent for name, percent in traffic.items() if name not in goal and name not in unfit}
        if not (leaving or goal):
            return dict(traffic)
        for name, percent in planner.apportion(missing, leaving or goal).items():
            goal[name] = goal.get(name, 0) + percent
    return {name: percent for name, percent in goal.items() if percent}
