"""When a new status is worth a write.

A change of count or condition is written at once. Figures that merely drift share one small budget, so that
a thousand autoscalers at rest do not load the API server. They take turns at it. Changes of rule have a queue of their
own, and at most every other turn while figures wait. A load that has really moved waits for no turn.
"""

import itertools
from collections.abc import Callable, Sequence

from upswell.api.clock import parse_timestamp
from upswell.kube.client import Json
from upswell.scaling.recommendation import Rule

_DRIFT_WRITES_PER_SECOND = 0.8
_DRIFT_BURST = 30
_LARGE_DRIFT_AFTER = 3.5
_SMALL_DRIFT_AFTER = 15.0
_LARGE_DRIFT = 0.1
_GAVE_UP_AFTER = 5.0
_OVERDUE_AFTER = 45.0
"""Chance rarely keeps an average off for this long. With the default window, status is then under 2 minutes behind."""
_MOST_IN_FLIGHT = 4
_NEVER_PUT_OFF = "observedGeneration", "actualScale"
_AT_ONCE = (
    "observedGeneration",
    "desiredScale",
    "actualScale",
    "readyPods",
    "scalingHistory",
    "warnings",
    "scheduledBounds",
)


class Staleness:
    """Tells when one autoscaler's written status has been wrong about its load or its rule for too long."""

    def __init__(self) -> None:
        self._since: float | None = None

    def is_overdue(self, written: Json, latest: Json, loads: Sequence[float | None], *, now: float) -> bool:
        """`loads` are the present averages over the stable windows."""
        # Once it has moved, it must come half of the way back, or chance would keep starting the wait again.
        drift = _LARGE_DRIFT if self._since is None else _LARGE_DRIFT / 2
        has_moved = any(
            _differ(was["stable"], load, was["target"], by=drift)
            for was, load in zip(written.get("metrics", ()), loads, strict=False)
            if load is not None and "stable" in was
        )
        is_stale = has_moved or written.get("hold", {}).get("reason") != latest.get("hold", {}).get("reason")
        self._since = (now if self._since is None else self._since) if is_stale else None
        return self._since is not None and now - self._since >= _OVERDUE_AFTER

    def reset(self) -> None:
        self._since = None


class StatusLimiter:
    """Decides, for all autoscalers together, which new statuses are written now."""

    def __init__(self, *, now: float, share: Callable[[], float] = lambda: 1) -> None:
        """`share` is this replica's part of the installation's budget."""
        self.in_flight = 0
        self._share = share
        self._budget = float(_DRIFT_BURST)
        self._counted_at = now
        # Who waits, in order, and when each last asked.
        self._new_rules: dict[str, float] = {}
        self._new_figures: dict[str, float] = {}
        self._order = self._new_rules, self._new_figures

    def allows(self, uid: str, old: Json, new: Json, *, written_at: float, now: float) -> bool:
        if _essence(old) == _essence(new):
            queue = self._queue_for(old, new, now - written_at)
            if queue is None:
                self._leave(uid)
            if queue is None or not self._has_turn(uid, queue, now):
                return False
            self._budget -= 1
            self._order = self._new_figures if queue is self._new_rules else self._new_rules, queue
        self._leave(uid)
        return True

    def is_congested(self, old: Json, new: Json) -> bool:
        """After a fail-over every status changes together, and changes of count must not queue behind those writes."""
        return self.in_flight >= _MOST_IN_FLIGHT and all(old.get(name) == new.get(name) for name in _NEVER_PUT_OFF)

    def must_wait(self, uid: str, *, now: float) -> bool | None:
        """For one whose figures have drifted, and who keeps its place by asking. None for any other."""
        return not self._has_turn(uid, self._new_figures, now) if uid in self._new_figures else None

    def _leave(self, uid: str) -> None:
        self._new_rules.pop(uid, None)
        self._new_figures.pop(uid, None)

    def _queue_for(self, old: Json, new: Json, age: float) -> dict[str, float] | None:
        if age < _LARGE_DRIFT_AFTER:
            return None
        if old.get("hold", {}).get("reason") != new.get("hold", {}).get("reason"):
            return self._new_rules
        is_reworded = age >= _SMALL_DRIFT_AFTER and _wording(old) != _wording(new)
        return self._new_figures if is_reworded or _has_drifted(old, new) else None

    def _has_turn(self, uid: str, queue: dict[str, float], now: float) -> bool:
        """Without the queues, the few whose moment follows each refill would take every write."""
        self._budget = min(
            _DRIFT_BURST, self._budget + (now - self._counted_at) * _DRIFT_WRITES_PER_SECOND * self._share()
        )
        self._counted_at = queue[uid] = now
        for waiting in self._new_rules, self._new_figures:
            while waiting and now - waiting[first := next(iter(waiting))] > _GAVE_UP_AFTER:
                del waiting[first]
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*self._order)))
        return uid in itertools.islice(in_turn, int(self._budget))


def activation_essence(activation: Json) -> object:
    return [activation.get(name) for name in ("state", "message", "activators", "lastWake")]


def _essence(status: Json) -> object:
    return (
        [status.get(name) for name in _AT_ONCE],
        [status.get("capacityPool", {}).get(name) for name in ("name", "granted")],
        [(it["type"], it["status"], it.get("reason")) for it in status.get("conditions", ())],
        activation_essence(status.get("activation", {})),
        [(it.get("panicking"), "stable" in it, it.get("slotsBasis")) for it in status.get("metrics", ())],
    )


def _wording(status: Json) -> object:
    messages = [condition.get("message") for condition in status.get("conditions", ())]
    slots = [(metric.get("engine"), metric.get("slots")) for metric in status.get("metrics", ())]
    return (
        [status.get(name) for name in ("message", "load", "effectiveSpec", "activation", "capacityPool")],
        messages,
        slots,
    )


def _has_drifted(old: Json, new: Json) -> bool:
    if abs(_end(old.get("hold", {})) - _end(new.get("hold", {}))) > 2:
        return True
    return any(
        _differ(was[window], metric[window], metric["target"], by=_LARGE_DRIFT)
        for was, metric in zip(old.get("metrics", ()), new.get("metrics", ()), strict=True)
        for window in ("stable", "panic")
        if window in was and window in metric
    )


def _differ(before: float, after: float, target: float, *, by: float) -> bool:
    """By more than this share of the smaller load, which counts as at least one pod's."""
    return abs(after - before) > by * max(min(before, after), target)


def _end(hold: Json) -> float:
    """That of Adaptive's hold moves with every reading, so it is no reason for a write of its own."""
    return parse_timestamp(hold["until"]) if "until" in hold and hold.get("reason") != Rule.START_UP_HOLD else 0
